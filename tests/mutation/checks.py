"""The two stages that a backend's source goes through: the rules, and then the backend's own tests of one file."""

import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.mutation import forking
from tests.mutation.forking import FAILED, HUNG, PASSED, outcome_of

ROOT = Path(__file__).parents[2]
# These files run before any rule does, so no rule's lines show what depends on them.
LOADED_FIRST = ("plugin.py", "framework.py")
CONTROL_SECONDS = 300


class Check(NamedTuple):
    """A rule's id or a test file's path, with its wall time and the lines that it runs on the source as it is."""

    name: str
    seconds: float = CONTROL_SECONDS
    lines: frozenset = frozenset()


@contextmanager
def planted(backend, name=None, source=None):
    """Yield a folder with a copy of the backend, in which one file has another source."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copied = shutil.copytree(ROOT / "backends" / f"isoeval_{backend}", Path(folder, f"isoeval_{backend}"))
        if name is not None:
            (copied / name).write_text(source, encoding="utf-8")
        yield Path(folder)


def rule_ids():
    """Return the rules that the command runs by default."""
    from isoeval_conformance.rules import all_rules

    return [rule.id for rule in all_rules() if not rule.by_name]


def control(backend, name):
    """Run a rule or a test file on the source as it is. Return its Check, or None for an unsupported rule."""
    with planted(backend) as folder:
        started = time.monotonic()
        outcome = outcome_of(partial(_traced, backend, folder, name), CONTROL_SECONDS)
        seconds, log = time.monotonic() - started, (folder / "log").read_text(errors="replace")
        if outcome != PASSED and "every case is unsupported" in log:
            return None
        if outcome != PASSED:
            raise RuntimeError(f"{name} has {outcome} without any fault.\n{log[-3000:]}")
        lines = (line.split() for line in (folder / "lines").read_text().splitlines())
        return Check(name, seconds, frozenset((file, int(number)) for file, number in lines))


def rules_reaching(rules, file, lines):
    """Return the rules that run some lines of a file, or with None any of it. The quickest come first."""
    if file in LOADED_FIRST:
        found = [rule for rule in rules if rule.name.startswith(("PLUGIN", "RUN-005")) or rule.name.endswith("-001")]
    else:
        found = [rule for rule in rules if any(own == file and (not lines or n in lines) for own, n in rule.lines)]
    return sorted(found, key=lambda rule: rule.seconds)


def first_to_fail(backend, folder, checks):
    """Return the name of the first check that does not pass with the backend in a folder, or None."""
    note = folder / "running"

    def run_each():
        note.write_text(checks[0].name)
        subject = _enter(backend, folder, load=not checks[0].name.endswith(".py"))
        for check in checks:
            note.write_text(check.name)
            run, seconds = partial(_passes, subject, check.name), 8 + 3 * check.seconds
            outcome = outcome_of(run, seconds)
            # Load can delay a check or upset the ranks, so those have to go wrong twice.
            if outcome == HUNG or (outcome == FAILED and check.name.startswith(("RANK", "SHARD", "TRANSFER-004"))):
                outcome = outcome_of(run, 2 * seconds)
            if outcome != PASSED:
                return False
        return True

    return None if not checks or outcome_of(run_each, None) == PASSED else note.read_text()


def _enter(backend, folder, load):
    """Make this process use the backend in a folder, and return the subject of the rules."""
    from isoeval_conformance import ranks
    from isoeval_conformance.subject import Subject

    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    sys.path.insert(0, str(folder))
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    ranks.run_ranks = forking.run_ranks
    subject = Subject(backend, run_on_ranks=ranks.run_on_ranks)
    if load:
        _ = subject.kit, [getattr(subject.backend, capability) for capability in subject.backend.capabilities]
    return subject


def _passes(subject, name):
    import pytest

    from isoeval_conformance.isolation import Isolated
    from isoeval_conformance.rule import REGISTERED, run_rule

    if name.endswith(".py"):
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return pytest.main([name, "-xq", "--tb=short", "--assert=plain", "-p", "no:cacheprovider"]) == 0
    rule = REGISTERED[name]
    # A fork is as good as a new process, except to the rules about importing.
    isolated = Isolated(subject.name, "cpu", 2, CONTROL_SECONDS) if name.startswith("PLUGIN") and rule.fresh else None
    # Of the other backends only NumPy takes part, since importing the rest would take longer than all else.
    cases = [None] if rule.each is None else rule.each(subject.name)
    cases = [case for case in cases if case == "numpy" or not name.startswith("CROSS")]
    results = [isolated.run(rule, case) if isolated else run_rule(rule, case, subject) for case in cases]
    statuses = {result.status for result in results}
    print("every case is unsupported" if statuses <= {"unsupported"} else "\n".join(map(str, results)), flush=True)
    return statuses - {"unsupported"} == {"passed"}


def _traced(backend, folder, name):
    subject = _enter(backend, folder, load=not name.endswith(".py"))
    package, seen = f"{folder}/isoeval_{backend}/", set()
    record = os.open(folder / "lines", os.O_WRONLY | os.O_CREAT | os.O_APPEND)  # Ranks and workers write there too.

    def on_line(frame, event, argument):
        if (line := f"{frame.f_code.co_filename.removeprefix(package)} {frame.f_lineno}\n") not in seen:
            seen.add(line)
            os.write(record, line.encode())
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(package) else None

    if backend == "torch":  # Or torch.compile would compile these too.
        for function in (on_call, on_line):
            sys.modules["torch._dynamo"].eval_frame.skip_code(function.__code__)
    if not name.endswith(".py"):
        threading.settrace(on_call)
        sys.settrace(on_call)
    return _passes(subject, name)
