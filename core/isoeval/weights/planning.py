"""Turning a ``names=`` map into moves, which are all checked before any is made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from isoeval.base.columns import same_row
from isoeval.base.errors import ModelError
from isoeval.base.host import Array
from isoeval.base.text import first_few
from isoeval.weights.moves import Misfit, Move, Slot
from isoeval.weights.names import NameMap, Names
from isoeval.weights.recurrent import with_second_bias

_SHOWN = 8


def plan_moves(sources: Mapping[str, Slot], targets: Mapping[str, Slot], names: Names | None) -> list[Move]:
    """Return moves that give each target its values, or raise with what does not fit."""
    mapping, problems, moves, left_out = NameMap(names, "names"), [], {}, set()
    aliases = {slot.alias: slot for slot in targets.values() if slot.alias}
    for key, slot in sources.items():
        entry = mapping.resolve(key)
        own = (targets.get(str(slot.alias)) or aliases.get(str(slot.alias))) if entry.targets == (key,) else None
        found = [targets.get(name) or aliases.get(name) or own for name in entry.targets]
        if not entry.targets:
            left_out.add(slot.identity)
        elif all(found) and all(name in sources for name in entry.sources):
            parts = tuple(sources[name] for name in entry.sources)
            moves[entry[:2]] = with_second_bias(
                Move(parts, tuple(filter(None, found)), entry.function), sources, targets
            )
    unused = set(mapping.unused())
    dropped = NameMap({key: None for key, entry in mapping.entries.items() if not entry.targets}, "names")
    spare = {slot.identity for key, slot in targets.items() if not dropped.resolve(key).targets}
    problems += [f"names= has {key!r}, which matches no weight" for key in sorted(unused - dropped.used)]
    unpaired = [
        *_unpaired(
            targets,
            spare | {s.identity for m in moves.values() for s in m.targets},
            "missing: the source has nothing for",
        ),
        *_unpaired(
            sources,
            left_out | {s.identity for m in moves.values() for s in m.sources},
            "left over: the target has no place for",
        ),
    ]
    for move in moves.values():
        try:
            move.check()
        except Misfit as misfit:
            problems.append(str(misfit))
    problems = problems or list(_conflicts(list(moves.values())))
    if problems or unpaired:
        more = [f"and {len(problems) - _SHOWN:,} more"] if len(problems) > _SHOWN else []
        listed = "".join(f"\n  {line}" for line in (*unpaired, *(p[:240] for p in problems[:_SHOWN]), *more))
        raise ModelError(
            f"The weights do not fit, and none was copied:{listed}\n"
            'Map the layers that are named otherwise with names=, or have them found with names="auto" and data=.'
        )
    return list(moves.values())


def _unpaired(slots: Mapping[str, Slot], served: set[tuple[int, int | None]], words: str) -> Iterator[str]:
    # A tensor that goes by several names needs a partner under only one of them.
    if names := dict.fromkeys(slot.name for slot in slots.values() if slot.identity not in served):
        yield f"{words} {first_few(map(repr, names), len(names), 4)}"


def _conflicts(moves: list[Move]) -> Iterator[str]:
    """Yield the targets that would get two different values, under one name or as tied weights."""
    firsts: dict[tuple[int, int | None], tuple[Move, int]] = {}
    for move in moves:
        for place, target in enumerate(move.targets):
            first, number = firsts.setdefault(target.identity, (move, place))
            tied = first.targets[number]
            if first is move:
                continue
            if tied is target and [s.identity for s in first.sources] != [s.identity for s in move.sources]:
                yield f"names= takes both {first.sources[0].name!r} and {move.sources[0].name!r} to {target.key!r}"
            elif not _stay_tied(tied, first.values()[number], target, move.values()[place]):
                yield f"{tied.name!r} and {target.name!r} are tied in the target, but differ in the source"


def _stay_tied(one: Slot, ours: Array, other: Slot, theirs: Array) -> bool:
    """Return whether two values for a tied weight are equal, given that each layer may read it in another layout."""
    return same_row(ours, theirs.T if one.weight.read().strides != other.weight.read().strides else theirs)
