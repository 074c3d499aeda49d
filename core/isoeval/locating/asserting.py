"""``assert_same``: a comparison for tests, which raises on a mismatch and names the faulty layer."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isoeval.base.errors import IsoevalError, IsoevalWarning, MismatchError
from isoeval.comparison.compare import compare
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import is_model_source
from isoeval.data.options import DataOptions
from isoeval.evaluation.picking import positions_of
from isoeval.locating.locate import SAMPLES, locate
from isoeval.models.loading import load_model
from isoeval.models.model import loaded_of

_DATA_OPTIONS = ("inputs", "labels", "keep", "preprocess", "classes", "limit", "batch_axis")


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
        if not isinstance(error, IsoevalError) and (faults := _faults(reference, candidate, [SAMPLES], arguments)):
            vars(error).setdefault("__notes__", []).extend(faults)  # As add_note does, from Python 3.11 on.
        raise
    if not result.passed:
        fields = [*result.fields.values(), *(() if result.float32 is None else result.float32.fields.values())]
        worst = [index for field in fields for index in field.worst[:2] if not result.gates][:4]
        faults = _faults(reference, candidate, [worst, SAMPLES] if worst else [], arguments)
        raise MismatchError("\n\n".join([str(result), *faults]))
    return result


def _faults(reference: Any, candidate: Any, choices: list[Any], arguments: dict[str, Any]) -> list[str]:
    """Return the report of ``locate`` for the first choice of samples that shows a fault, if ``locate`` applies."""
    data, tolerance = arguments.get("data"), arguments.get("tolerance")
    if isinstance(data, Iterator) or not (is_model_source(reference) and is_model_source(candidate)):
        return []
    options = {name: value for name, value in arguments.items() if name in _DATA_OPTIONS}
    others = {name: value for name, value in arguments.items() if name in ("device", "mask", "check_float32")}
    limit = tolerance if isinstance(tolerance, (float, str)) else None
    for choice in choices:
        # The verdict must reach the user whatever happens here, and compare has warned already.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore", IsoevalWarning)
            samples = choice
            if isinstance(choice, list):
                reading = DataOptions.of(loaded_of(load_model(reference)).callee, allow_gaps=True, **options)
                samples = positions_of(data, reading, choice) or choice
            found = locate(reference, candidate, data, samples=samples, tolerance=limit, **options, **others)
            if not found:
                return [f"Layer by layer: {found}"]
    return []
