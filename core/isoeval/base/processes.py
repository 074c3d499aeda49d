"""Processes and cores on this machine."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from functools import cache


def is_running(pid: int) -> bool:
    """Return whether a process is running. A zombie counts as ended. Always True on non-POSIX systems."""
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[:1] != [b"Z"]
    except OSError:
        return True


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def processor() -> str:
    """Return the kind of processor and its number of cores, which decide how kernels round."""
    name = platform.machine()
    with suppress(OSError), open("/proc/cpuinfo") as file:
        name = next((line.partition(":")[2].strip() for line in file if line.startswith("model name")), name)
    return f"{name}, {core_count()} cores"


def identity_of(pid: int) -> str | None:
    """Return a process's boot id and start time, to detect pid reuse. None if it has ended, or without Linux."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat, open("/proc/sys/kernel/random/boot_id") as boot:
            state, *fields = stat.read().rpartition(b")")[2].split()
            return None if state == b"Z" else f"{boot.read().strip()} {int(fields[18])}"
    except (OSError, ValueError, IndexError):
        return None
