"""Finding the smallest part of a model that is wrong when it is compiled alone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from isoeval.base.closeness import PRECISIONS, is_low
from isoeval.comparison.batches import compare_results, error_of
from isoeval.comparison.criteria import Criteria
from isoeval.locating.effects import Case
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward, distinct_layers, intercepting, run_around
from isoeval.models.precision import FULL
from isoeval.recording.sides import Running
from isoeval.recording.values import snapshot
from isoeval.weights.names import outer_paths


class Miscompiled(NamedTuple):
    """A module, and the error of its compiled code against its eager code."""

    path: str
    error: float


def smallest_miscompiled(side: Running, args: Args, kwargs: Kwargs, case: Case) -> Miscompiled | None:
    """Go down from the model, each time into the first module that differs from its eager self."""
    callee, layers = side.module, distinct_layers(side.layers)
    if callee is None or (side.model.mode == "eager" and not callee.is_compiled()):
        return None
    precision = case.criteria.precision or FULL
    # A part rounds less than the whole model does.
    criteria = Criteria(PRECISIONS[precision].rounding if is_low(precision) else None, precision=precision)

    def compiled(module: Any) -> Callable[..., Any] | None:
        if side.model.mode == "eager":
            return callee.backend.modules.compile_part(callee.module, module)
        return callee.compile_part(module)

    def error_alone(path: str, arguments: tuple[Args, Kwargs]) -> float | None:
        """Return the error of a module that fails when it is compiled alone, as far as that can be done."""
        with suppress(Exception), callee.session():  # A part need not compile or run by itself.
            if (function := compiled(layers[path].module)) is not None:
                with intercepting(callee, (), None):
                    own = snapshot(arguments)
                    expected = layers[path].module(*own[0], **own[1])
                found = compare_results(expected, function(*arguments[0], **arguments[1]), None, criteria)
                return None if found else error_of(found)
        return None

    def first_within(outer: str) -> Miscompiled | None:
        for path, arguments in _calls_within(side, outer, args, kwargs).items():
            error = error_alone(path, arguments)
            if error is not None:
                return first_within(path) or Miscompiled(path, error)
            # The user may have compiled only some modules further down.
            if compiled(layers[path].module) is None and has_compiled_part(path) and (found := first_within(path)):
                return found
        return None

    def has_compiled_part(outer: str) -> bool:
        return any(
            outer in outer_paths(path) and own.module is not None and compiled(own.module)
            for path, own in layers.items()
        )

    return first_within("")


def _calls_within(side: Running, outer: str, args: Args, kwargs: Kwargs) -> dict[str, tuple[Args, Kwargs]]:
    """Return a copy of the arguments of each module that a module calls directly, at its first call."""
    assert side.module is not None
    found: dict[str, tuple[Args, Kwargs]] = {}
    callers: list[str] = []

    def around(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if callers[-1:] == [outer] and path not in found:
            found[path] = snapshot((args, kwargs))
        callers.append(path)
        try:
            return forward(*args, **kwargs)
        finally:
            callers.pop()

    run_around(side.module, distinct_layers(side.layers).values(), around, args, kwargs)
    return found
