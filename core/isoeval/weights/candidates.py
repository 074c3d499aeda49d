"""Listing the source weights that could belong to a layer of the target."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isoeval.base.host import Array
from isoeval.plugin_api import Layer
from isoeval.recording.held import Held
from isoeval.recording.watching import Call, Recorder
from isoeval.weights.layouts import Layout, divisors, forms, interleaved, packings, turns_of
from isoeval.weights.moves import Move, Slot
from isoeval.weights.names import outer_paths

# So many of the source's next layers are looked at for one with the same input, and so many are tried without.
_AHEAD, _BLIND = 48, 4
_MOST_ASSIGNMENTS = 24

Agree = Callable[[Held, Held], bool]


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

    @property
    def input(self) -> Held | None:
        return None if self.call is None else next(iter(self.call.inputs.values()), None)

    @property
    def output(self) -> Held | None:
        return None if self.call is None else next(iter(self.call.outputs.values()), None)

    @property
    def matrix(self) -> Slot | None:
        """The weight matrix, if the unit's weights look like a linear layer's."""
        shapes = sorted(len(slot.weight.shape) for slot in self.slots)
        is_linear = shapes in ([2], [1, 2]) and self.slots[0].layer.kind in ("linear", "other")
        return max(self.slots, key=lambda slot: len(slot.weight.shape)) if is_linear else None


class Option(NamedTuple):
    """One possible assignment: its moves, its source layers, and the target layer's expected output, if known."""

    moves: tuple[Move, ...]
    sources: tuple[Unit, ...]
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


def options_for(
    unit: Unit,
    given: Held | None,
    siblings: Sequence[Unit],
    sources: Sequence[Unit],
    taken: Container[str],
    agree: Agree,
) -> list[Option]:
    """Return the possible weight assignments for a layer, the most likely first.

    ``given`` is the layer's input, and ``siblings`` are the target layers with the same input and no weights yet.
    """
    left = (dataclasses.replace(own, slots=tuple(s for s in own.slots if s.key not in taken)) for own in sources)
    free = [own for own in left if own.slots]
    watched = [own for own in free if own.input is not None][:_AHEAD]
    peers = [own for own in watched if given is not None and own.input is not None and agree(own.input, given)]
    peers.sort(key=lambda own: own.path != unit.path)
    found = [*(o for own in peers for o in _whole(unit, own)), *_packed(unit, siblings, peers)]
    if given is not None and not found:
        found = [option for own in watched[:_BLIND] for option in _flattened(unit, own, given, agree)]
    if found:
        return found
    # Its input may be padded or unseen, and so may the source's. Layers that were as hard to watch are the likeliest.
    free.sort(key=lambda own: (own.path != unit.path, (own.call is None) != (unit.call is None)))
    fitting = list(itertools.islice(filter(None, (list(_whole(unit, own)) for own in free)), _BLIND))
    found = [option for options in fitting for option in options]
    packed = []
    for own in [own for own in free if own.matrix and (own.call is None or unit.call is None)][:_BLIND]:
        parent = own.path.rpartition(".")[0]
        beside = [other for other in free if other.path.rpartition(".")[0] == parent][:3]
        packed += list(_packed(unit, siblings, beside)) if own is beside[0] else []
    # A head may use the source's embedding without being a layer there.
    tables = [own for own in sources if own.slots[0].layer.kind == "embedding" and own.slots[0].key in taken]
    again = [option for own in tables for option in _whole(unit, dataclasses.replace(own, call=None))]
    return [*found, *packed, *again]


def _whole(unit: Unit, source: Unit) -> Iterator[Option]:
    by_role = {slot.role: slot for slot in source.slots}
    if all(slot.role in by_role for slot in unit.slots) and (unit.call or len(unit.slots) > 1):
        choices = [[by_role[slot.role]] for slot in unit.slots]
    else:
        choices = [sorted(source.slots, key=lambda own: own.role != slot.role) for slot in unit.slots]
    each = [
        [Move((own,), (slot,), form) for own in owns for form in forms(own, slot)]
        for slot, owns in zip(unit.slots, choices, strict=True)
    ]
    combined = itertools.islice(itertools.product(*each), _MOST_ASSIGNMENTS**2)
    distinct = (moves for moves in combined if len({move.sources[0].key for move in moves}) == len(moves))
    for moves in itertools.islice(distinct, _MOST_ASSIGNMENTS):
        yield Option(moves, (source,), lambda: source.output)


def _packed(unit: Unit, siblings: Sequence[Unit], peers: Sequence[Unit]) -> Iterator[Option]:
    peers, siblings = ([own for own in side if own.matrix][:4] for side in (peers, siblings))
    if unit.matrix is None:
        return
    groups: list[tuple[tuple[Unit, ...], tuple[Unit, ...]]] = []
    for count in (3, 2):
        groups += [(parts, (unit,)) for parts in itertools.permutations(peers, count)]
        orders = [parts for parts in itertools.permutations([unit, *siblings], count) if unit in parts]
        groups += [((own,), parts) for own in peers for parts in orders]
    for sources, targets in (*groups, *(((own,), (unit,)) for own in peers)):
        matrices = ([own.matrix for own in side if own.matrix] for side in (sources, targets))
        for layout in packings(*matrices):
            if moves := _moves(sources, targets, layout):
                yield Option(moves, sources, _expected(sources, targets, targets.index(unit), layout))


def _flattened(unit: Unit, source: Unit, given: Held, agree: Agree) -> Iterator[Option]:
    """Yield the options for a linear layer whose input is the source's, flattened with a different channel order."""
    if not (unit.matrix and source.matrix) or source.input is None or source.input.shape != given.shape:
        return
    values = np.asarray(source.input)
    for channels in divisors(given.shape[-1])[1:-1]:
        if agree(interleaved(values, channels), given):
            for ours, theirs in itertools.product(turns_of(source.matrix), turns_of(unit.matrix)):
                layout = Layout((1, 0) if ours else None, channels=channels, transpose=theirs)
                if moves := _moves((source,), (unit,), layout):
                    yield Option(moves, (source,), lambda: source.output)


def _moves(sources: Sequence[Unit], targets: Sequence[Unit], layout: Layout | None) -> tuple[Move, ...]:
    """Return the moves of some linear layers' weights and of their biases, or none if only some have a bias."""
    if len({len(own.slots) for own in (*sources, *targets)}) > 1:
        return ()
    ours, theirs = (
        zip(*(sorted(own.slots, key=lambda slot: -len(slot.weight.shape)) for own in side), strict=True)
        for side in (sources, targets)
    )
    return tuple(Move(*pair, layout) for pair in zip(ours, theirs, strict=True))


def _expected(
    sources: Sequence[Unit], targets: Sequence[Unit], place: int, layout: Layout | None
) -> Callable[[], Held | None]:
    def output() -> Array | None:
        outputs = [np.moveaxis(np.asarray(own.output), -1, 0) for own in sources if own.output is not None]
        sizes = tuple(own.output.shape[-1] for own in max(sources, targets, key=len) if own.output is not None)
        if len(outputs) < len(sources) or len(sizes) < max(len(sources), len(targets)):
            return None
        return np.moveaxis((layout or Layout(parts=sizes, splits=len(targets) > 1)).rows(*outputs)[place], 0, -1)

    return output
