"""The weights that ``names="auto"`` matches together, and the source's that are still to be given out."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from isoeval.plugin_api import Layer
from isoeval.recording.held import Held
from isoeval.recording.watching import Call, Recorder
from isoeval.weights.moves import Move, Slot
from isoeval.weights.names import outer_paths

# Among how many of the source's next layers a match is looked for. So the time for each layer is bounded.
_WINDOW, _WATCHED = 192, 48


@dataclass(frozen=True, eq=False)
class Unit:
    """Weights that are matched together: those of a layer, or one bare parameter of the target.

    Attributes:
        host: The module whose first call needs these weights.
        call: That call, if the host is the weights' own layer and none of its sublayers has weights.
    """

    path: str
    slots: tuple[Slot, ...]
    host: str
    call: Call | None

    @cached_property
    def input(self) -> Held | None:
        return None if self.call is None else next(iter(self.call.inputs.values()), None)

    @property
    def output(self) -> Held | None:
        return None if self.call is None else next(iter(self.call.outputs.values()), None)

    @property
    def pattern(self) -> str:
        """Its name without numbers, which is the same in each block of a model."""
        return re.sub(r"\d+", "*", self.slots[0].key)

    @property
    def matrix(self) -> Slot | None:
        """The weight matrix, if the unit's weights look like a linear layer's."""
        shapes = sorted(len(slot.weight.shape) for slot in self.slots)
        is_linear = shapes in ([2], [1, 2]) and self.slots[0].layer.kind in ("linear", "other")
        return max(self.slots, key=lambda slot: len(slot.weight.shape)) if is_linear else None


class Option(NamedTuple):
    """One possible assignment: its moves, and the target layer's expected output, if known."""

    moves: tuple[Move, ...]
    expected: Callable[[], Held | None]


def units_of(layers: Mapping[str, Layer], slots: Mapping[str, Slot], recorder: Recorder, split: bool) -> list[Unit]:
    """Return a model's layers with weights, in the order in which they are needed."""
    moments = {path: moment for moment, path in reversed(list(enumerate(recorder.order)))}
    owners = {outer for path, layer in layers.items() if layer.weights for outer in outer_paths(path)}
    by_layer: dict[str, list[Slot]] = {}
    for slot in slots.values():
        by_layer.setdefault(slot.layer.path, []).append(slot)
    units = []
    for path in filter(by_layer.__contains__, layers):
        host = next(outer for outer in (path, *outer_paths(path)) if outer in moments)
        call = recorder.calls[path][0] if path in recorder.calls and path not in owners else None
        is_bare = split and call is None and layers[path].kind == "other"
        groups = [[slot] for slot in by_layer[path]] if is_bare else [by_layer[path]]
        units += [Unit(path, tuple(group), host, call) for group in groups]
    return sorted(units, key=lambda unit: moments[unit.host])


class Pool:
    """The source's units, each with those of its weights that no layer of the target has taken yet."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.tables = [unit for unit in units if unit.slots[0].layer.kind == "embedding"]
        self.taken: set[str] = set()
        self._free = OrderedDict((unit.path, unit) for unit in units)

    def near(self, path: str) -> list[Unit]:
        """Return the next units in the order of execution, and the one with a certain path wherever it is."""
        found = dict(itertools.islice(self._free.items(), _WINDOW))
        return [*found.values(), *([self._free[path]] if path in self._free and path not in found else [])]

    def watched(self) -> list[Unit]:
        """Return the next few units whose input was seen."""
        return list(itertools.islice((own for own in self._free.values() if own.input is not None), _WATCHED))

    def take(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.taken.add(slot.key)
            if (unit := self._free.get(slot.layer.path)) is not None:
                if left := tuple(own for own in unit.slots if own.key != slot.key):
                    self._free[unit.path] = dataclasses.replace(unit, slots=left)
                else:
                    del self._free[unit.path]


def likeness(one: str, other: str) -> int:
    """Return how many parts at the end of two paths are equal, and one more if the whole paths are."""
    pairs = zip(reversed(one.split(".")), reversed(other.split(".")), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) + (one == other)
