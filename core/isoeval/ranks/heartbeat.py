"""Exchanging progress and failures between ranks during a long loop, without blocking them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager

from isoeval.base.errors import RankError
from isoeval.ranks.group import Group
from isoeval.ranks.link import PATIENCE, fulfil, mark_announced

_INTERVAL = 0.2


class Heartbeat:
    """All-gathers progress on a thread, so that one rank's failure stops the others at their next batch."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._own = 0
        self._others = 0
        self._show: Callable[[int], None] = lambda total: None
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._outcome: futures.Future[None] = futures.Future()

    @property
    def total(self) -> int:
        """The number of samples that all ranks have finished, as far as this rank knows."""
        return self._own + self._others

    def advance(self, samples: int) -> None:
        """Count this rank's samples, and raise if another rank has failed."""
        self._own += samples
        self._show(self.total)
        if self._group.size > 1 and self._outcome.done():
            self._outcome.result()

    @contextmanager
    def running(self, show: Callable[[int], None]) -> Iterator[None]:
        """Run the heartbeat during a block that makes no collective calls. On exit, wait for every rank.

        ``show`` is given the total whenever it may have changed.
        """
        self._show = show
        if self._group.size == 1:
            yield
            return
        threading.Thread(
            target=fulfil, args=(self._outcome, self._keep_in_touch), name="isoeval-heartbeat", daemon=True
        ).start()
        try:
            yield
            self._ended.set()
            self._outcome.result()
        except BaseException as error:
            self._error = error
            self._ended.set()
            futures.wait([self._outcome], PATIENCE)
            mark_announced(error)
            raise

    def _keep_in_touch(self) -> None:
        group = self._group
        counts, moved = [0] * group.size, [time.monotonic()] * group.size
        while True:
            ended = self._ended.is_set()
            if self._error is not None:
                group.announce(self._error)
                return
            stalled = [rank for rank in range(group.size) if ended and time.monotonic() - moved[rank] > group.timeout]
            states = group.all_gather_json("the evaluation loop", [self._own, ended, stalled])
            for rank, (count, done, _) in enumerate(states):
                if done or count != counts[rank] or not ended:
                    counts[rank], moved[rank] = count, time.monotonic()
            self._others = sum(counts) - counts[group.rank]
            if ended:
                self._show(sum(counts))
            if all(done for _, done, _ in states):
                return
            if late := [rank for _, _, ranks in states for rank in ranks if not states[rank][1]]:
                raise mark_announced(
                    RankError(
                        f"Rank {late[0]} has finished no batch within the timeout of {group.timeout:g} s, while the "
                        "others wait. Look for a hang in its model or data, or raise timeout= or --timeout."
                    )
                )
            if not ended:  # A rank that has ended goes straight to the next step, and waits there.
                self._ended.wait(_INTERVAL)
