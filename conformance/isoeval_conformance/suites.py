"""The public entry points: a check function for a backend and for each protocol, and a pytest parametrisation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import isoeval
from isoeval import DataError
from isoeval.base.sizes import whole_number
from isoeval.base.text import quoted
from isoeval.ranks.group import checked_timeout
from isoeval_conformance.isolation import Isolated
from isoeval_conformance.kit import find_kit
from isoeval_conformance.report import ConformanceError, Report
from isoeval_conformance.results import FAILED, KNOWN_FAILURE, NOW_PASSES, UNSUPPORTED, Result
from isoeval_conformance.rule import Rule, run_rule
from isoeval_conformance.rules import all_rules
from isoeval_conformance.subject import Subject, read_run

TIMEOUT = 60.0

KnownFailures = Mapping[str, str] | None


class _Check(NamedTuple):
    rule: Rule
    parameter: str | None

    @property
    def names(self) -> tuple[str, str, str]:
        """The names that select this case: ``TENSOR-001[bool]``, ``TENSOR-001`` and ``TENSOR``."""
        return self.rule.id_for(self.parameter), self.rule.id, self.rule.id.partition("-")[0]


def check_backend(
    backend: str,
    *,
    device: str = "cpu",
    nproc: int = 2,
    rules: Iterable[str] | None = None,
    known_failures: KnownFailures = None,
    timeout: float = TIMEOUT,
    raise_on_failure: bool = True,
) -> Report:
    """Run the rules on an installed backend, in a separate process.

    Args:
        backend: The backend's name.
        device: The device that the tensors and models are on.
        nproc: The number of processes for the ``RANK`` rules. With 1 they are skipped.
        rules: The only rules to run, as ids such as ``"HASH-003"`` or groups such as ``"HASH"``.
        known_failures: The rules expected to fail, as reasons by rule id. One that passes is reported like a failure.
        timeout: The number of seconds after which a rule counts as hung.
        raise_on_failure: Whether to raise ``ConformanceError``, or only return the report.

    >>> check_backend("numpy", rules=["HASH"]).passed
    True
    """
    checks, runner = _plan(backend, device, nproc, rules, known_failures, timeout)
    try:
        results = [_with_known(runner.run(*check), check, known_failures) for check in checks]
    finally:
        runner.close()
    return _concluded(backend, results, raise_on_failure)


def parametrize_with_rules(
    backend: str,
    *,
    device: str = "cpu",
    nproc: int = 2,
    rules: Iterable[str] | None = None,
    known_failures: KnownFailures = None,
    timeout: float = TIMEOUT,
) -> Any:
    """Return a pytest decorator that parametrises a test with a ``rule`` argument, which the test must call.

    The arguments are those of ``check_backend``. An unsupported rule is skipped, and a known failure is an xfail.
    """
    import pytest

    checks, runner = _plan(backend, device, nproc, rules, known_failures, timeout)

    def run(check: _Check) -> Result:
        __tracebackhide__ = True
        result = _with_known(runner.run(*check), check, known_failures)
        if not result.acceptable:
            pytest.fail(str(result), pytrace=False)
        if result.status == KNOWN_FAILURE:
            pytest.xfail(str(result.reason))
        if result.status == UNSUPPORTED:
            pytest.skip(f"unsupported by {backend}: {result.reason}")
        return result

    return pytest.mark.parametrize("rule", [pytest.param(partial(run, check), id=check.names[0]) for check in checks])


def check_accumulator(
    make: Callable[[int], Any],
    *,
    backend: str = "numpy",
    known_failures: KnownFailures = None,
    raise_on_failure: bool = True,
) -> Report:
    """Run the ``ACC`` rules, in this process, on the row accumulators that ``make(size)`` returns.

    >>> check_accumulator(isoeval.ResultsAccumulator).passed
    True
    """
    return _check_protocol("ACC", make, Subject(backend, make_accumulator=make), known_failures, raise_on_failure)


def check_writer(
    make: Callable[[Path], Any],
    read: Callable[[Path], Mapping[str, Any]] = read_run,
    *,
    backend: str = "numpy",
    known_failures: KnownFailures = None,
    raise_on_failure: bool = True,
) -> Report:
    """Run the ``WRITE`` rules, in this process, on the writers that ``make(empty_folder)`` returns.

    ``read(folder)`` returns what was stored: ``"complete"``, the ascending ``"index"``, and each
    ``"section/field"`` as NumPy or a list. The default reads an isoeval run.

    >>> check_writer(isoeval.NpzWriter).passed
    True
    """
    subject = Subject(backend, make_writer=make, read=read)
    return _check_protocol("WRITE", make, subject, known_failures, raise_on_failure)


def check_cache(
    make: Callable[[], Any],
    *,
    backend: str = "numpy",
    known_failures: KnownFailures = None,
    raise_on_failure: bool = True,
) -> Report:
    """Run the ``CACHE`` rules, in this process, on the empty caches of 4 MB or more that ``make()`` returns."""
    return _check_protocol("CACHE", make, Subject(backend, make_cache=make), known_failures, raise_on_failure)


def _plan(
    backend: str, device: str, nproc: int, rules: Iterable[str] | None, known: KnownFailures, timeout: float
) -> tuple[list[_Check], Isolated]:
    chosen = isoeval.get_backend(backend)
    find_kit(backend)
    if str(device) != "cpu":
        device = chosen.device(device)
    timeout, nproc = checked_timeout(timeout), whole_number(nproc, "nproc")
    wanted = None if rules is None else [rules] if isinstance(rules, str) else list(rules)
    checks = _checks(backend)
    _check_known(known, checks)
    checks = [check for check in checks if nproc > 1 or not check.rule.on_ranks]
    checks = [check for check in checks if not check.rule.by_name or check.rule.id in (wanted or ())]
    if wanted is not None:
        _check_names(wanted or [""], {name for check in checks for name in check.names}, checks)
        checks = [check for check in checks if set(check.names) & set(wanted)]
    return checks, Isolated(backend, str(device), nproc, timeout)


def _checks(backend: str) -> list[_Check]:
    return [_Check(rule, value) for rule in all_rules() for value in (rule.each(backend) if rule.each else [None])]


def _check_known(known: KnownFailures, checks: Sequence[_Check]) -> None:
    if known is not None and not (
        isinstance(known, Mapping) and all(isinstance(r, str) and r.strip() for r in known.values())
    ):
        raise DataError("Each known failure needs a reason: {'HASH-003': 'why it fails'}, or HASH-003=why.")
    _check_names(known or (), {name for check in checks for name in check.names[:2]}, checks)


def _check_names(names: Iterable[str], valid: set[str], checks: Sequence[_Check]) -> None:
    if unknown := [name for name in names if name not in valid]:
        groups = quoted(dict.fromkeys(check.names[2] for check in checks))
        raise DataError(
            f"There is no rule {quoted(unknown)}. An id is like {checks[0].rule.id}, in the groups {groups}."
        )


def _with_known(result: Result, check: _Check, known: KnownFailures) -> Result:
    name = next((name for name in check.names[:2] if name in (known or {})), None)
    if known is None or name is None or result.status == UNSUPPORTED:
        return result
    return dataclasses.replace(
        result, status=KNOWN_FAILURE if result.status == FAILED else NOW_PASSES, reason=known[name]
    )


def _check_protocol(group: str, make: Any, subject: Subject, known: KnownFailures, raise_on_failure: bool) -> Report:
    if not callable(make):
        raise DataError(
            f"Give a class or function that makes a new one for each rule, not a {type(make).__qualname__}."
        )
    _ = subject.backend.tensors, subject.kit
    checks = [check for check in _checks(subject.name) if check.names[2] == group]
    _check_known(known, checks)
    results = [_with_known(run_rule(*check, subject), check, known) for check in checks]
    return _concluded(getattr(make, "__name__", repr(make)), results, raise_on_failure)


def _concluded(subject: str, results: list[Result], raise_on_failure: bool) -> Report:
    report = Report(subject, tuple(results))
    if raise_on_failure and not report.passed:
        raise ConformanceError(report)
    return report
