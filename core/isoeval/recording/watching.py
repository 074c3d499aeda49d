"""Recording the calls of a model's layers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple, Protocol

from isoeval.data.schema import Step
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward
from isoeval.plugin_api import TensorSpec
from isoeval.recording.held import Held
from isoeval.recording.values import Copier
from isoeval.tensors.leaves import shape_of


class Call(NamedTuple):
    """One call of a layer."""

    inputs: dict[str, Held]
    outputs: dict[str, Held]


class Recorder:
    """Records the order of layer calls, and the inputs and outputs of the layers in ``paths`` (all, if None).

    ``shapes`` has the shape of the first tensor that each call gets.
    """

    def __init__(self, paths: Container[str] | None, host_bytes: float = math.inf) -> None:
        self.order: list[str] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._paths = paths
        self._copier = Copier(host_bytes)

    def __call__(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self.order.append(path)
        self.shapes[path].append(next(filter(None, map(shape_of, (*args, *kwargs.values()))), ()))
        if self._paths is not None and path not in self._paths:
            return forward(*args, **kwargs)
        call = Call(self._copier.copies_of((args, kwargs)), {})
        self.calls[path].append(call)
        result = forward(*args, **kwargs)
        call.outputs.update(self._copier.copies_of(result))
        return result


class Taking(Protocol):
    """A model, or a recording of one."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...


def arguments_for(callee: Taking, reference: Taking, step: Step) -> tuple[Args, Kwargs]:
    """Return a reference batch as arguments for a port: positional, if the port's parameter names differ."""
    names, kwargs = [spec.name for spec in callee.inputs], step.kwargs
    if callee.inputs == reference.inputs or set(kwargs) <= set(names) or len(names) < len(kwargs):
        return step.args, kwargs
    order = {spec.name: place for place, spec in enumerate(reference.inputs)}
    return tuple(kwargs[key] for key in sorted(kwargs, key=lambda key: order.get(key, 0))), {}
