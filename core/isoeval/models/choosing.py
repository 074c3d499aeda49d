"""``mode="auto"``: eager or compiled, for each shape of input, by timing the real calls."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from isoeval.base.closeness import default_tolerance
from isoeval.base.differences import scaled_error
from isoeval.base.errors import IsoevalError, IsoevalWarning
from isoeval.base.host import dtype_name
from isoeval.base.text import summary_of
from isoeval.base.trees import flatten, leaf_paths
from isoeval.models.callees import Args, Kwargs
from isoeval.plugin_api import Compiled, TensorInfo
from isoeval.tensors.leaves import copy_tensors, host_array, tensor_backend

WARM_UP = 2
LEAST_SAMPLES = 5
MOST_SAMPLES = 20
MOST_SHAPES = 64
# Compiling seldom saves more than this share of the time. Below the second, it is not worth its risks.
MOST_GAIN, LEAST_GAIN = 0.5, 0.02


@dataclass(frozen=True)
class Decision:
    """The choice between eager and compiled execution for one input shape.

    Attributes:
        inputs: The dtypes and shapes.
        mode: ``"eager"`` or ``"compiled"``; None while it is still measuring.
        reason: Why that mode was chosen.
        eager_seconds: The median time of an eager call, if it was measured.
        compiled_seconds: The same for a compiled call.
        graphs: The number of graphs compiled so far for the whole model, if the framework reports it.
        operations: The number of operations in those graphs.
    """

    inputs: str
    mode: str | None
    reason: str
    eager_seconds: float | None = None
    compiled_seconds: float | None = None
    graphs: int | None = None
    operations: int | None = None


@dataclass
class _Trial:
    mode: str | None = None
    reason: str = "still measuring"
    times: dict[str, list[float]] = field(default_factory=lambda: {"eager": [], "compiled": []})

    def samples(self, mode: str) -> list[float]:
        return self.times[mode][WARM_UP:]

    def median(self, mode: str) -> float | None:
        return statistics.median(self.samples(mode)) if self.samples(mode) else None


class Chooser:
    """Runs each call eager or compiled. It decides within ``2 * (WARM_UP + MOST_SAMPLES)`` calls of a shape."""

    def __init__(
        self,
        mode: str,
        eager: Callable[..., Any],
        compiled: Compiled,
        synchronize: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._fixed = mode == "compiled"
        self._functions = {"eager": eager, "compiled": compiled.function}
        self._counts = compiled.counts
        self._compile_seconds = compiled.seconds
        self._synchronize = synchronize
        self._clock = clock
        self._trials: dict[tuple[TensorInfo, ...], _Trial] = {}
        self._last: tuple[list[Any], _Trial] | None = None
        self._failure: str | None = None

    @property
    def decisions(self) -> tuple[Decision, ...]:
        counts = self._counts()
        return tuple(
            Decision(
                ", ".join(f"{dtype} {list(shape)}" for dtype, shape in inputs),
                t.mode,
                t.reason,
                t.median("eager"),
                t.median("compiled"),
                counts.get("graphs"),
                counts.get("operations"),
            )
            for inputs, t in self._trials.items()
        )

    def release(self) -> None:
        """Drop the references to the model, but keep the decisions."""
        counts = self._counts()
        self._functions, self._counts = {}, lambda: counts

    def run(self, args: Args, kwargs: Kwargs, calls_left: float | None = None) -> Any:
        """Make one call. ``calls_left`` is how many more there will be at most, if that is known."""
        trial = self._trial_for(args, kwargs)
        if self._fixed:
            return self._functions["compiled"](*args, **kwargs)
        if trial.mode == "eager":
            return self._functions["eager"](*args, **kwargs)
        if trial.mode is None and len(trial.samples("eager")) >= LEAST_SAMPLES and not trial.times["compiled"]:
            if calls_left is None or calls_left * (trial.median("eager") or 0) * MOST_GAIN >= self._compile_seconds:
                return self._try_compiling(trial, args, kwargs)
            trial.mode, trial.reason = "eager", "too little work is left to repay compiling"
        # The two take turns once both have their first samples, so that a drift in speed hits both alike.
        behind = 0 < len(trial.times["compiled"]) < len(trial.times["eager"])
        mode = trial.mode or ("compiled" if behind else "eager")
        try:
            result = self._functions[mode](*args, **kwargs) if trial.mode else self._timed(trial, mode, args, kwargs)
        except Exception as cause:
            if mode == "eager":
                raise
            result = self._functions["eager"](*args, **kwargs)  # If this raises too, the call is to blame.
            self._give_up(f"a compiled call failed with {_brief(cause)}")
        if trial.mode is None and len(trial.samples("compiled")) >= LEAST_SAMPLES:
            _judge(trial)
        return result

    def _trial_for(self, args: Args, kwargs: Kwargs) -> _Trial:
        values = (*args, *kwargs.values())
        # A glance at plain tensors tells that they are like the last call's, which is quicker than describing them.
        glance = [(type(v), getattr(v, "shape", None), getattr(v, "dtype", None)) for v in values if tensor_backend(v)]
        if self._last is None or len(glance) < len(values) or glance != self._last[0]:
            trial = self._looked_up([leaf for value in values for leaf in flatten(value)[0]])
            is_plain = sum(shape is not None for _, shape, _ in glance) == len(values)
            self._last = (glance, trial) if is_plain else None
            return trial
        return self._last[1]

    def _looked_up(self, leaves: list[Any]) -> _Trial:
        inputs = tuple([backend.tensors.describe(leaf) for leaf in leaves if (backend := tensor_backend(leaf))])
        if (trial := self._trials.get(inputs)) is not None:
            return trial
        if len(self._trials) >= MOST_SHAPES:
            return _Trial("eager")
        settled = ("compiled", "as asked") if self._fixed else ("eager", self._failure) if self._failure else ()
        return self._trials.setdefault(inputs, _Trial(*settled))

    def _timed(self, trial: _Trial, mode: str, args: Args, kwargs: Kwargs) -> Any:
        self._synchronize()
        start = self._clock()
        result = self._functions[mode](*args, **kwargs)
        self._synchronize()
        trial.times[mode].append(self._clock() - start)
        return result

    def _try_compiling(self, trial: _Trial, args: Args, kwargs: Kwargs) -> Any:
        """Run the call both eager and compiled, compare the results, and return the eager one."""
        copies = copy_tensors((args, kwargs))
        result = self._functions["eager"](*args, **kwargs)
        try:
            problem = _disagreement(result, self._timed(trial, "compiled", *copies))
        except Exception as cause:
            problem = f"compiling failed with {_brief(cause)}"
        if problem is None:
            self._compile_seconds = trial.times["compiled"][0]
        else:
            self._give_up(problem)
        return result

    def _give_up(self, problem: str) -> None:
        self._failure = problem
        for trial in self._trials.values():
            trial.mode, trial.reason = "eager", problem
        warn_of_eager(problem)


def warn_of_eager(problem: str) -> None:
    """Warn that a model with ``mode="auto"`` is not compiled, and why."""
    warnings.warn(f"The model runs in eager mode, because {problem.rstrip('.')}.", IsoevalWarning, stacklevel=2)


def _judge(trial: _Trial) -> None:
    (eager_low, eager, eager_high), (low, compiled, high) = (
        statistics.quantiles(trial.samples(mode), n=4) for mode in ("eager", "compiled")
    )
    told_apart = high < eager_low or eager_high < low
    if told_apart or len(trial.samples("compiled")) >= MOST_SAMPLES:
        trial.mode = "compiled" if compiled < eager * (1 - LEAST_GAIN) else "eager"
        close = not told_apart or abs(compiled - eager) <= eager * LEAST_GAIN
        trial.reason = "the two are about as fast" if close else "it is faster"


def _disagreement(eager: Any, compiled: Any) -> str | None:
    (expected, structure), (found, other) = flatten(eager), flatten(compiled)
    if len(expected) != len(found) or (structure is None) != (other is None):
        return "the compiled result has another structure"
    for path, one, two in zip(leaf_paths(structure), expected, found, strict=True):
        try:
            a, b = host_array(one), host_array(two)
        except IsoevalError:
            continue
        if a is not None and not (b is not None and (a.dtype, a.shape) == (b.dtype, b.shape) and _close(a, b)):
            return f"the compiled result{path} differs from the eager one"
    return None


def _close(a: Any, b: Any) -> bool:
    return scaled_error(a, b, equal_nan=True) <= default_tolerance(dtype_name(a.dtype))


def _brief(error: BaseException) -> str:
    return summary_of(error).strip().splitlines()[0][:300]
