"""A group of ranks, and the steps that they take together. One process is a group too."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from isoeval.errors import DataError
from isoeval.host import Array
from isoeval.ranks.link import Link, mark_announced
from isoeval.tensors.blocks import Block
from isoeval.tensors.codec import decode_block, encode_blocks, pack, unpack

TIMEOUT = 1800.0

CHUNK_BYTES = 16 * 1024**2
_NOTHING = np.empty(0, np.uint8)


def checked_timeout(timeout: object) -> float:
    """Return a timeout in seconds, cut to about a month so that every engine can hold it."""
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise DataError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return min(float(timeout), 2e6)


class Group:
    """Every rank must take the same steps in the same order. A step's name says where a rank is, in messages."""

    def __init__(self, link: Link | None = None, timeout: float = TIMEOUT) -> None:
        self._link = link
        self.timeout = timeout
        self.rank = 0 if link is None else link.channel.rank
        self.size = 1 if link is None else link.channel.size

    def all_gather_bytes(self, step: str, message: Array, dst: int | None = None) -> list[Array]:
        """Return each rank's bytes; off ``dst`` the others' only show whether they are empty."""
        return [message] if self._link is None else self._link.all_gather(step, message, dst, self.timeout)

    def all_gather_json(self, step: str, values: Any = None) -> list[Any]:
        """Return each rank's JSON values, on every rank."""
        if self._link is None:
            return [values]
        return [unpack(message)[0] for message in self.all_gather_bytes(step, pack(values))]

    def all_gather_array(self, step: str, array: Array) -> list[Array]:
        """Return each rank's array, on every rank."""
        if self._link is None:
            return [array]
        return [unpack(message)[1][0] for message in self.all_gather_bytes(step, pack(None, [array]))]

    def pass_blocks(
        self, step: str, blocks: Iterable[Block], dst: int | None = None, chunk_bytes: int = CHUNK_BYTES
    ) -> Iterator[tuple[int, Block]]:
        """Send blocks to the other ranks, or to ``dst``, a few megabytes at a time, and yield theirs by rank."""
        if self._link is None:
            return
        outgoing = iter(()) if dst == self.rank else _chunks(blocks, max(chunk_bytes // (self.size - 1), 256 * 1024))
        while True:
            messages = self.all_gather_bytes(step, next(outgoing, _NOTHING), dst)
            if not any(map(len, messages)):
                return
            for rank, message in enumerate(messages if dst in (None, self.rank) else ()):
                if rank != self.rank and len(message):
                    yield rank, decode_block(message)

    def checked_dst(self, dst: object) -> int | None:
        """Return a destination that is None or one of the ranks."""
        if dst is None or (isinstance(dst, numbers.Integral) and 0 <= int(dst) < self.size):
            return None if dst is None else int(dst)
        raise DataError(f"dst must be None or a rank from 0 to {self.size - 1}, not {dst!r}.")

    def announce(self, error: BaseException) -> None:
        """Make the other ranks raise at their next step, with this rank's number and the error."""
        if self._link is not None:
            self._link.announce(error, self.timeout)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Announce an error in the block. The block, or what follows it, must have a step for the others to hear at."""
        try:
            yield
        except BaseException as error:
            self.announce(error)
            raise

    def run_on_rank0(self, step: str, job: Callable[[], Any]) -> Any:
        """Run a job on rank 0, and return its JSON result on every rank."""
        with self.guard():
            return self.all_gather_json(step, job() if self.rank == 0 else None)[0]


@contextmanager
def alike_on_all_ranks() -> Iterator[None]:
    """For checks that every rank makes on the same values, so that all raise and none needs telling."""
    try:
        yield
    except DataError as error:
        raise mark_announced(error) from None


def same_on_all(values: Sequence[Any], what: str, fix: str) -> None:
    """Raise unless every rank has given the same value."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise mark_announced(DataError(f"{what} is {values[0]!r} on rank 0 but {value!r} on rank {rank}. {fix}"))


def _chunks(blocks: Iterable[Block], limit: int) -> Iterator[Array]:
    held: list[Block] = []
    size = 0
    for block in blocks:
        step = max(len(block.indices) * limit // block.nbytes, 1)
        for start in range(0, len(block.indices), step):
            held.append(block.part(start, start + step))
            size += held[-1].nbytes
            if size * 4 >= limit * 3:
                yield encode_blocks(held)
                held, size = [], 0
    if held:
        yield encode_blocks(held)
