"""``isoeval run`` on several ranks: starting them, joining them, and reporting one cause when they fail."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from isoeval.base.errors import DataError
from isoeval.cli.shell import FAILED, divert_errors, say
from isoeval.models.files import is_model_file
from isoeval.plugins.registry import get_backend
from isoeval.ranks.finding import choose_engine, engines, join_launch, launch_here
from isoeval.ranks.group import Group, checked_timeout
from isoeval.ranks.launching import ENGINE, MAX_RANKS, PARENT, SCRATCH, end_with_parent, run_ranks


def must_launch(nproc: int | None) -> bool:
    """Return whether this process should launch the ranks, rather than be one of them."""
    if nproc is None or PARENT in os.environ:
        return False
    if not 1 <= nproc <= MAX_RANKS:
        raise DataError(f"--nproc must be from 1 to {MAX_RANKS}, not {nproc}.")
    if found := launch_here():
        raise DataError(f"{found[1].launcher} has started the ranks already. Leave --nproc out.")
    return nproc > 1


def launch(nproc: int, engine: str | None, backend: str | None) -> tuple[int, str]:
    """Run this same command on ranks of this machine. Return the exit code, and what rank 0 printed."""
    own = next((found for found in engines() if found.name == backend and not found.collectives.missing()), None)
    chosen = choose_engine(own if engine is None else get_backend(engine))
    with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
        scratch = Path(folder)
        codes = run_ranks(chosen, [sys.executable, "-m", "isoeval", *sys.argv[1:]], nproc, scratch)
        # Where a launcher stands between, the ranks' own codes count: MPICH's may kill them as they finish.
        has_launcher = len(codes) != nproc
        exits = _noted_exits(scratch) if has_launcher else list(enumerate(codes))
        if all(code == 0 for _, code in exits) and (scratch / "result").exists() and not any(scratch.glob("error-*")):
            return 0, (scratch / "result").read_text("utf-8", "surrogatepass")
        say(_cause(scratch, exits, has_launcher))
    return FAILED, ""


def join(engine: str | None, timeout: float) -> Group:
    """Join the other ranks, if a launcher has started this process among several."""
    timeout, found = checked_timeout(timeout), launch_here()
    if found is not None:
        rank = found[1].rank
        divert_errors(lambda text, secondhand, code: _report(rank, text, secondhand, code))
    if PARENT in os.environ:
        end_with_parent()
        engine = os.environ[ENGINE]
    return join_launch(timeout, None if engine is None else get_backend(engine))


def threads_for(model: str) -> int | None:
    """Return a rank's share of the cores for a model file, since engines do not read OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return int(share) or None if share.isdecimal() and launch_here() and is_model_file(model) else None


def hand_to_parent(result: str) -> bool:
    """Write rank 0's result for the launching process, and return whether there is such a process."""
    if PARENT in os.environ:
        (Path(os.environ[SCRATCH]) / "result").write_text(result, "utf-8", "surrogatepass")
    return PARENT in os.environ


def _report(rank: int, text: str, secondhand: bool, code: int) -> None:
    """Report an error and exit at once. A normal exit could wait for other ranks, or a thread blocked on them."""
    if not secondhand:
        start = text.rfind("\nError: ") + 1
        text = text[:start] + text[start:].replace("Error: ", f"Error on rank {rank}: ", 1)
    if PARENT in os.environ:
        with suppress(OSError):
            (Path(os.environ[SCRATCH]) / f"error-{rank}").write_text(
                json.dumps([secondhand, code != FAILED, rank, text])
            )
    else:
        say(text)
    sys.stdout.flush()
    os._exit(code)


def _cause(scratch: Path, exits: Sequence[tuple[int, int | None]], has_launcher: bool) -> str:
    reports = []
    for path in scratch.glob("error-*"):
        with suppress(ValueError):  # The rank was killed as it wrote.
            reports.append(json.loads(path.read_text()))
    reports.sort()
    if reports and reports[0][:2] == [False, False]:
        return str(reports[0][3])
    reported = {report[2] for report in reports}
    for rank, code in sorted(exits, key=lambda own: not own[1]):  # An early 0 is the cause only if none failed.
        if code is not None and rank not in reported and (code or has_launcher):
            how = (
                f"was killed by {signal.Signals(-code).name}"
                if -code in set(signal.Signals)
                else f"ended with exit code {code}"
            )
            return f"Error: Rank {rank} {how}.{' It may have run out of memory.' * (code == -9)}"
    return (
        str(reports[0][3])
        if reports
        else "Error: A rank ended before its work was done. See the launcher's output above."
    )


def _noted_exits(scratch: Path) -> list[tuple[int, int]]:
    """Return the ranks and exit codes that a wrapper shell recorded, earliest first. A signal is a negative code."""
    notes = sorted(scratch.glob("exit-*"), key=lambda path: path.stat().st_mtime_ns)
    codes = [(path.name.removeprefix("exit-"), path.read_text().strip()) for path in notes]
    return [(int(rank), 128 - int(c) if int(c) > 128 else int(c)) for rank, c in codes if rank.isdecimal() and c]
