"""Choosing the rows of a batch on which a model's layers are recorded, so that their tensors fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from isoeval.base.host import Array
from isoeval.data.options import DataOptions
from isoeval.data.schema import Step
from isoeval.data.steps import rows_of
from isoeval.recording.values import OutOfRoom

# If a batch's tensors take more than this on the host, fewer of its rows are taken.
HOST_BYTES = 4 * 1024**3

_T = TypeVar("_T")


def on_rows_that_fit(
    work: Callable[[Step, float], _T], step: Step, rows: Array, options: DataOptions, sizes: range | None
) -> _T:
    """Return ``work(batch, free_bytes)`` for some rows of a batch, or for the first few of those if memory runs out.

    ``sizes`` are the numbers of rows that a model file takes. Rows are repeated to reach the least.
    """
    least, most = (1, len(rows)) if sizes is None else (sizes[0], sizes[-1])
    count = max(min(len(rows), most), least)
    while True:
        picks = np.resize(np.sort(rows[:count]), count)
        is_whole = np.array_equal(picks, np.arange(len(step.indices)))
        with suppress(OutOfRoom):
            return work(
                step if is_whole else rows_of(step, picks, options, False), HOST_BYTES if count > least else math.inf
            )
        count = max(count // 4, least)
