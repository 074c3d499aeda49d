"""The ``collectives`` capability: process groups, and launching ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from isoeval.base.host import Array


@dataclass(frozen=True)
class Launch:
    """This process's rank, world size and local rank, as a launcher set them."""

    launcher: str
    rank: int
    size: int
    local_rank: int


class Channel(Protocol):
    """A process group that only moves bytes. isoeval calls it from a single thread, which is not the main thread."""

    @property
    def rank(self) -> int:
        """This process's rank within the group."""

    @property
    def size(self) -> int:
        """The number of ranks in the group."""

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        """Send one buffer to each rank in ``sends``, fill one from each rank in ``receives``, and wait for all.

        Buffers are contiguous uint8, never empty, and of the same length at both ends. Ranks that are not named
        take no part. If a rank has exited, or does not arrive within ``timeout`` seconds, raise ``RanksLostError``.
        """

    def abandon(self, code: int) -> None:
        """Ensure that this process, which is about to exit with ``code``, does not wait for other ranks."""


class Collectives(Protocol):
    """The ``collectives`` capability. Its module should import the framework only in ``join`` and for a channel."""

    def missing(self) -> str | None:
        """Return how to install the engine's missing dependencies, or None if none are missing."""

    def current(self) -> Channel | None:
        """Return the default group if the program has initialised it, as the same object each time."""

    def wrap(self, group: Any) -> Channel | None:
        """Return the channel (always the same object) for an engine's group that includes this rank, else None."""

    def join(self, launch: Launch, timeout: float) -> Channel:
        """Initialise the default group, in a process that a launcher or ``commands`` started."""

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        """Return the arguments and extra environment variables of each process to run ``count`` ranks on loopback.

        If there is not one process per rank, a rank's exit code may be written to ``scratch`` as ``exit-<rank>``.
        """
