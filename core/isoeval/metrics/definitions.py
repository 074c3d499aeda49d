"""What a metric is, and the ways to name one."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from isoeval.errors import MetricError
from isoeval.references import is_reference, referenced
from isoeval.text import quoted

_BUILT_IN = re.compile(r"accuracy|mse|mae|top[1-9]\d{0,8}")
_OPTIONS: dict[str, Callable[[str], Any]] = {
    "name": str,
    "output": str,
    "label": str,
    "takes": str,
    "threshold": float,
    "ignore": int,
}


@dataclass(frozen=True)
class Metric:
    """A metric, with the fields that it reads.

    Attributes:
        fn: ``"accuracy"``, ``"top5"`` (any k), ``"mse"``, ``"mae"``, a function ``fn(y_true, y_pred)`` of
            NumPy arrays, or its ``"module:name"``.
        name: Its key in ``run.metrics``.
        output: The output that it reads: by default the only one, else ``logits``.
        label: The label that it reads: by default the only one.
        takes: What a function gets as ``y_pred``: the ``"scores"``, or the ``"classes"`` that they choose.
        threshold: Scores above it mean class 1 and others class 0, for accuracy and ``takes="classes"``.
        ignore: A label that accuracy and top-k leave out, such as -100 for padding.

    >>> from sklearn.metrics import balanced_accuracy_score
    >>> Metric(balanced_accuracy_score, name="balanced", takes="classes").name
    'balanced'
    """

    fn: Callable[[Any, Any], Any] | str
    _: KW_ONLY
    name: str | None = None
    output: str | None = None
    label: str | None = None
    takes: str = "scores"
    threshold: float | None = None
    ignore: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.fn, str) or callable(self.fn)):
            raise MetricError(f"A metric is a name or a function f(y_true, y_pred), not {self.fn!r}.")
        if self.takes not in ("scores", "classes"):
            raise MetricError(f"takes must be 'scores' or 'classes', not {self.takes!r}.")
        if self.threshold is not None and not isinstance(self.threshold, numbers.Real):
            raise MetricError(f"threshold must be a number, not {self.threshold!r}.")


Metrics = Metric | str | Callable[[Any, Any], Any] | Iterable[Any] | Mapping[str, Any]


def resolve_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Return metrics by name, each with a built-in's name or a function as its ``fn``."""
    if isinstance(metrics, Mapping):
        named = [(str(name), _resolve(metric)) for name, metric in metrics.items()]
    else:
        several = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        listed: Any = () if metrics is None else metrics if several else (metrics,)
        named = [(_name_of(metric), metric) for metric in map(_resolve, listed)]
    resolved: dict[str, Metric] = {}
    for name, metric in named:
        if resolved.setdefault(name, metric) != metric:
            raise MetricError(f"Two metrics are called {name!r}. Give one another name: Metric(..., name=...).")
    return resolved


def describe_metrics(metrics: Mapping[str, Metric]) -> dict[str, str]:
    """Return each metric's name with the options that it was given."""
    given = ((name, {**vars(metric), "name": None}) for name, metric in metrics.items())
    return {name: name + "".join(f",{k}={v[k]}" for k in _OPTIONS if v[k] not in (None, "scores")) for name, v in given}


def fields_for(name: str, metric: Metric, outputs: Collection[str], labels: Collection[str]) -> tuple[str, str]:
    """Return the output and the label that a metric reads."""
    if not labels:
        raise MetricError(
            f"The metric {name!r} needs labels, and the data has none. Put them under the key 'labels', give "
            "(inputs, labels) pairs, or name their column with labels= or --labels."
        )
    return _choose(name, "output", metric.output, outputs), _choose(name, "label", metric.label, labels)


def _choose(name: str, option: str, chosen: str | None, fields: Collection[str]) -> str:
    if chosen is None and len(fields) == 1:
        return next(iter(fields))
    wanted = "logits" if chosen is None else str(chosen)
    for candidate in (wanted, wanted.removeprefix(f"{option}s/")):
        if candidate in fields:
            return candidate
    problem = f"cannot tell which {option} to use" if chosen is None else f"finds no {option} {chosen!r}"
    raise MetricError(
        f"The metric {name!r} {problem}. There are: {quoted(fields)}. "
        f"Choose with Metric(..., {option}=NAME), or --metric {name},{option}=NAME."
    )


def _resolve(spec: Any) -> Metric:
    metric = spec if isinstance(spec, Metric) else _parse(spec) if isinstance(spec, str) else Metric(spec)
    if isinstance(metric.fn, str) and not _BUILT_IN.fullmatch(metric.fn):
        metric = _load(metric.fn, metric)
    classifies = metric.takes == "classes" if callable(metric.fn) else metric.fn not in ("mse", "mae")
    if metric.threshold is not None and not classifies:
        raise MetricError("threshold applies only to accuracy, and to a function with takes='classes'.")
    if metric.ignore is not None and (callable(metric.fn) or not classifies):
        raise MetricError("ignore applies only to accuracy and top-k.")
    return metric


def _parse(text: str) -> Metric:
    options: dict[str, Any] = {}
    while match := re.fullmatch(r"(.*),\s*(\w+)=([^,]*)", text, re.DOTALL):
        text, key, value = match.groups()
        if key not in _OPTIONS:
            raise MetricError(f"A metric has no option {key!r}. There are: {quoted(_OPTIONS)}.")
        try:
            options[key] = _OPTIONS[key](value)
        except ValueError:
            raise MetricError(f"The metric's option {key} must be a number, not {value!r}.") from None
    return Metric(text, **options)


def _load(text: str, given: Metric) -> Metric:
    if not is_reference(text):
        raise MetricError(
            f"There is no metric {text!r}. Use accuracy, top5 (any k), mse or mae, one at a time, "
            "or give a function f(y_true, y_pred) as module:name."
        )
    with referenced(text, MetricError) as found:
        if not (callable(found) or isinstance(found, Metric)):
            raise MetricError(
                f"{text!r} is a value of type {type(found).__qualname__}, not a function f(y_true, y_pred)."
            )
        loaded = _resolve(found)
    stated = {key: getattr(given, key) for key in _OPTIONS if getattr(given, key) not in (None, "scores")}
    stated.setdefault("name", loaded.name or text.rpartition(":")[2])
    return dataclasses.replace(loaded, **stated)


def _name_of(metric: Metric) -> str:
    function: Any = getattr(metric.fn, "func", metric.fn)
    if metric.name is not None:
        return str(metric.name)
    return function if isinstance(function, str) else str(getattr(function, "__name__", type(function).__name__))
