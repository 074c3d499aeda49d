"""Running the candidate so that each layer gets the reference's input, and passes on the reference's output.

An error then appears only at the layer that causes it. What happens at a call depends on the input that it is given:

- The reference's, perhaps in another layout: the layer is run and measured, and its output is replaced.
- Slightly off: the same, and the module around it is blamed, since only that module's own code can have done it.
- Something else: the two models divide their work in different ways, or the module around it is at fault. The layer
  goes on with its own input, and is measured on the reference's apart. The outer module's output tells which it was.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import is_system_failure
from isoeval.base.host import Array, as_numbers
from isoeval.base.text import first_line
from isoeval.comparison.hints import hints_for
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward
from isoeval.recording.errors import FAR, relative_error
from isoeval.recording.held import Held, OnDevice, gap_on_device
from isoeval.recording.values import Axes, Match, Rule, arrays_in, match, replaced, with_own_caches
from isoeval.recording.watching import Call

# How many of the reference's calls of a layer are tried for one of the candidate's.
_CALLS_TRIED = 8
# Several layers' errors add up in an output that was computed with no value replaced.
_UNAIDED = 5

Arguments = tuple[Args, Kwargs]


@dataclass
class Outcome:
    """The result of checking one layer's calls.

    Attributes:
        moment: Its sort key among the layers: when it ran, or when its fault began.
        is_compensated: Whether its input or its weights differ, and its output is right all the same.
    """

    moment: float
    error: float | None = None
    tolerance: float = 0.0
    failed: bool = False
    causes: list[str] = field(default_factory=list)
    is_compensated: bool = False


class Script(NamedTuple):
    """What the reference did, by its own paths.

    Attributes:
        calls: Its calls of each layer.
        paths: The reference's path for each paired path of the candidate.
        leaves: The layers that contain no other paired layer.
        foldable: For some layers, the following ones that a port may have folded into them.
    """

    calls: Mapping[str, Sequence[Call]]
    paths: Mapping[str, str]
    leaves: Collection[str]
    foldable: Mapping[str, Sequence[str]]


class Stopped(BaseException):
    """A layer raised, and no output can be substituted. Not an ``Exception``, so that no other layer is blamed."""


class _Mismatch(NamedTuple):
    """A layer that was given something else than the reference's input, and when."""

    path: str
    moment: int

    def __str__(self) -> str:
        return f"it gives {self.path!r} another input than the reference does"


@dataclass
class _OpenCall:
    """A module that is running. It has the first mismatch within it, and the first since anything was right."""

    path: str
    first: _Mismatch | None = None
    latest: _Mismatch | None = None


class Replay:
    """A hook around the calls of the candidate's layers, for one batch. It fills ``outcomes``.

    ``outputs_agree`` is whether the two models give the same outputs with no value replaced.
    """

    def __init__(self, script: Script, rule: Rule, outputs_agree: bool) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._script, self._rule, self._outputs_agree = script, rule, outputs_agree
        self._counts: Counter[str] = Counter()
        self._open: list[_OpenCall] = []
        self._clock = itertools.count()
        self._is_paused = False
        # The order of axes in which the candidate was last seen to hold the reference's values.
        self._axes: Axes = None

    def __call__(self, partner: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        path, own = self._script.paths.get(partner), (args, kwargs)
        if self._is_paused or path is None or not self._script.calls.get(path):
            return forward(*args, **kwargs)
        call, inputs = self._paired_call(path, own)
        if not path:  # Both models were given the same.
            return self._run_and_measure(path, call, forward, own)
        if any(found.error > FAR for found in inputs):
            return self._run_with_mismatched_inputs(path, call, inputs, forward, own, is_transposed=False)
        self._blame_outer_for_drift(path, inputs)
        self._axes = inputs[0].axes if inputs else self._axes
        if self._is_wrongly_transposed(call, inputs, forward, own):
            return self._run_with_mismatched_inputs(path, call, inputs, forward, own, is_transposed=True)
        given = replaced(own, inputs)
        result = self._run_and_measure(path, call, forward, given, inputs[0].axes if inputs else None)
        _copy_changes_back(own, given, inputs)
        return result

    def _paired_call(self, path: str, arguments: Arguments) -> tuple[Call, list[Match]]:
        """Return the reference's next call of a layer, unless only another of its calls has the same input."""
        calls, number = self._script.calls[path], self._counts[path]
        self._counts[path] += 1
        tried = []
        for call in (*calls[number:], *reversed(calls[:number]))[:_CALLS_TRIED]:
            tried.append((call, match(call.inputs, arguments, self._rule, usual=self._axes)))
            if all(found.error <= FAR for found in tried[-1][1]):
                return tried[-1]
        return tried[0]

    def _blame_outer_for_drift(self, path: str, inputs: Sequence[Match]) -> None:
        """If a layer's input is slightly off, blame the module around it, at the point where the error began."""
        outer = self._open[-1]
        if slight := next((found for found in inputs if found.error > found.tolerance), None):
            self._measure(outer.path, slight.error, slight.tolerance)
            if outer.latest:  # A large error may shrink on its way through the layers.
                self._blame(outer.path, [str(outer.latest)], outer.latest.moment)
            else:
                self._blame(outer.path, [f"it gives {path!r} an input that is off by {slight.error:.1e}"])
        if inputs:
            outer.latest = None

    def _is_wrongly_transposed(self, call: Call, inputs: Sequence[Match], forward: Forward, own: Arguments) -> bool:
        """Return whether an input has the reference's shape in another order of axes, in which the layer is wrong."""
        if not inputs or inputs[0].expected is inputs[0].plain or inputs[0].plain.shape != inputs[0].shape:
            return False
        as_reference, as_own = (
            self._try(forward, with_own_caches(replaced(own, inputs, plain))) for plain in (True, False)
        )
        return self._is_right(call, as_reference) and not self._is_right(call, as_own)

    def _run_with_mismatched_inputs(
        self, path: str, call: Call, inputs: Sequence[Match], forward: Forward, own: Arguments, is_transposed: bool
    ) -> Any:
        """Run a layer on the input that it was given. Unless that comes right, measure it on the reference's apart."""
        outer = self._open[-1]
        outer.latest = outer.latest or _Mismatch(path, next(self._clock))
        outer.first = outer.first or outer.latest
        axes = self._axes if inputs[0].axes == self._axes else None
        # A layer that has no others within takes any shape, and the reference's is then the one to trust.
        is_foreign = path in self._script.leaves and inputs[0].error > FAR and axes is None
        given = with_own_caches(replaced(own, inputs, plain=is_transposed or is_foreign))
        with self._paused():
            result = forward(*own[0], **own[1])
        if self._is_right(call, result):
            outer.first = None if outer.first is outer.latest else outer.first
            self._outcome(path).is_compensated, outer.latest = True, None
        else:
            self._run_and_measure(path, call, forward, given, None if is_transposed else axes, is_apart=True)
        return result

    def _run_and_measure(
        self, path: str, call: Call, forward: Forward, given: Arguments, axes: Axes = None, is_apart: bool = False
    ) -> Any:
        """Run a layer on the reference's input, record its error, and return the reference's output in its form.

        With ``is_apart`` the layer's own model gives it something else, so it need not even accept this input.
        """
        self._open.append(own := _OpenCall(path))
        try:
            result = forward(*given[0], **given[1])
        except Exception as cause:
            if is_system_failure(cause):
                raise
            return None if is_apart else self._stand_in_for_failure(path, call, given[0], cause)
        finally:
            self._open.pop()
        outputs = match(call.outputs, result, self._rule, any_layout=bool(path), usual=axes)
        if not outputs:
            return result
        worst = max(outputs, key=lambda found: (found.error > found.tolerance, found.error))
        if worst.error > worst.tolerance and (folded := self._folded_call(path, result)) is not None:
            self._outcome(path).is_compensated = True
            return replaced(result, match(folded.outputs, result, self._rule))
        if worst.error > FAR and self._is_another_quantity(path, worst, result, axes, is_apart):
            return result
        self._measure(path, worst.error, worst.tolerance)
        if worst.error > worst.tolerance:
            causes = [str(own.first)] if own.first else []
            self._blame(path, [*causes, *_describe(worst, result)], own.first.moment if own.first else None)
        return replaced(result, outputs)

    def _stand_in_for_failure(self, path: str, call: Call, args: Args, cause: Exception) -> Any:
        """Blame a layer that raised, and return the reference's output in the form of its first argument."""
        self._measure(path, math.inf, 0.0)
        self._blame(path, [f"it raises {first_line(cause)}"])
        if len(call.outputs) == 1 and any(True for _ in arrays_in(args[:1])):
            return replaced(args[0], match(call.outputs, args[0], Rule())[:1], plain=True)
        if path:
            raise Stopped from None
        return None

    def _folded_call(self, path: str, result: Any) -> Call | None:
        """Return the call of a later layer of the reference whose output this one gives, as with a folded norm."""
        later = (self._script.calls[own][0] for own in self._script.foldable.get(path, ()))
        return next((call for call in later if self._is_right(call, result)), None)

    def _is_another_quantity(self, path: str, worst: Match, result: Any, axes: Axes, is_apart: bool) -> bool:
        """Return whether an output that is far from the reference's is not meant to be the same."""
        if path not in self._script.leaves and (self._outputs_agree or (is_apart and worst.error == math.inf)):
            return True  # The two models draw this module's border in different places.
        # It flattens another layout. The next layer shows whether its weights allow for that.
        return axes is not None and _is_reordered(worst, result)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _try(self, forward: Forward, arguments: Arguments) -> Any:
        with self._paused(), suppress(Exception):  # The layer need not accept this layout.
            return forward(*arguments[0], **arguments[1])
        return None

    def _is_right(self, call: Call, result: Any) -> bool:
        outputs = match(call.outputs, result, self._rule)
        return bool(outputs) and all(found.error <= _UNAIDED * found.tolerance for found in outputs)

    def _outcome(self, path: str) -> Outcome:
        if path not in self.outcomes:
            self.outcomes[path] = Outcome(next(self._clock))
        return self.outcomes[path]

    def _measure(self, path: str, error: float, tolerance: float) -> None:
        outcome = self._outcome(path)
        if outcome.error is None or error > outcome.error:
            outcome.error, outcome.tolerance = error, tolerance

    def _blame(self, path: str, causes: list[str], moment: int | None = None) -> None:
        outcome = self._outcome(path)
        if not outcome.failed:
            outcome.moment = next(self._clock) if moment is None else moment
            outcome.failed, outcome.causes = True, causes


def _describe(worst: Match, result: Any) -> list[str]:
    if worst.expected.shape != worst.shape:
        return [f"its output has the shape {worst.plain.shape} vs {worst.shape}"]
    own = dict(arrays_in(result))[worst.place]
    return hints_for(list(worst.expected[:8]), list(own[:8]), math.inf, False) if own.ndim else []


def _is_reordered(found: Match, result: Any) -> bool:
    """Return whether rows of features have the reference's values in another order."""
    if len(found.shape) != 2 or found.plain.shape != found.shape:
        return False
    ours, theirs = (np.sort(as_numbers(np.asarray(a))) for a in (found.plain, dict(arrays_in(result))[found.place]))
    return relative_error(ours, theirs) <= found.tolerance


def _copy_changes_back(own: Arguments, given: Arguments, inputs: Sequence[Match]) -> None:
    """If a layer modified the substituted input in place, apply the change to the caller's tensor too."""
    ours, theirs = dict(arrays_in(own)), dict(arrays_in(given))
    for found in inputs:
        target, now = ours.get(found.place), theirs.get(found.place)
        if target is None or now is None or target.shape != now.shape:
            continue
        if isinstance(target, OnDevice) and isinstance(now, OnDevice):
            gap = gap_on_device(found.expected, now) if found.expected.dtype == now.dtype else None
            if gap.largest if gap else _differs(np.asarray(now), found.expected):
                target.tensor[...] = now.tensor
        elif isinstance(target, np.ndarray) and target.flags.writeable and _differs(np.asarray(now), found.expected):
            target[...] = now


def _differs(now: Array, before: Held) -> bool:
    return bool((now != np.asarray(before).astype(now.dtype, copy=False)).any())
