"""Progress on standard error: a bar on a terminal, and periodic lines in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from isoeval.base.text import printable

_LOG_SECONDS = 10.0


@contextmanager
def progress_of(total: int | None, show: bool | None, title: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of samples done. With ``show=None`` it is shown on a terminal only.

    The title is printed once the first samples are done, so that bad input ends in one message.
    """
    terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (terminal if show is None else show):
        yield lambda samples: None
        return
    meter = _Meter(total)
    with (_bar if terminal else _log)(meter, printable(title)) as advance:
        yield advance


class _Meter:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self.done = 0
        self._start = time.monotonic()

    def __str__(self) -> str:
        rate = self.done / max(time.monotonic() - self._start, 1e-9)
        speed = f"{rate:,.{0 if rate >= 100 else 2}f} samples/s"
        if self.total is None:
            return f"{self.done:,} samples, {speed}"
        left = timedelta(seconds=round(max(self.total - self.done, 0) / rate)) if self.done else "-:--:--"
        return f"{self.done:,}/{self.total:,} samples, {speed}, {left} left"


@contextmanager
def _bar(meter: _Meter, title: str) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (BarColumn(), TextColumn("{task.fields[meter]}", markup=False))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("", total=meter.total, meter=meter)

        def advance(samples: int) -> None:
            if samples and not meter.done:
                bar.console.out(title, highlight=False)
            meter.done = samples
            bar.update(task, completed=meter.done)

        yield advance


@contextmanager
def _log(meter: _Meter, title: str) -> Iterator[Callable[[int], None]]:
    due = time.monotonic() + _LOG_SECONDS

    def advance(samples: int) -> None:
        nonlocal due
        if samples and not meter.done:
            print(title, file=sys.stderr, flush=True)
        meter.done = samples
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_SECONDS
            print(meter, file=sys.stderr, flush=True)

    yield advance
    if meter.done:
        print(meter, file=sys.stderr, flush=True)
