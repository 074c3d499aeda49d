"""Joining small, quick batches after the model, since scoring and storing cost about the same for one as for many."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import numpy as np

from isoeval.base.columns import Column, join
from isoeval.base.errors import DataError, MetricError
from isoeval.evaluation.forward import Rows

# The first batches go one by one, so that a mistake shows at once.
_FIRST_BATCHES = 4
_QUICK_SECONDS, _SMALL_BYTES, _MOST_BATCHES = 0.002, 32 * 1024, 32


def consume_gathered(batches: Iterator[Rows], consume: Callable[[Rows], None], may_join: bool) -> None:
    """Pass all rows on, in order. Those that are waiting when an error comes are passed on before it is raised."""
    waiting: list[Rows] = []
    kinds, last = None, time.perf_counter()
    try:
        for number, (indices, sections) in enumerate(batches):
            columns = [column for own in sections.values() for column in own.values()]
            before, kinds = kinds, [(name, *own) for name, own in sections.items()] + list(map(_kind, columns))
            is_quick = may_join and number >= _FIRST_BATCHES and time.perf_counter() - last < _QUICK_SECONDS
            can_wait = is_quick and sum([column.values.nbytes for column in columns]) < _SMALL_BYTES
            if not can_wait or kinds != before or len(waiting) == _MOST_BATCHES:
                _pass_on(waiting, consume)
            if can_wait:  # Copies, since the model or the data may refill a buffer.
                copies = {name: {field: c.copy() for field, c in own.items()} for name, own in sections.items()}
                waiting.append(Rows(indices, copies))
            else:
                consume(Rows(indices, sections))
            last = time.perf_counter()
    finally:
        _pass_on(waiting, consume)


def _kind(column: Column) -> tuple[object, ...]:
    return column.dtype, column.values.ndim, column.shapes is None or column.shapes.shape[1]


def _pass_on(waiting: list[Rows], consume: Callable[[Rows], None]) -> None:
    if not (parts := waiting[:]):
        return
    waiting.clear()
    sections = {
        name: {field: join([part.sections[name][field] for part in parts]) for field in own}
        for name, own in parts[0].sections.items()
    }
    try:
        consume(Rows(np.concatenate([part.indices for part in parts]), sections))
    except (DataError, MetricError):
        for part in parts:  # To keep the batches before the one that is refused.
            consume(part)
        raise
