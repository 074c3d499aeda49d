"""Exchanging bytes within an MPI communicator."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from isoeval.plugin_api import Array, RankError, RanksLostError

_TAG, _GOODBYE = 0x150E, 0x150F


class MpiChannel:
    def __init__(self, mpi: Any, communicator: Any) -> None:
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise RankError("isoeval calls MPI from a thread. Leave mpi4py.rc.threads and thread_level as they are.")
        self._mpi = mpi
        self._unfinished: list[Any] = []
        self.communicator = communicator
        self.rank: int = communicator.rank
        self.size: int = communicator.size
        atexit.register(self._say_goodbye)

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        pending = [
            (peer, post([buffer, self._mpi.BYTE], peer, _TAG))
            for post, buffers in ((self.communicator.Irecv, receives), (self.communicator.Isend, sends))
            for peer, buffer in buffers.items()
        ]
        started = time.monotonic()
        while pending := [(peer, request) for peer, request in pending if not request.Test()]:
            waited = time.monotonic() - started
            late = {peer for peer, _ in pending}
            gone = [peer for peer in late if self.communicator.Iprobe(peer, _GOODBYE)] if waited > 0.5 else []
            # Tested once more, since a rank's last message may have come just before its goodbye.
            gone = [peer for peer, request in pending if peer in gone and not request.Test()]
            if gone or waited > timeout:
                self._unfinished.append((pending, sends, receives))  # MPI may still use the buffers.
                raise RanksLostError(sorted(set(gone) or late), timed_out=not gone)
            # MPI moves data only while it is polled, so sleep little at first, and more when a rank is late.
            time.sleep(0 if waited < 0.02 else min(waited / 100, 0.005))

    def abandon(self, code: int) -> None:
        # At exit, mpi4py then aborts the job, where it would otherwise wait in MPI_Finalize for every rank.
        importlib.import_module("mpi4py.run").set_abort_status(code)

    def _say_goodbye(self) -> None:
        """Notify the peers that this rank is exiting, since it then blocks in MPI_Finalize until all ranks exit."""
        if not self._mpi.Is_finalized() and self.communicator != self._mpi.COMM_NULL:
            peers = [peer for peer in range(self.size) if peer != self.rank]
            with suppress(self._mpi.Exception):
                self._unfinished += [self.communicator.Isend([b"", self._mpi.BYTE], peer, _GOODBYE) for peer in peers]
