"""Resolving a ``group=`` argument, or a launcher's environment variables, to a process group."""

from __future__ import annotations

import os
import threading
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from isoeval.base.errors import BackendError, RankError
from isoeval.base.text import summary_of
from isoeval.plugin_api import Channel, Launch, Launcher
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import available_backends, is_imported, registered_specs
from isoeval.ranks.group import TIMEOUT, Group, checked_timeout
from isoeval.ranks.link import PATIENCE, Link, fulfil

# SLURM_NTASKS will not do: a batch script has it too, and is one process.
_SLURM = Launcher("srun", rank="SLURM_PROCID", size="SLURM_STEP_NUM_TASKS", local_rank="SLURM_LOCALID")

_lock = threading.Lock()
_links: dict[int, Link] = {}


def find_group(group: Any, timeout: float = TIMEOUT) -> Group:
    """Return the group that a ``group=`` argument means."""
    if isinstance(group, Group):
        return group
    timeout = checked_timeout(timeout)
    if group is False:
        return Group(None, timeout)
    channel = initialised_channel() if group is None else _wrapped(group)
    if channel is None and (found := launch_here()):
        raise RankError(
            f"{found[1].launcher} started this process as rank {found[1].rank} of {found[1].size}, but no process "
            "group is initialised, so each rank would see only its own samples. Initialise your framework's "
            "process group first (for MPI, import mpi4py.MPI), or pass group=False to work alone."
        )
    return Group(None if channel is None or channel.size == 1 else _link_to(channel), timeout)


def prepare_group(group: Any) -> int:
    """Connect to the process group if it already exists, so that the other ranks notice if this one exits.

    Return the number of ranks, as far as it is known yet.
    """
    with suppress(RankError):
        return find_group(group).size
    return found[1].size if (found := launch_here()) else 1


def engines() -> list[Backend]:
    """Return the installed backends that have collectives, in the order in which they are preferred."""
    priorities = {spec.name: spec.engine_priority for spec in registered_specs()}
    found = [backend for backend in available_backends() if "collectives" in backend.capabilities]
    return sorted(found, key=lambda backend: -priorities[backend.name])


def initialised_channel() -> Channel | None:
    """Return the group that the program has initialised. Only frameworks that it has imported are asked."""
    channels = [channel for backend in _imported_engines() if (channel := backend.collectives.current())]
    return max(channels, key=lambda channel: channel.size, default=None)


def launch_here() -> tuple[Backend | None, Launch] | None:
    """Return the launcher's backend and this process's ``Launch``, or None unless it is one of several ranks."""
    if (found := _innermost_launcher()) is None or (size := _number(found[1].size) or 1) == 1:
        return None
    name, launcher = found
    rank, local = _number(launcher.rank) or 0, _number(launcher.local_rank)
    if local is None and (_number(_SLURM.rank), _number(_SLURM.size)) == (rank, size):
        # With MpiDefault=pmi2, srun sets MPI's rank and size for every program. MASTER_ADDR shows another intent.
        local = _number(_SLURM.local_rank)
        name, launcher = (None, _SLURM) if "MASTER_ADDR" in os.environ else found
    backend = next((backend for backend in engines() if backend.name == name), None)
    return backend, Launch(launcher.name, rank, size, rank if local is None else local)


def own_device_number() -> int:
    """Return the device number that a launcher assigned to this process, or else its local rank."""
    found = _innermost_launcher()
    if found is not None and (number := _number(found[1].device or "")) is not None:
        return number
    return 0 if (launch := launch_here()) is None else launch[1].local_rank


def _innermost_launcher() -> tuple[str | None, Launcher] | None:
    """Return the innermost launcher and its backend's name. mpiexec may start torchrun, and srun either."""
    specs = sorted(registered_specs(), key=lambda spec: -spec.engine_priority)
    for name, launcher in (*((spec.name, launcher) for spec in specs for launcher in spec.launchers), (None, _SLURM)):
        size = _number(launcher.size) or 0
        # A launcher of one process counts too, unless a cluster has merely set a default size for every program.
        if size > 1 or (size == 1 and None not in (_number(launcher.rank), _number(launcher.local_rank))):
            return name, launcher
    return None


def join_launch(timeout: float, engine: Backend | None = None) -> Group:
    """Initialise a process group if a launcher started this process among several, and return the group."""
    found = launch_here()
    if found is None or initialised_channel() is not None:
        return find_group(None, timeout)
    collectives = choose_engine(engine or found[0]).collectives
    joined: futures.Future[Channel] = futures.Future()
    join = partial(collectives.join, found[1], timeout)
    threading.Thread(target=fulfil, args=(joined, join), name="isoeval-join", daemon=True).start()
    fix = "Check that every rank is started and can reach rank 0, or raise --timeout."
    if not futures.wait([joined], timeout + PATIENCE).done:
        raise RankError(f"Not all {found[1].size} ranks came within the timeout of {timeout:g} s. {fix}")
    if (cause := joined.exception()) is not None:
        problem = str(cause) if isinstance(cause, RankError) else f"{summary_of(cause).splitlines()[0]} {fix}"
        raise RankError(
            f"Rank {found[1].rank} could not join the others, with a timeout of {timeout:g} s: {problem}"
        ) from None
    return Group(_link_to(joined.result()), timeout)


def choose_engine(preferred: Backend | None) -> Backend:
    """Return the given backend, or by default the first with usable collectives. Raise if there is none."""
    problems = {backend: backend.collectives.missing() for backend in ([preferred] if preferred else engines())}
    for backend, problem in problems.items():
        if problem is None:
            return backend
    fixes = " ".join(str(problem) for problem in problems.values())
    raise BackendError(f"Several ranks need an engine for collectives, such as torch's, Paddle's or MPI. {fixes}")


def _imported_engines() -> list[Backend]:
    return [backend for backend in engines() if is_imported(backend)]


def _wrapped(group: Any) -> Channel:
    if all(hasattr(group, name) for name in ("rank", "size", "exchange", "abandon")):
        channel: Channel = group
        return channel
    for backend in _imported_engines():
        if (wrapped := backend.collectives.wrap(group)) is not None:
            return wrapped
    raise RankError(
        f"group={group!r} is not a process group that this rank belongs to. Give a framework's process group "
        "or an MPI communicator, on its members only; None for the default one; or False to work alone."
    )


def _link_to(channel: Channel) -> Link:
    with _lock:
        if id(channel) not in _links:
            _links[id(channel)] = Link(channel)
        return _links[id(channel)]


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else None
