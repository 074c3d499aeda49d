"""A common interface for running and tracing a module or a model file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import Array
from isoeval.base.trees import map_leaves
from isoeval.data.schema import Step
from isoeval.models.callees import Args, Kwargs
from isoeval.models.deployed import FileCallee
from isoeval.models.intercepting import distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.models.model import Model, loaded_of
from isoeval.plugin_api import Layer
from isoeval.recording.graphs import Graph, Key
from isoeval.recording.tracing import shows_operations, trace_file, trace_module
from isoeval.recording.watching import Recorder
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.leaves import host_array


class Running:
    """A model that can be run and traced. ``role`` is its name in error messages."""

    def __init__(self, model: Model, role: str) -> None:
        callee = loaded_of(model).callee
        if isinstance(callee, FileCallee):
            try:
                _ = callee.stepper
            except UnsupportedError as reason:
                message = (
                    f"The {role} {model.name!r} cannot be looked into. {reason} To check its outputs, use compare."
                )
                raise ModelError(message) from None
        elif not isinstance(callee, LiveCallee) or callee.module is None:
            raise ModelError(
                f"The {role} {model.name!r} has no layers to look into. Give a module, such as a torch.nn.Module "
                "or a paddle.nn.Layer, or a model file. For a function, use compare."
            )
        self.callee: LiveCallee | FileCallee = callee
        self.inputs = callee.inputs
        self.sizes = callee.batch_sizes(callee.batch_axes(BatchAxes(None, {})))

    @cached_property
    def layers(self) -> list[Layer]:
        return self.callee.backend.modules.layers(self.callee.module) if isinstance(self.callee, LiveCallee) else []

    @property
    def shows_operations(self) -> bool:
        return isinstance(self.callee, FileCallee) or shows_operations(self.callee)

    def result(self, args: Args, kwargs: Kwargs) -> Any:
        """Return the model's output, with no values replaced."""
        if isinstance(self.callee, FileCallee):
            return self.callee.function(*self.callee.prepare(args, kwargs, True)[0])
        return run_around(self.callee, distinct_layers(self.layers).values(), Recorder(()), args, kwargs)

    def graph(self, args: Args, kwargs: Kwargs, forced: Mapping[Key, Array], room: float = math.inf) -> Graph:
        if isinstance(self.callee, FileCallee):
            return trace_file(self.callee, args, kwargs, forced, room)
        return trace_module(self.callee, args, kwargs, forced, room)


def resized(step: Step, mask: Array | None, sizes: range | None) -> tuple[Step, Array | None]:
    """Return a batch and its mask, truncated or repeated to a batch size that a model file accepts."""
    count = len(step.indices)
    if sizes is None or count in sizes:
        return step, mask
    rows = np.arange(min(max(count, sizes[0]), sizes[-1])) % count

    def taken(leaf: Any) -> Any:
        array = host_array(leaf)
        return leaf if array is None or count not in array.shape else array.take(rows, array.shape.index(count))

    args, kwargs = map_leaves(taken, (step.args, step.kwargs))
    return step._replace(args=args, kwargs=kwargs, indices=step.indices[: len(rows)]), taken(mask)
