"""Deduplicating samples across ranks, with the same decision on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from isoeval.base.blocks import Block
from isoeval.base.columns import Field, assemble
from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.indices import LABEL_KEYS, check_repeats, describe_gaps, first_copies, later_copies
from isoeval.ranks.group import Group, alike_on_all_ranks
from isoeval.store.blocks import BlockStore


class Merge(NamedTuple):
    """All ranks' distinct indices, ascending; the positions of this rank's kept rows; the total number of rows."""

    distinct: Array
    own: Array
    rows: int


def plan_merge(
    group: Group, store: BlockStore, fields: Mapping[str, Field], size: int | None, allow_gaps: bool
) -> Merge:
    """All-gather the indices, check for gaps and conflicting labels, and keep the lowest rank's first copy."""
    parts = group.all_gather_array("accumulate(): the indices", store.indices())
    index = np.concatenate(parts)
    start = sum(map(len, parts[: group.rank]))
    distinct, firsts = first_copies(index)
    with alike_on_all_ranks():
        if not allow_gaps and (gaps := describe_gaps(distinct, size)):
            raise DataError(f"{gaps}. Look for drop_last=True or a skipped batch, or pass allow_gaps=True.")

    def own_among(positions: Array) -> Array:
        return np.sort(positions[(positions >= start) & (positions < start + len(parts[group.rank]))] - start)

    later, originals = later_copies(index, distinct, firsts)
    if len(later) and (labels := [name for name in fields if name in LABEL_KEYS]):
        involved = np.union1d(later, originals)
        positions = own_among(involved)
        # These blocks are numbered by their place among the rows involved, not by sample.
        numbers = np.searchsorted(involved, positions + start)
        blocks = [
            Block(numbers[places], {n: b.columns[n] for n in labels}).copy() for places, b in store.rows_at(positions)
        ]
        blocks += [block for _, block in group.pass_blocks("accumulate(): repeated labels", list(blocks))]
        with alike_on_all_ranks():
            for name in labels:
                rows = assemble(fields[name], len(involved), ((b.indices, b.columns[name]) for b in blocks))
                first, second = ([rows[n] for n in np.searchsorted(involved, p)] for p in (originals, later))
                check_repeats(name, index[later], first, second)
    return Merge(distinct, own_among(firsts), len(index))
