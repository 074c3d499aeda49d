"""The ``Metric`` class, and parsing and resolving metric specifications."""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isoeval.base.errors import MetricError
from isoeval.base.references import is_factory, is_reference, referenced
from isoeval.base.signatures import signature_of
from isoeval.base.text import quoted
from isoeval.metrics.libraries import LIBRARY_METRICS, LibraryMetric
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import owner_of

BY_CLASS = ("f1", "precision", "recall", "iou")
LOSSES = ("mse", "mae", "cross_entropy", "perplexity")
AVERAGES = ("macro", "micro", "weighted", "none")
_BUILT_IN = re.compile("|".join(["accuracy", r"top[1-9]\d{0,8}", "confusion", *BY_CLASS, *LOSSES]))
_TAKES = ("scores", "classes", "probabilities")
_OPTIONS = ("name", "output", "label", "takes", "threshold", "ignore", "axis", "higher_is_better")
_NUMBERS: dict[str, Callable[[str], Any]] = {"threshold": float, "ignore": int, "axis": int}

Fields = str | Sequence[str]


@dataclass(frozen=True, init=False)
class Metric:
    """A metric, with the fields that it reads.

    Attributes:
        fn: The name of a built-in metric; a function ``fn(y_true, y_pred)`` or ``fn(y_pred)`` of NumPy arrays; a
            metric object of torchmetrics or ``paddle.metric``; or the ``"module:name"`` of one of these.
        name: Its key in ``run.metrics``.
        output: The output that it reads: by default the only one, else ``logits``. With a list it gets a dict.
        label: The label or kept column that it reads: by default the only label. With a list it gets a dict, and with
            False no label.
        takes: What a function or object gets: the ``"scores"``, their ``"probabilities"``, or the ``"classes"`` that
            they predict.
        threshold: Scores above it mean class 1 and others class 0.
        ignore: A label that a built-in metric ignores, such as -100 for padding.
        axis: The class axis of the scores. The batch axis is axis 0.
        higher_is_better: The direction of a function or object that declares none. A gate needs it.
        kwargs: Any other keyword arguments, for the function. A built-in metric has ``average``, ``shift``, ``mask``.

    >>> from sklearn.metrics import fbeta_score
    >>> Metric(fbeta_score, name="f2", takes="classes", beta=2).kwargs
    {'beta': 2}
    """

    fn: Any
    name: str | None
    output: Fields | None
    label: Fields | bool | None
    takes: str
    threshold: float | None
    ignore: int | None
    axis: int | None
    higher_is_better: bool | None
    kwargs: dict[str, Any] = dataclasses.field(hash=False)

    def __init__(
        self,
        fn: Any,
        *,
        name: str | None = None,
        output: Fields | None = None,
        label: Fields | bool | None = None,
        takes: str = "scores",
        threshold: float | None = None,
        ignore: int | None = None,
        axis: int | None = None,
        higher_is_better: bool | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> None:
        if not (isinstance(fn, str) or callable(fn) or metric_backend(fn)):
            raise MetricError(f"A metric is a name, a function f(y_true, y_pred) or a metric object, not {fn!r}.")
        if takes not in _TAKES:
            raise MetricError(f"takes must be one of {quoted(_TAKES)}, not {takes!r}.")
        if threshold is not None and not isinstance(threshold, numbers.Real):
            raise MetricError(f"threshold must be a number, not {threshold!r}.")
        if axis is not None and (not isinstance(axis, numbers.Integral) or not axis):
            raise MetricError(
                f"axis must be that of the classes, such as 1 or -1, not {axis!r}. Axis 0 is the samples'."
            )
        if not isinstance(higher_is_better, bool | None):
            raise MetricError(f"higher_is_better must be True or False, not {higher_is_better!r}.")
        fields = [tuple(given) if isinstance(given, list) else given for given in (output, label)]
        values = (fn, name, *fields, takes, threshold, ignore, axis, higher_is_better, {**(kwargs or {}), **more})
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)


Metrics = Metric | str | Callable[..., Any] | Iterable[Any] | Mapping[str, Any]


def metric_backend(value: object) -> Backend | None:
    """Return the backend that recognises a metric object, or None for any other value."""
    backend = None if isinstance(value, str) else owner_of(value, "metrics")
    is_known = backend is not None and "metrics" in backend.capabilities and backend.metrics.is_metric(value)
    return backend if is_known else None


def is_built_in(metric: Metric) -> bool:
    """Return whether a resolved metric is built in."""
    return isinstance(metric.fn, str)


def resolve_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Return metrics by name, each with a built-in's name, a function or an object as its ``fn``."""
    if isinstance(metrics, Mapping):
        return {str(name): _resolve(metric) for name, metric in metrics.items()}
    several = isinstance(metrics, Iterable) and not (isinstance(metrics, str) or metric_backend(metrics))
    listed: Any = () if metrics is None else metrics if several else (metrics,)
    resolved: dict[str, Metric] = {}
    for metric in map(_resolve, listed):
        name = str(metric.name) if metric.name is not None else _name_of(metric.fn)
        known = resolved.setdefault(name, metric)
        # Not with ==, from which a torchmetrics object makes another metric.
        if not (is_built_in(metric) or known.fn is metric.fn) or describe(known) != describe(metric):
            raise MetricError(f"Two metrics are called {name!r}. Give one another name: Metric(..., name=...).")
    return resolved


def describe(metric: Metric) -> str:
    """Return a metric and its options as text, to be stored. A built-in metric's text can be parsed back."""
    is_named = isinstance(metric.fn, (str, LibraryMetric))
    words = [_name_of(metric.fn) + ("" if is_named else "()")]
    for key in _OPTIONS[1:-1]:
        if (value := getattr(metric, key)) is not None and (key != "takes" or value != "scores"):
            words += [f"{key}={_text_of(item)}" for item in (value if isinstance(value, tuple) else [value])]
    own = {**_settings_of(metric.fn), **metric.kwargs, **({} if is_named else directions_of(metric))}
    texts = {key: _text_of(value) for key, value in own.items() if value is not None}
    return ",".join([*words, *(f"{key}={text if is_named else _veiled(text)}" for key, text in texts.items())])


def direction_key(member: str = "") -> str:
    """Return the option under which ``describe`` gives the direction of a metric, or of a collection's member."""
    return re.sub(r"\W", "_", f"higher_is_better_{member}") if member else "higher_is_better"


def directions_of(metric: Metric) -> dict[str, bool | None]:
    """Return whether higher is better, as stated or declared, for a metric and for each member of a collection."""
    fn = getattr(metric.fn, "func", metric.fn)
    members = fn.items() if metric_backend(fn) and hasattr(fn, "items") else ()
    declared = getattr(metric.fn, "higher_is_better", getattr(fn, "higher_is_better", None))
    if is_built_in(metric):
        declared = metric.fn not in LOSSES
    elif str(getattr(fn, "__module__", "")).startswith("sklearn.metrics."):
        # Its documentation defines these endings. The Davies-Bouldin index alone departs from them.
        ending = "error" if _name_of(fn) == "davies_bouldin_score" else _name_of(fn).rpartition("_")[2]
        declared = {"score": True, "error": False, "loss": False, "deviance": False}.get(ending)
    return {
        direction_key(): declared if metric.higher_is_better is None else metric.higher_is_better,
        **{direction_key(name): getattr(member, "higher_is_better", None) for name, member in members},
    }


def _veiled(text: str) -> str:
    """Return a number or a bool as it is. Anything else may be a secret, so of that only 16 bits of a hash."""
    if re.fullmatch(r"True|False|\.\.\.|#[0-9a-f]{4}|\[?(-?(\d{1,6}(\.\d*)?(e[-+]?\d+)?|inf) ?)*]?", text):
        return text
    return "#" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:4]


def _settings_of(fn: Any) -> dict[str, Any]:
    """Return a metric object's constructor arguments that it keeps as attributes."""
    names = signature_of(type(fn).__init__).parameters if metric_backend(fn) else ()
    settings = {name: getattr(fn, name, None) for name in names}
    return {**getattr(fn, "keywords", {}), **{name: value for name, value in settings.items() if not callable(value)}}


def _text_of(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{' '.join(map(_text_of, value))}]"
    return str(value) if isinstance(value, (str, numbers.Number)) else "..."


def recorded_texts(provenance: Mapping[str, Any]) -> dict[str, str]:
    """Return the metrics that a run was made with, as ``describe`` gave them."""
    recorded = provenance.get("metrics")
    texts = {name: str(text) for name, text in recorded.items()} if isinstance(recorded, Mapping) else {}
    for name, text in texts.items():  # A stored run may have a function's options in the clear.
        first, *options = (part.partition("=") for part in re.split(r",(?=\w+=)", text))
        if first[0].endswith("()"):
            texts[name] = ",".join([first[0], *(f"{k}={v if k in _OPTIONS else _veiled(v)}" for k, _, v in options)])
    return texts


def recorded_metrics(provenance: Mapping[str, Any]) -> dict[str, Metric]:
    """Return a run's metrics that have names of ours. Others are not loaded, since stored data must not run code."""
    texts = recorded_texts(provenance)
    return {name: _resolve(text) for name, text in texts.items() if is_built_in_name(text.partition(",")[0])}


def is_built_in_name(name: str) -> bool:
    """Return whether a name is that of a built-in metric, or of one that we get from its library."""
    return bool(_BUILT_IN.fullmatch(name)) or name in LIBRARY_METRICS


def _resolve(spec: Any) -> Metric:
    metric = spec if isinstance(spec, Metric) else _parse(spec) if isinstance(spec, str) else Metric(spec)
    if isinstance(metric.fn, str) and (named := LIBRARY_METRICS.get(metric.fn)):
        if unknown := [key for key in metric.kwargs if key not in named.options]:
            raise MetricError(f"The metric {metric.fn} has no option {unknown[0]!r}. It has: {quoted(named.options)}.")
        metric = dataclasses.replace(metric, fn=named)
    if isinstance(metric.fn, str) and not _BUILT_IN.fullmatch(metric.fn):
        metric = _load(metric.fn, metric)
    if inspect.isclass(metric.fn) and hasattr(metric.fn, "update"):
        raise MetricError(f"{metric.fn.__name__} is a class. Give an object of it: {metric.fn.__name__}(...).")
    classifies = metric.fn not in LOSSES if is_built_in(metric) else metric.takes == "classes"
    if metric.threshold is not None and not classifies:
        raise MetricError("threshold applies only to metrics of classes, and to a function with takes='classes'.")
    if metric.ignore is not None and (not is_built_in(metric) or metric.fn in ("mse", "mae")):
        raise MetricError("ignore applies only to the built-in metrics of classes and tokens.")
    (_check_built_in if is_built_in(metric) else _check_function)(metric)
    return metric


def _check_built_in(metric: Metric) -> None:
    known = ["average"] if metric.fn in BY_CLASS else []
    known += [] if metric.fn in ("mse", "mae") else ["shift", "mask"]
    if unknown := [key for key in metric.kwargs if key not in known]:
        raise MetricError(
            f"The metric {metric.fn} has no option {unknown[0]!r}. It has: {quoted([*_OPTIONS, *known])}."
        )
    if "average" in metric.kwargs and (metric.kwargs["average"] or "none") not in AVERAGES:
        raise MetricError(f"average must be one of {quoted(AVERAGES)}, not {metric.kwargs['average']!r}.")
    if not isinstance(shift := metric.kwargs.get("shift", 0), numbers.Integral) or int(shift) < 0:
        raise MetricError(f"shift must be a whole number of tokens, such as 1, not {shift!r}.")
    if not isinstance(metric.kwargs.get("mask", True), bool):
        raise MetricError(f"mask must be False, to count the padding too, not {metric.kwargs['mask']!r}.")
    if metric.higher_is_better is (metric.fn in LOSSES):
        raise MetricError(f"The metric {metric.fn} has higher_is_better={metric.fn not in LOSSES} by definition.")
    if isinstance(metric.output, tuple) or isinstance(metric.label, (tuple, bool)):
        raise MetricError(f"The metric {metric.fn} reads one output and one label. Give one name for each.")


def _check_function(metric: Metric) -> None:
    if isinstance(metric.output, tuple) and metric.takes != "scores":
        raise MetricError(f"takes={metric.takes!r} applies to one output, not to a list of them.")
    if metric.kwargs and metric_backend(metric.fn):
        raise MetricError(f"Give {quoted(metric.kwargs)} to {_name_of(metric.fn)}(...) itself, when you make it.")
    try:
        with suppress(ValueError):  # Compiled code often has no signature.
            if metric.kwargs:
                signature_of(metric.fn).bind_partial(**metric.kwargs)
    except TypeError as problem:
        raise MetricError(
            f"The metric {_name_of(metric.fn)} has no such option: {problem}. Beside the function's own there are: "
            f"{quoted(_OPTIONS)}."
        ) from None


def _parse(text: str) -> Metric:
    first, *pairs = re.split(r",\s*(?=\w+=)", text)
    options: dict[str, Any] = {}
    for key, _, value in (pair.partition("=") for pair in pairs):
        if key in ("output", "label") and key in options:
            options[key] = [*([options[key]] if isinstance(options[key], str) else options[key]), value]
        else:
            options[key] = _parsed_value(key, value)
    if "fn" in options or not isinstance(options.get("kwargs", {}), dict):
        raise MetricError(f"A metric has no option 'fn' or 'kwargs'. There are: {quoted(_OPTIONS)}.")
    return Metric(first, **options)


def _parsed_value(key: str, text: str) -> Any:
    if key in _NUMBERS:
        try:
            return _NUMBERS[key](text)
        except ValueError:
            raise MetricError(f"The metric's option {key} must be a number, not {text!r}.") from None
    if key in _OPTIONS[:-1]:
        return False if (key, text.lower()) == ("label", "false") else text
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text


def _load(text: str, given: Metric) -> Metric:
    if not is_reference(text):
        raise MetricError(
            f"There is no metric {text!r}. Use accuracy, top5 (any k), "
            f"{', '.join([*BY_CLASS, 'confusion', *LOSSES, *LIBRARY_METRICS])}, "
            "one at a time, or give a function f(y_true, y_pred) as module:name."
        )
    kwargs = given.kwargs
    with referenced(text, MetricError) as found:
        if inspect.isclass(found) and hasattr(found, "update"):  # The options are then the object's own.
            try:
                found, kwargs = found(**kwargs), {}
            except (TypeError, ValueError) as problem:
                raise MetricError(f"{text!r} cannot be made with the options {quoted(kwargs)}: {problem}.") from None
        elif is_factory(found) and not signature_of(found).parameters:
            found = found()
        if not (callable(found) or isinstance(found, Metric) or metric_backend(found)):
            raise MetricError(
                f"{text!r} is a value of type {type(found).__qualname__}, not a function f(y_true, y_pred)."
            )
        loaded = _resolve(found)
    stated = {key: getattr(given, key) for key in _OPTIONS if getattr(given, key) not in (None, "scores")}
    stated.setdefault("name", loaded.name or text.rpartition(":")[2])
    return dataclasses.replace(loaded, **stated, kwargs={**loaded.kwargs, **kwargs})


def _name_of(fn: Any) -> str:
    function = getattr(fn, "func", fn)
    return function if isinstance(function, str) else str(getattr(function, "__name__", type(function).__name__))
