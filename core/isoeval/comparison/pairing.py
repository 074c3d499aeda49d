"""Pairing the candidate's fields with the reference's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from isoeval.base.errors import DataError
from isoeval.base.host import is_inexact
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.text import quoted
from isoeval.base.trees import is_unnamed
from isoeval.comparison.sides import Side

FieldChoice = str | Iterable[str] | Mapping[str, str | None]


class Pairing(NamedTuple):
    """The paired fields, the fields that only one side has, and the fields that the user excluded.

    ``by_shape`` lists the reference fields that were paired only by shape and order.
    """

    pairs: dict[str, str]
    only_reference: list[str]
    only_candidate: list[str]
    left_out: list[str]
    by_shape: list[str]


def pair_fields(reference: Side, candidate: Side, choice: FieldChoice | None) -> Pairing:
    """Pair fields by the user's choice, then by name, then by position (single or unnamed fields), then by shape."""
    left, right = dict.fromkeys(reference.fields), dict.fromkeys(candidate.fields)
    pairs: dict[str, str] = {}
    left_out = []

    def pair(one: str, other: str) -> None:
        pairs[one] = other
        del left[one], right[other]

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
            del fields[found]
            left_out.append(found)
    for name in [name for name in left if name in right]:
        pair(name, name)
    for one, other in _by_short_name(reference, left, candidate, right):
        pair(one, other)
    results = [
        [f for f in fields if not side.holds_data(f)] for side, fields in ((reference, left), (candidate, right))
    ]
    if len(results[0]) != len(results[1]):  # An export seldom returns a cache.
        results = [
            [f for f in own if f not in s.extras] for own, s in zip(results, (reference, candidate), strict=True)
        ]
    alone = all(reference.holds_data(one) or candidate.holds_data(other) for one, other in pairs.items())
    unnamed = any(
        all(is_unnamed(side.short_name(f)) for f in fields)
        for side, fields in zip((reference, candidate), results, strict=True)
    )
    if len(results[0]) == len(results[1]) and (unnamed or (alone and len(results[0]) == 1)):
        for one, other in zip(*results, strict=True):
            pair(one, other)
    by_shape = _by_shape(reference, left, candidate, right)
    for one, other in by_shape.items():
        pair(one, other)
    labels = [
        [f for f in fields if side.section(f) == "labels"] for side, fields in ((reference, left), (candidate, right))
    ]
    if len(labels[0]) == len(labels[1]) == 1:
        pair(labels[0][0], labels[1][0])
    found_all = Pairing(pairs, list(left), list(right), list(dict.fromkeys(left_out)), list(by_shape))
    if choice is None or isinstance(choice, Mapping):
        return found_all
    return _only(found_all, reference, candidate, [choice] if isinstance(choice, str) else list(choice))


def find(side: Side, fields: Collection[str], name: str) -> list[str]:
    """Return the field with this full name, or else all fields with this short name."""
    return [name] if name in fields else [field for field in fields if side.short_name(field) == name]


def _require(side: Side, fields: Collection[str], name: str, role: str) -> str:
    found = find(side, fields, name)
    if len(found) != 1:
        raise DataError(f"fields= names {name!r}, which is not one field of the {role}. It has: {quoted(fields)}.")
    return found[0]


def _by_short_name(
    reference: Side, left: Collection[str], candidate: Side, right: Collection[str]
) -> list[tuple[str, str]]:
    """Pair plain arrays with a run's fields by name, ignoring the fields' section prefix."""
    if reference.plain == candidate.plain:
        return []
    names, run, fields = (left, candidate, right) if reference.plain else (right, reference, left)
    by_name = {run.short_name(field): field for field in reversed(sorted(fields, key=run.holds_data))}  # noqa: C413
    found = {by_name[name]: name for name in names if name in by_name}
    labels = [field for field in fields if run.section(field) == "labels" and field not in found]
    keys = [name for name in names if name in LABEL_KEYS and name not in by_name]
    if keys and len(labels) == 1:
        found[labels[0]] = keys[0]
    return [(name, field) if reference.plain else (field, name) for field, name in found.items()]


def _by_shape(reference: Side, left: Collection[str], candidate: Side, right: Collection[str]) -> dict[str, str]:
    """Pair the remaining outputs whose shape is unique, or all if both sides have the same sequence of mixed shapes."""

    def shapes(side: Side, fields: Iterable[str]) -> dict[str, Hashable]:
        kinds = {name: side.kind(name) for name in fields if not side.holds_data(name)}
        return {name: (kind.shape, is_inexact(kind.dtype)) for name, kind in kinds.items()}

    ours, theirs = shapes(reference, left), shapes(candidate, right)
    if list(ours.values()) == list(theirs.values()) and len(set(ours.values())) > 1:
        return dict(zip(ours, theirs, strict=True))
    counts = [Counter(shapes(side, side.fields).values()) for side in (reference, candidate)]
    partners = {shape: name for name, shape in theirs.items() if counts[0][shape] == counts[1][shape] == 1}
    return {name: partners[shape] for name, shape in ours.items() if shape in partners}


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
        [field for field in reference.fields if field not in left and pairing.pairs.get(field) not in right],
        [field for field in pairing.by_shape if field in left or pairing.pairs[field] in right],
    )
