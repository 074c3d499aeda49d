"""``assert_same``: a comparison that fails a test, and says at which layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isoeval.comparison.compare import compare
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import is_model_source
from isoeval.errors import IsoevalError, IsoevalWarning, MismatchError
from isoeval.locating.locate import SAMPLES, locate, positions_of

_DATA_OPTIONS = ("inputs", "labels", "keep", "preprocess", "classes", "limit", "batch_axis")


def assert_same(reference: Any, candidate: Any, **arguments: Any) -> Comparison:
    """Like ``compare``, but raise ``MismatchError``, an ``AssertionError``, with the report if they differ.

    If both sides are modules, the message also has what ``locate`` finds, as does the candidate's own exception.

    >>> import numpy as np
    >>> assert_same(np.float32([1000]), np.float32([1000.01])).passed
    True
    """
    __tracebackhide__ = True
    try:
        result = compare(reference, candidate, **arguments)
    except Exception as error:
        if not isinstance(error, IsoevalError) and (faults := _faults(reference, candidate, [SAMPLES], arguments)):
            vars(error).setdefault("__notes__", []).extend(faults)  # As add_note does, from Python 3.11 on.
        raise
    if not result.passed:
        worst = [index for field in result.fields.values() for index in field.worst[:2] if not result.gates][:4]
        faults = _faults(reference, candidate, [worst, SAMPLES] if worst else [], arguments)
        raise MismatchError("\n\n".join([str(result), *faults]))
    return result


def _faults(reference: Any, candidate: Any, choices: list[Any], arguments: dict[str, Any]) -> list[str]:
    """Return the report of ``locate``, on the first choice of samples for which it finds something, if it applies."""
    data, tolerance = arguments.get("data"), arguments.get("tolerance")
    if isinstance(data, Iterator) or not (is_model_source(reference) and is_model_source(candidate)):
        return []
    options = {name: value for name, value in arguments.items() if name in _DATA_OPTIONS}
    limit = tolerance if isinstance(tolerance, (float, str)) else None
    for choice in choices:
        # The verdict must reach the user whatever happens here, and compare has warned already.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore", IsoevalWarning)
            samples = positions_of(choice, reference, data, **options) if isinstance(choice, list) else choice
            found = locate(
                reference, candidate, data, samples=samples, tolerance=limit, device=arguments.get("device"), **options
            )
            if not found:
                return [f"Layer by layer: {found}"]
    return []
