"""Reconciling the fields of all ranks, before any rows are sent."""

from __future__ import annotations

from collections.abc import Mapping

from isoeval.base.columns import Field, widened
from isoeval.base.errors import DataError
from isoeval.ranks.group import Group, alike_on_all_ranks


def agree_on_fields(group: Group, step: str, own: Mapping[str, Field]) -> dict[str, Field]:
    """All-gather and merge the ranks' field types. A rank with no rows has no fields, and adopts the others'."""
    shared = group.all_gather_json(step, [[name, field.dtype, field.shape] for name, field in own.items()])
    schemas = [(rank, {n: Field(dtype, tuple(shape)) for n, dtype, shape in s}) for rank, s in enumerate(shared) if s]
    if not schemas:
        return {}
    first, merged = schemas[0]
    with alike_on_all_ranks():
        for rank, fields in schemas[1:]:
            for name in [name for name in (*merged, *fields) if name not in merged or name not in fields]:
                has, lacks = (first, rank) if name in merged else (rank, first)
                raise DataError(
                    f"Field {name!r} is {(merged | fields)[name].dtype} on rank {has} but missing on rank {lacks}. "
                    "Give the same fields on every rank."
                )
            places = (f"on rank {first}", f"on rank {rank}")
            merged = {name: widened(name, field, fields[name], places) for name, field in merged.items()}
    return merged
