"""Listing the source weights that could belong to a layer of the target."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from isoeval.base.host import Array
from isoeval.recording.held import Held
from isoeval.weights.layouts import Layout, divisors, forms, interleaved, packings, turns_of
from isoeval.weights.moves import Move
from isoeval.weights.recurrent import recurrent_options
from isoeval.weights.stacks import Stacks
from isoeval.weights.units import Option, Pool, Unit, likeness

# So many of the source's next layers are tried, if none has the same input.
_BLIND = 4
_MOST_ASSIGNMENTS = 24

Agree = Callable[[Held, Held], bool]


def options_for(
    unit: Unit, given: Held | None, siblings: Sequence[Unit], pool: Pool, stacks: Stacks, agree: Agree
) -> list[Option]:
    """Return the possible weight assignments for a layer, the most likely first.

    ``given`` is the layer's input, and ``siblings`` are the target layers with the same input and no weights yet.
    """
    if unit.slots[0].layer.kind == "recurrent" and (found := list(recurrent_options(unit, pool.near(unit.path)))):
        return found
    watched = pool.watched()
    peers = [own for own in watched if given is not None and own.input is not None and agree(own.input, given)]
    peers.sort(key=lambda own: -likeness(own.path, unit.path))
    found = [*(o for own in peers for o in _whole(unit, own)), *_packed(unit, siblings, peers)]
    if given is not None and not found:
        found = [option for own in watched[:_BLIND] for option in _flattened(unit, own, given, agree)]
    return found or _blind_options(unit, siblings, pool.near(unit.path), pool, stacks)


def _blind_options(unit: Unit, siblings: Sequence[Unit], free: list[Unit], pool: Pool, stacks: Stacks) -> list[Option]:
    """Return the options by shape and order, for a layer whose input is padded or unseen, or whose source's is."""
    # Layers that were as hard to watch are the likeliest.
    free = sorted(
        free,
        key=lambda own: (
            own.path != unit.path,
            (own.call is None) != (unit.call is None),
            -likeness(own.path, unit.path),
        ),
    )
    fitting = itertools.islice(filter(None, (list(_whole(unit, own)) for own in free)), _BLIND)
    found = [option for options in fitting for option in options]
    for own in [own for own in free if own.matrix and (own.call is None or unit.call is None)][:_BLIND]:
        parent = own.path.rpartition(".")[0]
        beside = [other for other in free if other.path.rpartition(".")[0] == parent][:3]
        if own is beside[0]:
            found += _packed(unit, siblings, beside)
    found += stacks.options(unit, free, pool.taken)
    # A head may use the source's embedding without being a layer there.
    if unit.call is None or not any(option.expected() is not None for option in found):
        tables = [dataclasses.replace(own, call=None) for own in pool.tables if own.slots[0].key in pool.taken]
        found += [option for own in tables for option in _whole(unit, own)]
    return found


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
        yield Option(moves, lambda: source.output)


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
                yield Option(moves, _expected(sources, targets, targets.index(unit), layout))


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
                    yield Option(moves, lambda: source.output)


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
