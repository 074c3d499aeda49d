"""A common interface for running and tracing a module or a model file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import Array
from isoeval.models.callees import Args, Kwargs
from isoeval.models.deployed import FileCallee
from isoeval.models.intercepting import weights_kept
from isoeval.models.live import LiveCallee, as_module
from isoeval.models.model import Model, loaded_of
from isoeval.models.precision import stated_precision
from isoeval.models.spreading import in_lockstep
from isoeval.plugin_api import Layer
from isoeval.ranks.group import Group
from isoeval.recording.graphs import Graph, Key
from isoeval.recording.tracing import shows_operations, trace_file, trace_module
from isoeval.tensors.axes import BatchAxes


class Running:
    """A model that can be run and traced. ``role`` is its name in error messages."""

    def __init__(self, model: Model, role: str, model_group: Any = None) -> None:
        self.model = in_lockstep(loaded_of(model), Group(), model_group, is_compared=True)
        callee = self.model.callee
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

    @property
    def module(self) -> LiveCallee | None:
        return as_module(self.callee)

    @property
    def precision(self) -> str:
        """The precision that the model is known to compute in."""
        return stated_precision(self.callee)

    def result(self, args: Args, kwargs: Kwargs) -> Any:
        """Return the model's output as the user gets it."""
        with weights_kept(self.layers), self.callee.session():
            return self.model.run(*self.callee.prepare(args, kwargs, True))

    def graph(self, args: Args, kwargs: Kwargs, forced: Mapping[Key, Array], room: float = math.inf) -> Graph:
        if isinstance(self.callee, FileCallee):
            return trace_file(self.callee, args, kwargs, forced, room)
        return trace_module(self.callee, args, kwargs, forced, room)
