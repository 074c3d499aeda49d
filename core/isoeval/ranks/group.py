"""A process group and its collective operations ("steps"). A single process is a group too."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from isoeval.base.blocks import Block
from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.ranks.link import Link, mark_announced
from isoeval.tensors.codec import decode_block, encode_blocks, pack, unpack

TIMEOUT = 1800.0

CHUNK_BYTES = 16 * 1024**2
_NOTHING = np.empty(0, np.uint8)


def checked_timeout(timeout: object) -> float:
    """Validate a timeout in seconds, and cap it at about a month so that every engine can represent it."""
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise DataError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return min(float(timeout), 2e6)


class Group:
    """A process group. Every rank must make the same collective calls in order. ``step`` names one in errors."""

    def __init__(self, link: Link | None = None, timeout: float = TIMEOUT) -> None:
        self._link = link
        self.timeout = timeout
        self.rank = 0 if link is None else link.channel.rank
        self.size = 1 if link is None else link.channel.size

    def among(self, ranks: Collection[int]) -> Group:
        """Return the group of some of these ranks, this one included. The others take no part in it."""
        if self._link is None or len(ranks) == self.size:
            return self
        return Group(self._link.among(sorted(ranks)) if len(ranks) > 1 else None, self.timeout)

    def all_gather_bytes(self, step: str, message: Array, dst: int | None = None) -> list[Array]:
        """All-gather bytes. On ranks other than ``dst``, the others' messages only show whether they are empty."""
        return [message] if self._link is None else self._link.all_gather(step, message, dst, self.timeout)

    def all_gather_json(self, step: str, values: Any = None) -> list[Any]:
        """All-gather JSON values."""
        if self._link is None:
            return [values]
        return [unpack(message)[0] for message in self.all_gather_bytes(step, pack(values))]

    def all_gather_array(self, step: str, array: Array) -> list[Array]:
        """All-gather an array."""
        if self._link is None:
            return [array]
        return [unpack(message)[1][0] for message in self.all_gather_bytes(step, pack(None, [array]))]

    def pass_blocks(
        self, step: str, blocks: Iterable[Block], dst: int | None = None, chunk_bytes: int = CHUNK_BYTES
    ) -> Iterator[tuple[int, Block]]:
        """Send blocks to the other ranks, or to ``dst``, in chunks. Yield each received block with its rank."""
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
        """Return ``dst``, or raise unless it is None or a valid rank."""
        if dst is None or (isinstance(dst, numbers.Integral) and 0 <= int(dst) < self.size):
            return None if dst is None else int(dst)
        raise DataError(f"dst must be None or a rank from 0 to {self.size - 1}, not {dst!r}.")

    def announce(self, error: BaseException) -> None:
        """Make the other ranks raise at their next collective call, naming this rank and the error."""
        if self._link is not None:
            self._link.announce(error, self.timeout)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Announce an error in the block to the other ranks. They need a collective call in or after it to see it."""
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
    """Wrap a check that fails identically on all ranks, so that its error need not be announced."""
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
