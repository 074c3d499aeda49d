"""``assert_same``: a comparison for tests, which raises on a mismatch and names the faulty layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isoeval.base.errors import IsoevalError, MismatchError
from isoeval.comparison.compare import compare
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import is_model_source
from isoeval.evaluation.rerunning import quietly
from isoeval.locating.locate import locate

_DATA_OPTIONS = ("inputs", "labels", "keep", "preprocess", "classes", "limit", "batch_axis")
_SHARED_OPTIONS = (*_DATA_OPTIONS, "device", "mask", "check_float32", "check_shapes", "model_group")


def assert_same(reference: Any, candidate: Any, **arguments: Any) -> Comparison:
    """Like ``compare``, but raise ``MismatchError``, an ``AssertionError``, with the report if the sides differ.

    If both sides are modules, the report of ``locate`` is added to the message, or to an exception that the candidate
    raises.

    >>> import numpy as np
    >>> assert_same(np.float32([1000]), np.float32([1000.01])).passed
    True
    """
    __tracebackhide__ = True
    try:
        result = compare(reference, candidate, **arguments)
    except Exception as error:
        if not isinstance(error, IsoevalError) and (faults := _faults(reference, candidate, arguments)):
            vars(error).setdefault("__notes__", []).extend(faults)  # As add_note does, from Python 3.11 on.
        raise
    if not result.passed:
        raise MismatchError(
            "\n\n".join([str(result), *([] if result.gates else _faults(reference, candidate, arguments))])
        )
    return result


def _faults(reference: Any, candidate: Any, arguments: dict[str, Any]) -> list[str]:
    """Return the report of ``locate``, if that applies and finds a fault."""
    data, tolerance = arguments.get("data"), arguments.get("tolerance")
    if isinstance(data, Iterator) or not (is_model_source(reference) and is_model_source(candidate)):
        return []
    options = {name: value for name, value in arguments.items() if name in _SHARED_OPTIONS}
    if "outputs" not in arguments and "postprocess" not in arguments:  # Else the fields are not the models' own.
        options["fields"] = arguments.get("fields")
    limit = tolerance if isinstance(tolerance, (float, str)) else None
    with suppress(Exception), quietly():  # The verdict must reach the user whatever happens here.
        if not (found := locate(reference, candidate, data, tolerance=limit, **options)):
            return [f"Layer by layer: {found}"]
    return []
