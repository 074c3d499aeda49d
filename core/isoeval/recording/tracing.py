"""Tracing a module or a model file into a graph."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from isoeval.base.errors import IsoevalError, UnsupportedError
from isoeval.base.host import Array
from isoeval.base.trees import flatten, named_leaves, rebuild
from isoeval.models.callees import Args, Kwargs
from isoeval.models.deployed import FileCallee
from isoeval.models.intercepting import Forward, distinct_layers, intercepting, run_around
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer, Operation
from isoeval.recording.graphs import AFTER, Graph, Key, Tracer
from isoeval.tensors.leaves import tensor_backend

# Given a module's path, the number of its call and its arguments, returns the arguments to go on with.
Entering = Callable[[str, int, tuple[Args, Kwargs]], tuple[Args, Kwargs]]


def trace_file(callee: FileCallee, args: Args, kwargs: Kwargs, forced: Mapping[Key, Array], room: float) -> Graph:
    """Return the graph of a model file."""
    tracer, ((inputs,), _) = Tracer(forced, room, None), callee.prepare(args, kwargs, True)
    tracer.given(_tensors_in(inputs))
    tracer.returned(callee.step_through(inputs, tracer))
    return tracer.graph


def trace_module(
    callee: LiveCallee,
    args: Args,
    kwargs: Kwargs,
    forced: Mapping[Key, Array],
    room: float,
    within: Mapping[str, str] | None = None,
    entering: Entering = lambda path, number, arguments: arguments,
) -> Graph:
    """Return the graph of a module, or of the layers in ``within``, which maps their paths to output names.

    If the backend cannot report operations, each leaf layer counts as one operation.
    """
    layers = distinct_layers(callee.backend.modules.layers(callee.module))
    tracer = Tracer(forced, room, set(map(id, _constants_of(layers.values()))))
    run_around(callee, layers.values(), _Following(callee, layers, tracer, within or {"": ""}, entering), args, kwargs)
    return tracer.graph


def shows_operations(callee: LiveCallee) -> bool:
    """Return whether a module's backend can report the operations within a ``forward``."""
    with suppress(UnsupportedError), callee.backend.operations.watch(lambda operation, inputs, outputs: outputs):
        return True
    return False


class _Following:
    """A hook that wraps each layer, to track which module an operation belongs to."""

    def __init__(
        self,
        callee: LiveCallee,
        layers: Mapping[str, Layer],
        tracer: Tracer,
        within: Mapping[str, str],
        entering: Entering,
    ) -> None:
        self._callee, self._layers, self._tracer = callee, layers, tracer
        self._within, self._entering, self._counts = within, entering, dict.fromkeys(within, 0)
        self._has_operations = shows_operations(callee)
        tracer.sees_only_layers = not self._has_operations
        self._parents = {path.rpartition(".")[0] for path in layers if path}
        required = *callee.backend.versions, *callee.backend.tensor_owner.versions
        self._libraries = {name.partition(".")[0] for name in required}
        self._paths: list[str] = []
        self._last_made: list[Any] = []
        self._is_tracing = False
        self._entry: FrameType | None = None

    def __call__(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self._entry = self._entry if self._paths else sys._getframe()
        self._paths.append(path)
        try:
            if self._is_tracing or path not in self._within:
                return self._call(path, forward, args, kwargs)
            number, self._counts[path] = self._counts[path], self._counts[path] + 1
            args, kwargs = self._entering(path, number, (args, kwargs))
            self._tracer.given(_tensors_in((args, kwargs)))
            with self._tracing():
                result = self._call(path, forward, args, kwargs)
            prefix = f"{self._within[path]}:{number}:" if path else ""
            self._tracer.returned({prefix + name: leaf for name, leaf in _named_tensors(result).items()})
            return result
        finally:
            self._paths.pop()

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._has_operations:
                stack.enter_context(self._callee.backend.operations.watch(self._note))
            else:
                leaves = [layer for path, layer in self._layers.items() if path not in self._parents]
                stack.enter_context(intercepting(self._callee, leaves, self._with_what_follows))
            self._is_tracing = True
            stack.callback(setattr, self, "_is_tracing", False)
            yield

    def _call(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        result = forward(*args, **kwargs)
        if self._has_operations or not self._is_tracing or path in self._parents or not _tensors_in(result):
            return result
        return self._noted(self._layers[path].operation, _tensors_in((args, kwargs)), result)

    def _with_what_follows(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """A second hook, around the first. A backend may keep a step out of that one, such as a fused activation."""
        result = forward(*args, **kwargs)
        if set(map(id, _tensors_in(result))) <= set(map(id, self._last_made)):
            return result
        self._paths.append(path)
        result = self._noted(AFTER + self._layers[path].operation, self._last_made, result)
        self._paths.pop()
        return result

    def _noted(self, name: str, inputs: Sequence[Any], result: Any) -> Any:
        made = _tensors_in(result)
        self._last_made = list(self._note(Operation(name), inputs, made))
        replacements, (leaves, structure) = dict(zip(map(id, made), self._last_made, strict=True)), flatten(result)
        return rebuild(structure, [replacements.get(id(leaf), leaf) for leaf in leaves])

    def _note(self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._entry and self._is_library(frame):
            frame = frame.f_back
        source = code = ""
        if frame is not None and frame is not self._entry:
            file = frame.f_code.co_filename
            source, code = f"{file}:{frame.f_lineno}", linecache.getline(file, frame.f_lineno).strip()
        return self._tracer(Operation(operation.name, self._paths[-1], source, code), inputs, outputs)

    def _is_library(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return package in self._libraries or package.partition("_")[0] == "isoeval" or package == "contextlib"


def _constants_of(layers: Collection[Layer]) -> Iterator[Any]:
    for layer in layers:
        yield from (weight.tensor for weight in layer.weights.values())
        for value in getattr(layer.module, "__dict__", {}).values():
            yield from value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]


def _tensors_in(tree: Any) -> list[Any]:
    with suppress(IsoevalError):
        return [leaf for leaf in flatten(tree)[0] if tensor_backend(leaf) is not None]
    return []


def _named_tensors(tree: Any) -> dict[str, Any]:
    with suppress(IsoevalError):
        return {name: leaf for name, leaf in named_leaves(tree).items() if tensor_backend(leaf) is not None}
    return {}
