"""A fitted estimator, or a predicting method of one, as a model."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from isoeval.plugin_api import ModelError, hookimpl

_METHODS = ("predict_proba", "predict", "transform", "predict_log_proba", "decision_function")


@hookimpl
def isoeval_adapt_model(model: Any) -> Callable[..., Any] | None:
    estimator = model.__self__ if inspect.ismethod(model) else model
    if not isinstance(estimator, getattr(sys.modules.get("sklearn.base"), "BaseEstimator", ())):
        return None
    if estimator is not model:
        return _function(estimator, model.__name__) if model.__name__ in _METHODS else None
    if (name := next((name for name in _METHODS if hasattr(estimator, name)), None)) is None:
        raise ModelError(f"{type(estimator).__name__} has no predict or transform. Give a function that calls it.")
    has_classes = name == "predict" and isinstance(getattr(estimator, "classes_", None), np.ndarray)
    return _function(estimator, name, one_hot=has_classes)


def _function(estimator: Any, name: str, one_hot: bool = False) -> Callable[..., Any]:
    """Return a method as a function that declares the estimator's columns, and the classes of its scores."""
    method, columns = getattr(estimator, name), getattr(estimator, "feature_names_in_", None)

    def on_rows(x: Any) -> Any:
        found = method(x)
        if one_hot and found.ndim == 1:
            return (found[:, None] == estimator.classes_).astype(np.float32)
        return found.toarray() if hasattr(found, "toarray") else found

    def on_columns(*rows: Any, **named: Any) -> Any:
        import pandas

        if rows:
            return on_rows(pandas.DataFrame(rows[0], columns=columns))
        # A table gives a missing text as "", and pandas, which the estimator was fitted through, as NaN.
        frame = pandas.DataFrame({column: named[column] for column in estimator.feature_names_in_})
        return on_rows(frame.mask(frame.eq(""), np.nan))

    function: Any = on_rows if columns is None else on_columns
    function.__name__ = function.__qualname__ = f"{type(estimator).__name__}.{name}"
    function.feature_names_in_ = () if columns is None else columns
    function.classes_ = getattr(estimator, "classes_", ()) if one_hot or name not in ("predict", "transform") else ()
    return cast("Callable[..., Any]", function)
