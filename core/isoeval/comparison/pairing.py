"""Which field of the candidate belongs with which of the reference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from isoeval.comparison.sides import Side
from isoeval.errors import DataError
from isoeval.tensors.indices import LABEL_KEYS
from isoeval.text import quoted
from isoeval.trees import is_unnamed

FieldChoice = str | Iterable[str] | Mapping[str, str | None]


class Pairing(NamedTuple):
    """The pairs, and the fields that only the reference or only the candidate has."""

    pairs: dict[str, str]
    only_reference: list[str]
    only_candidate: list[str]


def pair_fields(reference: Side, candidate: Side, choice: FieldChoice | None) -> Pairing:
    """Pair fields by the user's choice, then by name; lone or unnamed ones by position."""
    left, right = list(reference.fields), list(candidate.fields)
    pairs: dict[str, str] = {}

    def pair(one: str, other: str) -> None:
        pairs[one] = other
        left.remove(one)
        right.remove(other)

    for name, other in choice.items() if isinstance(choice, Mapping) else ():
        if other is not None:
            pair(_require(reference, left, name, "reference"), _require(candidate, right, other, "candidate"))
            continue
        dropped = [
            (fields, found)
            for side, fields in ((reference, left), (candidate, right))
            for found in find(side, fields, name)
        ]
        if not dropped:
            raise DataError(
                f"Neither side has a field {name!r} to leave out. They have: {quoted(sorted({*left, *right}))}."
            )
        for fields, found in dropped:
            fields.remove(found)
    for name in [name for name in left if name in right]:
        pair(name, name)
    for one, other in _by_short_name(reference, left, candidate, right):
        pair(one, other)
    results = [
        [f for f in fields if not side.holds_data(f)] for side, fields in ((reference, left), (candidate, right))
    ]
    alone = all(reference.holds_data(one) or candidate.holds_data(other) for one, other in pairs.items())
    unnamed = any(
        all(is_unnamed(side.short_name(f)) for f in fields)
        for side, fields in zip((reference, candidate), results, strict=True)
    )
    if len(results[0]) == len(results[1]) and (unnamed or (alone and len(results[0]) == 1)):
        for one, other in zip(*results, strict=True):
            pair(one, other)
    labels = [
        [f for f in fields if side.section(f) == "labels"] for side, fields in ((reference, left), (candidate, right))
    ]
    if len(labels[0]) == len(labels[1]) == 1:
        pair(labels[0][0], labels[1][0])
    found_all = Pairing(pairs, left, right)
    if choice is None or isinstance(choice, Mapping):
        return found_all
    return _only(found_all, reference, candidate, [choice] if isinstance(choice, str) else list(choice))


def find(side: Side, fields: Iterable[str], name: str) -> list[str]:
    """Return the fields that a user's name means: the one of that full name, else all of that short name."""
    fields = list(fields)
    return [name] if name in fields else [field for field in fields if side.short_name(field) == name]


def _require(side: Side, fields: list[str], name: str, role: str) -> str:
    found = find(side, fields, name)
    if len(found) != 1:
        raise DataError(f"fields= names {name!r}, which is not one field of the {role}. It has: {quoted(fields)}.")
    return found[0]


def _by_short_name(reference: Side, left: list[str], candidate: Side, right: list[str]) -> list[tuple[str, str]]:
    """Pair the names of plain arrays with the fields of a run, which have a section too."""
    if reference.plain == candidate.plain:
        return []
    names, run, fields = (left, candidate, list(right)) if reference.plain else (right, reference, list(left))
    pairs = []
    for name in names:
        found = sorted(find(run, fields, name), key=run.holds_data)
        labels = [field for field in fields if run.section(field) == "labels"]
        if found := found or (labels if name in LABEL_KEYS and len(labels) == 1 else []):
            fields.remove(found[0])
            pairs.append((name, found[0]) if reference.plain else (found[0], name))
    return pairs


def _only(pairing: Pairing, reference: Side, candidate: Side, names: list[str]) -> Pairing:
    left, right = set(), set()
    for name in names:
        found = find(reference, reference.fields, name), find(candidate, candidate.fields, name)
        if not any(found):
            known = quoted(sorted({*reference.fields, *candidate.fields}))
            raise DataError(f"fields= names {name!r}, which neither side has. They have: {known}.")
        left.update(found[0])
        right.update(found[1])
    return Pairing(
        {one: other for one, other in pairing.pairs.items() if one in left or other in right},
        [field for field in pairing.only_reference if field in left],
        [field for field in pairing.only_candidate if field in right],
    )
