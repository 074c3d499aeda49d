"""Timing several ways of doing one job, side by side."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Figure(NamedTuple):
    """One measured ratio, and the bound that it is meant to meet."""

    name: str
    ours: float
    theirs: float
    unit: str = "ms"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        """How many times faster, or under an upper bound how many times as much."""
        return self.theirs / self.ours if self.at_most is None else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.ratio <= self.at_most
        return None if self.at_least is None else self.ratio >= self.at_least

    def __str__(self) -> str:
        faster, bound = self.at_most is None, self.at_least or self.at_most
        goal = f"goal {'>=' if faster else '<='} {bound:g}: {'met' if self.met else 'MISSED'}" if bound else ""
        sides = f"{self.ours:10.3f} vs {self.theirs:10.3f} {self.unit:<3}"
        return f"{self.name:<84}{sides} {self.ratio:6.2f}x {'faster' if faster else 'of it '}  {goal}"


def medians(
    ways: Mapping[str, Callable[[], Any]], rounds: int = 7, before: Callable[[], Any] = lambda: None
) -> dict[str, float]:
    """Return each way's median milliseconds. They take turns, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    gc.collect()
    for _ in range(rounds + 1):
        for name, way in ways.items():
            before()
            start = time.perf_counter()
            result = way()
            times[name].append((time.perf_counter() - start) * 1000)
            del result
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def peak_memory(key: str = "VmHWM") -> float:
    """Return the most MiB that this process has held. It needs Linux."""
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(key)) / 1024


def memory_of(work: Callable[[], Any]) -> float:
    """Return how many MiB a job adds to this process at its peak."""
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = peak_memory("VmRSS")
    work()
    return peak_memory() - before
