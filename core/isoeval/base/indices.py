"""Sample indices: repeats, order and gaps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from isoeval.base.columns import Rows, same_row
from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.text import counted, first_few

# The names under which a dict holds labels.
LABEL_KEYS = ("labels", "label", "target", "y")

_MOST_PADDING = 32


def first_copies(index: Array) -> tuple[Array, Array]:
    """Return the distinct indices in ascending order, and the position where each first occurs."""
    if (index[1:] > index[:-1]).all():
        return index, np.arange(len(index))
    if (top := int(index.max())) < 2 * len(index):  # Dense enough for a table, which is quicker than sorting.
        table = np.full(top + 1, len(index))
        np.minimum.at(table, index, np.arange(len(index)))
        distinct = np.flatnonzero(table < len(index))
        return distinct, table[distinct]
    distinct, positions = np.unique(index, return_index=True)
    return distinct, positions


def later_copies(index: Array, distinct: Array, firsts: Array) -> tuple[Array, Array]:
    """Return the positions of the repeated rows, and for each the position of its first occurrence."""
    repeated = np.ones(len(index), bool)
    repeated[firsts] = False
    later = np.flatnonzero(repeated)
    return later, firsts[np.searchsorted(distinct, index[later])]


def check_repeats(name: str, index: Array, first: Rows, later: Rows) -> None:
    """Raise unless each repeated sample has the same label both times."""
    for sample, one, other in zip(index.tolist(), first, later, strict=True):
        if not same_row(one, other):
            raise DataError(
                f"Index {sample} came twice with different {name!r}, so it stands for two samples. "
                "Number the samples by their place in the whole dataset, listed in one order on every rank."
            )


def describe_gaps(distinct: Array, size: int | None) -> str | None:
    """Describe which samples are missing from ascending indices, or return None."""
    if size is None and not len(distinct):
        return None
    start, stop = (0, size) if size is not None else (int(distinct[0]), int(distinct[-1]) + 1)
    missing = stop - start - len(distinct)
    if not missing:
        return None
    return (
        f"{counted(missing, 'sample')} of the indices {start} to {stop - 1} {'is' if missing == 1 else 'are'} "
        f"missing: {first_few(_absent(distinct, start, stop), missing)}"
    )


def check_few_repeats(rows: int, samples: int) -> None:
    """Raise if far more indices repeat than sampler padding explains. Use it when no size or labels can check them."""
    if rows - samples >= max(samples // 2, _MOST_PADDING):
        raise DataError(
            f"{rows - samples:,} of {rows:,} rows repeat an index, which leaves {samples:,} samples. An index is a "
            "sample's place in the whole dataset, not in a batch or on a rank. If the repeats are meant, give size=."
        )


def _absent(distinct: Array, start: int, stop: int) -> Iterator[int]:
    if not len(distinct):
        yield from range(start, stop)
        return
    yield from range(start, int(distinct[0]))
    for place in np.flatnonzero(np.diff(distinct) > 1):
        yield from range(int(distinct[place]) + 1, int(distinct[place + 1]))
    yield from range(int(distinct[-1]) + 1, stop)
