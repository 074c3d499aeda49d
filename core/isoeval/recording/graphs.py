"""The graph of one forward pass, as plain data: each operation's result, and the results it was computed from."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import IsoevalError
from isoeval.base.host import Array, is_float
from isoeval.plugin_api import Operation
from isoeval.recording.values import OutOfRoom
from isoeval.tensors.convert import in_place_of
from isoeval.tensors.leaves import host_array, tensor_backend

GIVEN = Operation("input")
UNSEEN, AFTER = "code that was not seen", "the code after "
# A larger value that does not depend on the inputs is a weight in another form.
_LARGEST_TABLE = 1024**2

Key = tuple[int, int]


class Node(NamedTuple):
    """A tensor that an operation produced.

    Attributes:
        inputs: The indices of the earlier nodes that it was computed from. Weights are not nodes.
        values: A copy of the tensor, if it is floating-point or an output.
        depends: Whether it depends on the model's inputs.
        rearranges: Whether it only reshapes or reorders its first input.
        key: Its position in the run, by which a rerun can replace its values; None if it cannot be replaced.
    """

    operation: Operation
    inputs: tuple[int, ...]
    values: Array | None
    depends: bool
    rearranges: bool = False
    key: Key | None = None


@dataclass
class Graph:
    """The nodes of one forward pass. ``outputs`` maps each output's name to its node's index."""

    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)


class Tracer:
    """Builds a graph from operations as they are reported.

    Args:
        forced: Values that replace the results of some operations.
        room: The memory limit in bytes. Exceeding it raises ``OutOfRoom``.
        constants: The ids of the weights and constant tables. Any other tensor that no operation produced comes from
            untraced code. None if all code is traced.
    """

    def __init__(self, forced: Mapping[Key, Array], room: float, constants: Container[int] | None) -> None:
        self.graph, self.sees_only_layers = Graph(), False
        self._forced, self._room, self._constants = forced, room, constants
        self._numbers: dict[int, tuple[Callable[[], Any], int]] = {}
        self._unused: set[int] = set()
        self._count = 0

    def given(self, tensors: Iterable[Any]) -> None:
        """Record the inputs."""
        self._unused.clear()
        for tensor in tensors:
            self._remember(tensor, self._add(GIVEN, (), None, True))

    def returned(self, tensors: Mapping[str, Any]) -> None:
        """Record the outputs."""
        for name, tensor in tensors.items():
            if (number := self._number_of(tensor, Operation(UNSEEN))) is not None:
                self.graph.outputs[name], node = number, self.graph.nodes[number]
                array = host_array(tensor) if node.values is None else None
                if array is not None and array.size and array.dtype.kind in "biuf":
                    self.graph.nodes[number] = node._replace(values=np.atleast_1d(array).astype(np.float64), key=None)

    def __call__(self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        numbers = (self._number_of(tensor, operation) for tensor in inputs)
        sources = tuple(dict.fromkeys(number for number in numbers if number is not None))
        depends = any(self.graph.nodes[number].depends for number in sources)
        self._unused.difference_update(sources)
        self._count += 1
        results = []
        for place, tensor in enumerate(outputs):
            values = _floats_of(tensor, math.inf if depends else _LARGEST_TABLE)
            number = self._add(operation, sources, values, depends, (self._count, place))
            forced = self._forced.get((self._count, place))
            is_forced = forced is not None and values is not None and forced.shape == values.shape
            results.append(in_place_of(tensor, forced) if forced is not None and is_forced else tensor)
            self._remember(tensor, number)
            self._remember(results[-1], number)
        return results

    def _number_of(self, tensor: Any, reader: Operation) -> int | None:
        if (known := self._numbers.get(id(tensor))) is not None and known[0]() is tensor:
            return known[1]
        if self._constants is None or id(tensor) in self._constants or not self._unused:
            return None
        # It is taken to come from all that nothing has read yet.
        sources, self._unused = tuple(sorted(self._unused)), set()
        operation, last = dataclasses.replace(reader, name=UNSEEN), self.graph.nodes[sources[-1]].operation
        if self.sees_only_layers and last is not GIVEN:
            operation = dataclasses.replace(last, name=AFTER + last.name.removeprefix(AFTER))
        return self._remember(tensor, self._add(operation, sources, _floats_of(tensor, math.inf), True))

    def _add(
        self,
        operation: Operation,
        sources: tuple[int, ...],
        values: Array | None,
        depends: bool,
        key: Key | None = None,
    ) -> int:
        nodes, rearranges = self.graph.nodes, False
        first = self._forced.get(nodes[sources[0]].key or (0, 0), nodes[sources[0]].values) if sources else None
        if values is not None:
            values, rearranges = self._kept(values, first)
        nodes.append(Node(operation, sources, values, depends, rearranges, key))
        if depends:
            self._unused.add(len(nodes) - 1)
        return len(nodes) - 1

    def _kept(self, values: Array, first: Array | None) -> tuple[Array, bool]:
        """Return a copy of the values, or a view of ``first`` if equal, and whether they only rearrange ``first``."""
        rearranges = False
        if first is not None and (first.size, first.dtype) == (values.size, values.dtype):
            words = [array.view(f"u{array.itemsize}") for array in (first, values)]
            if words[0].flat[0] == words[1].flat[0] and np.array_equal(words[0].reshape(values.shape), words[1]):
                return first.reshape(values.shape), True
            rearranges = bool(words[0].sum(dtype=words[0].dtype) == words[1].sum(dtype=words[1].dtype))
            rearranges &= values.itemsize > 2 or np.array_equal(np.sort(words[0], None), np.sort(words[1], None))
        self._room -= values.nbytes
        if self._room < 0:
            raise OutOfRoom
        return np.array(values, order="C"), rearranges

    def _remember(self, tensor: Any, number: int) -> int:
        try:
            self._numbers[id(tensor)] = weakref.ref(tensor), number
        except TypeError:
            self._numbers[id(tensor)] = lambda: tensor, number
        return number


def _floats_of(tensor: Any, most: float) -> Array | None:
    with suppress(IsoevalError):
        if (backend := tensor_backend(tensor)) is not None:
            dtype, shape = backend.tensors.describe(tensor)
            if is_float(dtype) and 1 < math.prod(shape) <= most:
                return backend.tensors.to_host(tensor)
    return None
