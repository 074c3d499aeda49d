"""Running the candidate so that each layer receives the reference's input, and passes on the reference's output.

An error then appears only at the layer that causes it. If a layer's input differs from the reference's, the cause is
the parent module's code: harmless if the parent's output is still correct, and otherwise the parent's fault.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isoeval.base.errors import is_system_failure
from isoeval.base.host import Array, as_numbers
from isoeval.base.text import first_line
from isoeval.comparison.hints import hints_for
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward
from isoeval.recording.errors import FAR, relative_error
from isoeval.recording.held import Held, OnDevice, gap_on_device
from isoeval.recording.values import Axes, Match, Rule, arrays_in, match, replaced
from isoeval.recording.watching import Call


@dataclass
class Outcome:
    """The result of checking one layer's calls. ``moment`` is its sort key among the layers."""

    moment: float
    error: float | None = None
    tolerance: float = 0.0
    failed: bool = False
    causes: list[str] = field(default_factory=list)
    # Its input differed and its output did not, so the code around it makes up for its settings.
    compensated: bool = False


@dataclass
class _Frame:
    path: str
    # The first layer within it that got another input than the reference's, and when.
    first_input_mismatch: tuple[str, int] | None = None
    # The same, since the last layer whose input or output was right.
    drift: tuple[str, int] | None = None


class Replay:
    """A hook that wraps the calls of the candidate's layers, for one batch.

    Args:
        calls: The reference's calls, by its paths.
        paths: A map from each paired candidate path to its reference path.
        leaves: The reference paths that contain no other paired layer.
        outputs_agree: Whether the two models give the same outputs with no values replaced.
        rule: How tensors are compared.
        foldable: For some reference layers, the following layers that a port may have folded into them.
    """

    def __init__(
        self,
        calls: Mapping[str, Sequence[Call]],
        paths: Mapping[str, str],
        leaves: set[str],
        outputs_agree: bool,
        rule: Rule,
        foldable: Mapping[str, Sequence[str]],
    ) -> None:
        self._foldable = foldable
        self.outcomes: dict[str, Outcome] = {}
        self._calls = calls
        self._paths = paths
        self._leaves = leaves
        self._outputs_agree = outputs_agree
        self._rule = rule
        self._counts: Counter[str] = Counter()
        self._frames: list[_Frame] = []
        self._clock = itertools.count()
        self._muted = False
        # The order of axes in which the candidate was last seen to hold the reference's values.
        self._axes: Axes = None

    def __call__(self, partner: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        path = self._paths.get(partner)
        if self._muted or path is None or not self._calls.get(path):
            return forward(*args, **kwargs)
        call, inputs = self._call_for(path, (args, kwargs))
        if not path:  # Both models were given the same.
            return self._judge(path, call, forward, args, kwargs)
        if any(found.error > FAR for found in inputs):
            return self._off_track(path, call, inputs, forward, args, kwargs)
        self._check_given(path, inputs)
        self._axes = inputs[0].axes if inputs else self._axes
        if inputs and inputs[0].expected is not inputs[0].plain and inputs[0].plain.shape == inputs[0].shape:
            # Another order of axes in the same shape is a layout only if the layer works in it.
            plain_run = self._quietly(forward, *replaced((args, kwargs), inputs, plain=True))
            own_run = self._quietly(forward, *replaced((args, kwargs), inputs))
            if self._is_right(call, plain_run) and not self._is_right(call, own_run):
                return self._off_track(path, call, inputs, forward, args, kwargs, plain=True)
        given = replaced((args, kwargs), inputs)
        result = self._judge(path, call, forward, given[0], given[1], axes=inputs[0].axes if inputs else None)
        _carry_back((args, kwargs), given, inputs)
        return result

    def _check_given(self, path: str, inputs: list[Match]) -> None:
        """If a layer's input is slightly off, blame the parent module, at the point where the error began."""
        frame = self._frames[-1]
        if slight := next((found for found in inputs if found.error > found.tolerance), None):
            self._measure(frame.path, slight.error, slight.tolerance)
            if frame.drift:  # A large error may shrink on its way through the layers.
                self._blame(frame.path, _another_input(frame.drift[0]), moment=frame.drift[1])
            else:
                self._blame(frame.path, f"it gives {path!r} an input that is off by {slight.error:.1e}")
        if inputs:
            frame.drift = None

    def _call_for(self, path: str, arguments: Any) -> tuple[Call, list[Match]]:
        """Return the corresponding reference call: the next one, unless only a different call has the same input."""
        calls, number = self._calls[path], self._counts[path]
        self._counts[path] += 1
        tried = []
        for call in (*calls[number:], *reversed(calls[:number]))[:8]:
            tried.append((call, match(call.inputs, arguments, self._rule, usual=self._axes)))
            if all(found.error <= FAR for found in tried[-1][1]):
                return tried[-1]
        return tried[0]

    def _judge(
        self, path: str, call: Call, forward: Forward, args: Args, kwargs: Kwargs, sure: bool = True, axes: Axes = None
    ) -> Any:
        """Run a layer on the reference's input, record its error, and return the reference's output in its format."""
        frame = _Frame(path)
        self._frames.append(frame)
        try:
            result = forward(*args, **kwargs)
        except Exception as cause:
            if is_system_failure(cause):
                raise
            if sure:
                self._measure(path, math.inf, 0.0)
                self._blame(path, f"it raises {first_line(cause)}")
            template = next((args[0] for _ in arrays_in(args[:1]) if len(call.outputs) == 1), None)
            if template is None and sure and path:
                raise Stopped from None
            return (
                None if template is None else replaced(template, match(call.outputs, template, Rule())[:1], plain=True)
            )
        finally:
            self._frames.pop()
        outputs = match(call.outputs, result, self._rule, any_layout=bool(path), usual=axes)
        if not outputs:
            return result
        worst = max(outputs, key=lambda found: (found.error > found.tolerance, found.error))
        for later in self._foldable.get(path, ()) if worst.error > worst.tolerance else ():
            if self._is_right(self._calls[later][0], result):
                self._outcome(path).compensated = True
                return replaced(result, match(self._calls[later][0].outputs, result, self._rule))
        if (
            worst.error > FAR
            and path not in self._leaves
            and (self._outputs_agree or (not sure and worst.error == math.inf))
        ):
            return result  # The two models draw this module's border in different places.
        if worst.error > FAR and axes is not None and _is_reordered(worst, result):
            return result  # It flattens another layout. The next layer shows whether its weights allow for that.
        self._measure(path, worst.error, worst.tolerance)
        if worst.error > worst.tolerance:
            self._blame(
                path,
                *self._explain(worst, result, frame),
                moment=frame.first_input_mismatch and frame.first_input_mismatch[1],
            )
        return replaced(result, outputs)

    def _off_track(
        self,
        path: str,
        call: Call,
        inputs: list[Match],
        forward: Forward,
        args: Args,
        kwargs: Kwargs,
        plain: bool = False,
    ) -> Any:
        """Run a layer on the input that it was given, and check it separately on the reference's input."""
        frame = self._frames[-1]
        frame.drift = frame.drift or (path, next(self._clock))
        frame.first_input_mismatch = frame.first_input_mismatch or frame.drift
        # A layer that has no others within takes any shape, and the reference's is then the one to trust.
        axes = self._axes if inputs[0].axes == self._axes else None
        is_foreign = path in self._leaves and inputs[0].error > FAR and axes is None
        given = replaced((args, kwargs), inputs, plain=plain or is_foreign)
        self._muted = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self._muted = False
        if self._is_right(call, result):
            frame.first_input_mismatch = (
                None if frame.first_input_mismatch is frame.drift else frame.first_input_mismatch
            )
            self._outcome(path).compensated, frame.drift = True, None
        else:
            self._judge(path, call, forward, given[0], given[1], sure=False, axes=None if plain else axes)
        return result

    def _quietly(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self._muted = True
        try:
            return forward(*args, **kwargs)
        except Exception:
            return None
        finally:
            self._muted = False

    def _is_right(self, call: Call, result: Any) -> bool:
        outputs = match(call.outputs, result, self._rule)
        return bool(outputs) and all(found.error <= 5 * found.tolerance for found in outputs)

    def _explain(self, worst: Match, result: Any, frame: _Frame) -> list[str]:
        causes = [_another_input(frame.first_input_mismatch[0])] if frame.first_input_mismatch else []
        if worst.expected.shape != worst.shape:
            return [*causes, f"its output has the shape {worst.plain.shape} vs {worst.shape}"]
        own = dict(arrays_in(result))[worst.place]
        return causes + (hints_for(list(worst.expected[:8]), list(own[:8]), math.inf, False) if own.ndim else [])

    def _outcome(self, path: str) -> Outcome:
        if path not in self.outcomes:
            self.outcomes[path] = Outcome(next(self._clock))
        return self.outcomes[path]

    def _measure(self, path: str, error: float, tolerance: float) -> None:
        outcome = self._outcome(path)
        if outcome.error is None or error > outcome.error:
            outcome.error, outcome.tolerance = error, tolerance

    def _blame(self, path: str, *causes: str, moment: int | None = None) -> None:
        outcome = self._outcome(path)
        if not outcome.failed:
            outcome.moment = next(self._clock) if moment is None else moment
            outcome.failed, outcome.causes = True, list(causes)


class Stopped(BaseException):
    """A layer raised, and no output can be substituted. Not an ``Exception``, so that no other layer is blamed."""


def _is_reordered(found: Match, result: Any) -> bool:
    """Return whether rows of features have the reference's values in another order."""
    if len(found.shape) != 2 or found.plain.shape != found.shape:
        return False
    ours, theirs = (np.sort(as_numbers(np.asarray(a))) for a in (found.plain, dict(arrays_in(result))[found.place]))
    return relative_error(ours, theirs) <= found.tolerance


def _another_input(path: str) -> str:
    return f"it gives {path!r} another input than the reference does"


def _carry_back(own: Any, given: Any, inputs: Sequence[Match]) -> None:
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
