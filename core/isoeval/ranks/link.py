"""A reliable wrapper for a backend's channel: no exchange hangs forever, and a failure reaches every rank."""

from __future__ import annotations

import atexit
import copy
import queue
import struct
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from isoeval.base.errors import IsoevalError, RankError, RanksLostError
from isoeval.base.host import Array
from isoeval.base.text import first_few, summary_of
from isoeval.plugin_api import Channel

# Each step starts with a header of one size from every rank to every other. It holds a short message itself,
# so that a rank that has failed needs nothing from the others to say why.
_HEADER = struct.Struct("<?q48s")
_HEADER_BYTES = 2048
_INLINE_BYTES = _HEADER_BYTES - _HEADER.size
_PIECE_BYTES = 64 * 1024**2

# How long a rank that has failed waits for the others to hear it, and how long an engine may overrun a deadline.
PATIENCE = 5.0

_T = TypeVar("_T")
_ANNOUNCED = "_isoeval_announced"


class Link:
    """Runs a channel's exchanges in order on a dedicated thread, so that a stuck engine cannot block the caller."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.broken: str | None = None
        self._peers = [rank for rank in range(channel.size) if rank != channel.rank]
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._exchanges = 0
        threading.Thread(target=_work, args=(self._jobs,), name="isoeval-ranks", daemon=True).start()
        atexit.register(self._say_farewell)

    def among(self, ranks: Sequence[int]) -> Link:
        """Return a link between some of the ranks, this one included, on the same thread."""
        twin = copy.copy(self)
        twin.channel = _Subset(self.channel, ranks)
        twin._peers = [place for place in range(len(ranks)) if place != twin.channel.rank]
        return twin

    def all_gather(self, step: str, message: Array, dst: int | None, timeout: float) -> list[Array]:
        """All-gather messages. On ranks other than ``dst``, the others' only show whether they are empty."""
        if self.broken is not None:
            raise RankError(f"The process group cannot be used any more. {self.broken}")
        seen = self._exchanges
        done = self._submit(partial(self._step, step, message, dst, timeout))
        while not futures.wait([done], timeout + PATIENCE).done:
            if seen == self._exchanges:
                self.broken = f"The other ranks did not answer within the timeout of {timeout:g} s, at {step}."
                raise mark_announced(RankError(self.broken))
            seen = self._exchanges
        return done.result()

    def announce(self, error: BaseException, timeout: float) -> None:
        """Send an error to the other ranks in place of this rank's next collective. They need not have reached it."""
        if self.broken is None and not getattr(error, _ANNOUNCED, False):
            mark_announced(error)
            text = f"{error}" if isinstance(error, IsoevalError) else summary_of(error)
            message = np.frombuffer(text.encode("utf-8", "backslashreplace")[:_INLINE_BYTES], np.uint8)
            futures.wait([self._submit(partial(self._headers, "", message, True, timeout))], PATIENCE)

    def _say_farewell(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
            self.announce(error, PATIENCE)
            self.channel.abandon(1)

    def _submit(self, job: Callable[[], _T]) -> futures.Future[_T]:
        done: futures.Future[_T] = futures.Future()
        self._jobs.put(partial(fulfil, done, job))
        return done

    def _step(self, step: str, message: Array, dst: int | None, timeout: float) -> list[Array]:
        headers = self._headers(step, message, False, timeout)
        fields = {peer: _HEADER.unpack_from(header.data) for peer, header in headers.items()}
        inline = {peer: headers[peer][_HEADER.size :][:length] for peer, (_, length, _) in fields.items()}
        for peer, (failed, _, _) in fields.items():
            if failed:
                raise mark_announced(
                    RankError(f"Rank {peer} failed: {inline[peer].tobytes().decode(errors='replace')}")
                )
        for peer, (_, _, name) in fields.items():
            if (theirs := name.rstrip(b"\0").decode(errors="replace")) != step:
                raise mark_announced(
                    RankError(
                        f"Rank {self.channel.rank} is at {step}, but rank {peer} is at {theirs}. "
                        "Make the same calls in the same order, with the same dst, on every rank."
                    )
                )
        wanted = self._peers if dst in (None, self.channel.rank) else []
        bodies = {peer: np.empty(fields[peer][1], np.uint8) for peer in wanted if fields[peer][1] > _INLINE_BYTES}
        targets = [peer for peer in self._peers if dst in (None, peer) and len(message) > _INLINE_BYTES]
        for start in range(0, max([len(message) * bool(targets), *map(len, bodies.values())]), _PIECE_BYTES):
            piece = slice(start, start + _PIECE_BYTES)
            sends = {peer: message[piece] for peer in targets if start < len(message)}
            self._exchange(step, sends, {peer: b[piece] for peer, b in bodies.items() if start < len(b)}, timeout)
        got = {peer: bodies[peer] if peer in bodies else inline[peer].copy() for peer in self._peers}
        return [message if rank == self.channel.rank else got[rank] for rank in range(self.channel.size)]

    def _headers(self, step: str, message: Array, failed: bool, timeout: float) -> dict[int, Array]:
        header = np.zeros(_HEADER_BYTES, np.uint8)
        _HEADER.pack_into(header.data, 0, failed, len(message), step.encode())
        if len(message) <= _INLINE_BYTES:
            header[_HEADER.size :][: len(message)] = message
        headers = {peer: np.zeros(_HEADER_BYTES, np.uint8) for peer in self._peers}
        try:
            self._exchange(step, dict.fromkeys(self._peers, header), headers, timeout)
        except RankError:
            # A rank that has said why it failed, and then left, is better known by its own words.
            if not any(received[0] for received in headers.values()):
                raise
        return headers

    def _exchange(self, step: str, sends: dict[int, Array], receives: dict[int, Array], timeout: float) -> None:
        try:
            self.channel.exchange(sends, receives, timeout)
        except Exception as cause:
            self.broken = _describe(cause, step, timeout)
            raise mark_announced(RankError(self.broken)) from cause
        self._exchanges += 1


class _Subset:
    def __init__(self, channel: Channel, ranks: Sequence[int]) -> None:
        self._channel, self._ranks, self.abandon = channel, ranks, channel.abandon
        self.rank, self.size = ranks.index(channel.rank), len(ranks)

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        sends, receives = ({self._ranks[place]: own for place, own in side.items()} for side in (sends, receives))
        self._channel.exchange(sends, receives, timeout)


def mark_announced(error: Any) -> Any:
    """Mark an error as one that need not be sent to the other ranks, and return it."""
    with suppress(AttributeError):
        setattr(error, _ANNOUNCED, True)
    return error


def fulfil(done: futures.Future[_T], job: Callable[[], _T]) -> None:
    """Run a job, and set its result or exception on a future."""
    try:
        done.set_result(job())
    except BaseException as error:
        done.set_exception(error)


def _work(jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()


def _describe(cause: Exception, step: str, timeout: float) -> str:
    if not isinstance(cause, RanksLostError):
        return f"The exchange with the other ranks failed at {step}, with {summary_of(cause)}"
    who = f"Rank{'s' * (len(cause.ranks) > 1)} {first_few(cause.ranks, len(cause.ranks))}" if cause.ranks else "A rank"
    if cause.timed_out:
        return (
            f"{who} did not come to {step} within the timeout of {timeout:g} s. "
            "Check that every rank makes this call and can be reached, or raise timeout= or --timeout."
        )
    return f"{who} ended, was killed or lost the connection before {step}. See the output there for the cause."
