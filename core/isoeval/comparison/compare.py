"""``compare``: checking that two runs, sets of arrays or models give the same outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from isoeval.base.closeness import Tolerance, parse_tolerance
from isoeval.base.errors import DataError
from isoeval.base.sizes import whole_number
from isoeval.base.text import quoted
from isoeval.comparison.checks import check_models
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.gates import Limits
from isoeval.comparison.live import LiveSides
from isoeval.comparison.on_device import statistics_beside
from isoeval.comparison.pairing import FieldChoice
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import Backends, Side, backends_of, is_model_source, open_side, title_of
from isoeval.comparison.stored import judge_stored
from isoeval.comparison.verdict import judge
from isoeval.data.padding import mask_name
from isoeval.evaluation.evaluate import evaluation_of
from isoeval.evaluation.picking import pick, readings_of
from isoeval.evaluation.pipeline import run_evaluation
from isoeval.evaluation.storing import Destination
from isoeval.metrics.definitions import is_built_in_name, resolve_metrics
from isoeval.metrics.floors import checked_limits
from isoeval.models.live import as_module
from isoeval.models.loading import load_model
from isoeval.models.model import loaded_of
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT

# Of each model's outputs. The rest goes to a temporary folder.
IN_MEMORY_BYTES = 1024**3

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
    "preprocess",
    "classes",
    "limit",
    "batch_axis",
    "overlap",
    "generate",
    "model_group",
)


def compare(
    reference: Any,
    candidate: Any,
    *,
    data: Any = None,
    backend: Backends = None,
    tolerance: float | str | Tolerance | Mapping[str, float | str | Tolerance] | None = None,
    fields: FieldChoice | None = None,
    equal_nan: bool = False,
    check_inputs: bool = True,
    max_drop: Mapping[str, float] | None = None,
    at_least: Mapping[str, float] | None = None,
    by: str | Sequence[str] | None = None,
    mask: str | bool | None = None,
    check_float32: bool = True,
    check_shapes: bool = True,
    **options: Any,
) -> Comparison:
    """Check whether two implementations agree, element by element, matching samples by index.

    Args:
        reference: A run, a run folder, an array or dict of arrays, an .npz or .npy file, or a model source.
        candidate: The side to check, in any of the same forms.
        data: The data to evaluate a model source on.
        backend: The engine of the sides that are files, or the framework whose tensors functions take. Or a pair with
            each side's or None, such as ``("onnx", "openvino")``.
        tolerance: The maximum scaled error, a dtype name, a ``Tolerance``, or a dict of these by field. The default
            depends on the precision of the two sides.
        fields: The fields to compare; or a dict that maps reference fields to candidate fields, or to None to skip
            them, while the remaining fields are paired as usual.
        equal_nan: Whether NaNs at the same position on both sides count as equal.
        check_inputs: Whether to fail if the two runs had different inputs.
        max_drop: A quality gate: for each named metric, the maximum drop (for a loss, the maximum rise). The comparison
            then requires these limits and the same samples and labels, instead of equal outputs.
        at_least: A gate too: for each named metric, the candidate's lowest value.
        by: A kept column or label, or a list of them to cross. A gate's limits then apply to each slice too.
        mask: The name of the input that is 1 at real positions and 0 at padding. Padding is not compared. By default
            ``attention_mask``, where its shape fits; False disables masking.
        check_float32: Whether to also compare two modules in float32 on a few samples, if either computes in lower
            precision. This finds faults that rounding hides.
        check_shapes: Whether to also try the smallest batch and a shorter length, if a model file has dynamic axes.
        **options: For evaluating a model source: ``metrics``, ``batch_size``, ``inputs``, ``labels``, ``keep``,
            ``outputs``, ``postprocess``, ``device``, ``allow_gaps``, ``progress``, ``preprocess``, ``classes``,
            ``limit``, ``batch_axis``, ``overlap``, ``generate`` and the candidate's ``model_group``. ``limit`` also
            truncates a stored side.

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
    limit = None if options.get("limit") is None else whole_number(options["limit"], "limit")
    given = {"reference": reference, "candidate": candidate}
    models = [role for role, side in given.items() if is_model_source(side)]
    backends = dict(zip(given, backends_of((reference, candidate), backend), strict=True))
    if models and data is None:
        raise DataError(f"The {models[0]} is a model, so it needs data to run on. Give data= or --data.")
    sides = {role: open_side(side, role) for role, side in given.items() if role not in models}
    falls, floors = checked_limits(max_drop, "max_drop"), checked_limits(at_least, "at_least")
    drops = {name: Limits(falls.get(name), floors.get(name)) for name in {**falls, **floors}}
    if by is not None and not drops:
        raise DataError("by= applies a gate's limits to each slice. Give max_drop= or at_least= too.")
    if drops and (tolerance is not None or not (fields is None or isinstance(fields, Mapping))):
        raise DataError(
            "In a gate the outputs are not compared, so there is no use for a tolerance or a list of fields. "
            "Give one of the two."
        )
    metrics = options["metrics"] = resolve_metrics(options.get("metrics"))
    if drops and len(models) == 2:  # So that a metric that does not fit fails on the first batch.
        named = [
            name for name in drops if name not in metrics and (not metrics or is_built_in_name(name.split(",")[0]))
        ]
        metrics.update({name: next(iter(resolve_metrics(name).values())) for name in named})
    if not models and (data is not None or (metrics and not drops)):
        raise DataError("Neither side is a model, so nothing is evaluated. Leave the data and the metrics out.")
    mask_name(mask)
    fields = fields if fields is None or isinstance(fields, (str, Mapping)) else list(fields)
    readings, jobs = readings_of(data, len(models) > 1), {}
    loading = {name: options.pop(name, None) for name in ("device", "generate")}
    loaded = {role: load_model(given[role], backend=backends[role], **loading) for role in models}
    peers = [loaded_of(model).callee for model in loaded.values()]
    alone, model_group = find_group(False, TIMEOUT), options.pop("model_group", None)
    for role in models:
        options["model_group"] = model_group if role == models[-1] else None
        job = evaluation_of(loaded[role], next(readings), alone, peers=peers, is_compared=True, **options)
        jobs[role] = dataclasses.replace(
            job, mask=mask if isinstance(mask, str) else None, with_extras=len(models) == 2 and not drops
        )
    are_modules = sum(as_module(job.model.callee) is not None for job in jobs.values()) == 2
    for role, job in jobs.items():
        # Two modules get the whole check in float32, and the reference tells what the padding affects.
        checks, probes = check_float32 and not are_modules and not drops, role == models[0] and mask is not False
        run = run_evaluation(
            dataclasses.replace(job, checks_float32=checks, probes_padding=probes),
            Destination(max_bytes=IN_MEMORY_BYTES),
        )
        sides[role] = Side(title_of(given[role], role, backends[role]), run)
    only = None if limit is None else sides[(models or ["reference"])[0]].run.index[:limit]
    criteria = Criteria(limits, fields, equal_nan, check_inputs, mask, drops, metrics, only, len(models) == 2, by=by)
    criteria = dataclasses.replace(criteria, on_device=statistics_beside(peers))
    can_rerun = len(models) == 2 or (models and not isinstance(data, Iterator))
    if can_rerun and not drops and all(job.stores_outputs for job in jobs.values()):
        live = LiveSides(
            sides, jobs, lambda own: {role: pick(next(readings), j.options, own) for role, j in jobs.items()}
        )
        result = check_models(live, criteria, check_float32, check_shapes, models).comparison
    else:
        result = (judge_stored if check_float32 else judge)(sides["reference"], sides["candidate"], criteria)
    speed = {role: sides[role].run.provenance["speed"] for role in given if "speed" in sides[role].run.provenance}
    locksteps = {role: own for role, job in jobs.items() if (own := job.model.callee.lockstep)}
    differing = [f"the {role}'s {text}" for role, own in locksteps.items() for text in own.differing.values()]
    return dataclasses.replace(result, speed=speed, problems=(*result.problems, *differing))
