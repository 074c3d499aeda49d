"""The capability ``collectives``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from isoeval.host import Array


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: str
    rank: int
    size: int
    local_rank: int


class Channel(Protocol):
    """A process group, reduced to moving bytes. isoeval calls it from one thread, which is not the main one."""

    @property
    def rank(self) -> int:
        """This process's number within the group."""

    @property
    def size(self) -> int:
        """The number of ranks in the group."""

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        """Send one buffer to each of some ranks, fill one from each of some ranks, and return when all are done.

        Buffers are contiguous uint8, never empty, and of the same length at both ends. Ranks that are not named
        take no part. If a rank is gone, or does not come within ``timeout`` seconds, raise ``RanksLostError``.
        """

    def abandon(self, code: int) -> None:
        """Make sure that this process's exit, which follows with this code, waits for no other rank."""


class Collectives(Protocol):
    """The capability ``collectives``. Its module should import the framework only in ``join`` and for a channel."""

    def missing(self) -> str | None:
        """Return how to install what the engine lacks, or None if it lacks nothing."""

    def current(self) -> Channel | None:
        """Return the default group if the program has initialised it, as the same object each time."""

    def wrap(self, group: Any) -> Channel | None:
        """Return a channel, the same each time, for one of the engine's groups that has this rank. Else None."""

    def join(self, launch: Launch, timeout: float) -> Channel:
        """Initialise the default group, in a process that a launcher or ``commands`` started."""

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        """Return the processes to start, as arguments and added variables, to run ``count`` ranks on loopback.

        If they are not one for each rank, a rank's exit code may be left in ``scratch`` as ``exit-<rank>``.
        """
