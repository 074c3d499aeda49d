"""``compare`` and ``assert_same``."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from isoeval.comparison.locating.locate import SAMPLES, locate
from isoeval.comparison.pairing import FieldChoice
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import Side, is_model_source, open_side, title_of
from isoeval.comparison.verdict import judge
from isoeval.errors import DataError, IsoevalError, MismatchError
from isoeval.evaluation.evaluate import evaluate
from isoeval.tensors.closeness import Tolerance, parse_tolerance
from isoeval.text import quoted

_EVALUATION_OPTIONS = (
    "metrics",
    "batch_size",
    "inputs",
    "labels",
    "keep",
    "outputs",
    "postprocess",
    "device",
    "allow_gaps",
    "progress",
)


def compare(
    reference: Any,
    candidate: Any,
    *,
    data: Any = None,
    tolerance: float | str | Tolerance | Mapping[str, float | str | Tolerance] | None = None,
    fields: FieldChoice | None = None,
    equal_nan: bool = False,
    check_inputs: bool = True,
    **options: Any,
) -> Comparison:
    """Say whether two implementations agree, by sample index and element by element.

    Args:
        reference: A run, a run folder, an array or dict of arrays, an .npz or .npy file, or a model source.
        candidate: Likewise.
        data: What to evaluate a model source on.
        tolerance: The largest scaled error, a dtype's name, a ``Tolerance``, or a dict of these by field.
            By default it comes from the coarser dtype of each pair of fields.
        fields: The only fields to compare; or a dict from the reference's fields to the candidate's, with
            None to leave one out, while the rest pair as usual.
        equal_nan: Whether NaN in the same place on both sides passes.
        check_inputs: Whether runs over different inputs fail.
        **options: For evaluating a model source: ``metrics``, ``batch_size``, ``inputs``, ``labels``,
            ``keep``, ``outputs``, ``postprocess``, ``device``, ``allow_gaps`` and ``progress``.

    >>> print(compare({"score": [1.0, 2.0, 3.0]}, {"score": [3.0, 2.0, 1.0]}))
    DIFFERENT  reference vs candidate, 3 samples, inputs not checked
    score  float64  error 6.7e-01 > 1.0e-09  in 2 samples, worst: 0, 2
           largest difference 2.0e+00, cosine 0.714286, tolerance 0.67 would pass
    """
    if unknown := [name for name in options if name not in _EVALUATION_OPTIONS]:
        raise DataError(
            f"compare() has no option {quoted(unknown)}. For models it takes {quoted(_EVALUATION_OPTIONS)}."
        )
    limits: Any = None
    if isinstance(tolerance, Mapping):
        limits = {name: parse_tolerance(limit) for name, limit in tolerance.items()}
    elif tolerance is not None:
        limits = parse_tolerance(tolerance)
    given = {"reference": reference, "candidate": candidate}
    models = [role for role, side in given.items() if is_model_source(side)]
    if models and data is None:
        raise DataError(f"The {models[0]} is a model, so it needs data to run on. Give data= or --data.")
    sides = {role: open_side(side, role) for role, side in given.items() if role not in models}
    if not models and (data is not None or options.get("metrics")):
        raise DataError("Neither side is a model, so nothing is evaluated. Leave the data and the metrics out.")
    # An iterator can be read only once, so its batches are kept for the second model.
    copies = itertools.tee(data, len(models)) if isinstance(data, Iterator) else [data] * len(models)
    with ExitStack() as stack:
        for role, own_data in zip(models, copies, strict=True):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="isoeval-")))
            sides[role] = Side(
                title_of(given[role], role), evaluate(given[role], own_data, out=folder, group=False, **options)
            )
        return judge(sides["reference"], sides["candidate"], limits, fields, equal_nan, check_inputs, len(models) == 2)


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
        worst = [index for field in result.fields.values() for index in field.worst[:2]][:4]
        faults = _faults(reference, candidate, [worst, SAMPLES] if worst else [], arguments)
        raise MismatchError("\n\n".join([str(result), *faults]))
    return result


def _faults(reference: Any, candidate: Any, choices: list[Any], arguments: dict[str, Any]) -> list[str]:
    """Return the report of ``locate``, on the first choice of samples for which it finds something, if it applies."""
    data, tolerance = arguments.get("data"), arguments.get("tolerance")
    if isinstance(data, Iterator) or not (is_model_source(reference) and is_model_source(candidate)):
        return []
    options = {name: value for name, value in arguments.items() if name in ("inputs", "labels", "keep", "device")}
    options["tolerance"] = tolerance if isinstance(tolerance, (float, str)) else None
    for samples in choices:
        with suppress(Exception):  # The verdict must reach the user whatever happens here.
            if not (found := locate(reference, candidate, data, samples=samples, **options)):
                return [f"Layer by layer: {found}"]
    return []
