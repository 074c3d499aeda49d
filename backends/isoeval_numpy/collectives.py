"""NumPy's distributed engine: MPI, through mpi4py. Importing mpi4py.MPI initialises MPI, so the import is lazy."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isoeval.plugin_api import BackendError, Launch, RankError
from isoeval_numpy.channel import MpiChannel

# The shell dies of a signal if its rank did. MPICH's mpiexec may overlook a plain exit, and leave the others waiting.
_NOTE_EXIT = (
    'trap : INT TERM; "$@"; code=$?; echo $code > "$0/exit-${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"; '
    "case $code in 130|143) ;; 129|13?|14?|15?) kill -KILL $$ ;; esac; exit $code"
)
_INSTALL = 'For MPI: pip install "isoeval[mpi]" mpich, or the same without mpich beside an MPI of your own.'


class NumpyCollectives:
    def __init__(self) -> None:
        self._channels: list[MpiChannel] = []

    def missing(self) -> str | None:
        return None if importlib.util.find_spec("mpi4py") else _INSTALL

    def current(self) -> MpiChannel | None:
        mpi = _initialised()
        # Imported outside mpiexec, MPI makes a world of one, which is not a group that the program chose.
        return None if mpi is None or mpi.COMM_WORLD.size == 1 else self.wrap(mpi.COMM_WORLD)

    def wrap(self, group: Any) -> MpiChannel | None:
        mpi = _initialised()
        if mpi is None or not isinstance(group, mpi.Intracomm) or group == mpi.COMM_NULL:
            return None
        if not any(channel.communicator is group for channel in self._channels):
            self._channels.append(MpiChannel(mpi, group))
        return next(channel for channel in self._channels if channel.communicator is group)

    def join(self, launch: Launch, timeout: float) -> MpiChannel:
        importlib.import_module("mpi4py.MPI")
        channel = self.current()
        if channel is None or channel.size != launch.size:
            raise RankError(
                f"{launch.launcher} started {launch.size} ranks, but MPI does not see them. Use its own mpiexec."
            )
        return channel

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        program = shutil.which(
            "mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        )
        if program is None:
            raise BackendError(f"There is no mpiexec to start the ranks with. {_INSTALL}")
        hydra = "HYDRA" in subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        options = (
            ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"] if hydra else ["--oversubscribe"]
        )
        local = {
            "UCX_TLS": "self,sm",
            "FI_TCP_IFACE": "lo",
            "FI_SOCKETS_IFACE": "lo",
            "OMPI_MCA_btl_tcp_if_include": "lo",
        }
        # mpiexec does not say which rank it lost, so a shell around each notes its exit code.
        noting = ["sh", "-c", _NOTE_EXIT, str(scratch)]
        return [([program, *options, "-n", str(count), *noting, *command], local)]


def _initialised() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None
