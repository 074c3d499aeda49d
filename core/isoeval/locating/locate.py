"""``locate``."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from isoeval.comparison.sides import title_of
from isoeval.data.adapters import made_data
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.padding import mask_name, mask_of
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import check_arguments
from isoeval.errors import DataError, ModelError
from isoeval.evaluation.picking import first_steps, steps_at
from isoeval.locating.precision import Locator
from isoeval.locating.results import UNOBSERVED, Location
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import Model, loaded_of
from isoeval.recording.values import OutOfRoom
from isoeval.sizes import whole_number
from isoeval.tensors.axes import BatchAxis
from isoeval.tensors.batches import to_index
from isoeval.tensors.closeness import Tolerance, parse_tolerance
from isoeval.text import first_few

BATCH_SIZE = 8
SAMPLES = 256
# If a batch's tensors take more than this on the host, the batches are made smaller.
HOST_BYTES = 4 * 1024**3


def locate(
    reference_model: Any,
    candidate_model: Any,
    data: Any,
    *,
    pairs: Mapping[Any, Any] | None = None,
    samples: int | Iterable[int] = SAMPLES,
    tolerance: float | str | None = None,
    batch_size: int | None = None,
    inputs: Keys | Mapping[str, Key] | None = None,
    labels: Keys | bool | None = None,
    keep: Keys = (),
    device: object = None,
    preprocess: Preprocess | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    batch_axis: BatchAxis | None = None,
    mask: str | bool | None = None,
    check_float32: bool = True,
) -> Location:
    """Find the layers at which two models part, by running each layer of the candidate on the reference's input.

    It stops after the first batch that shows a fault, and changes neither model.

    Args:
        reference_model: A module of a framework, or a source of one.
        candidate_model: Likewise, in any framework.
        data: Anything that ``evaluate`` takes.
        pairs: From paths in the reference to paths in the candidate, where they do not pair by themselves.
            ``*`` is any one part of a path, and None leaves a layer out. A map from ``copy_weights`` will do.
        samples: The most samples to run, or the positions of those to run, such as the worst of a comparison.
        tolerance: The relative L2 error that a layer may have, if that is more than its dtype's default.
        batch_size: Every layer's input and output are held for one batch. By default 8, or fewer past 4 GiB.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        keep: Columns that are no inputs.
        device: Where to run both.
        preprocess: As for ``evaluate``.
        classes: As for ``evaluate``.
        limit: Look only at the first so many samples.
        batch_axis: As for ``evaluate``.
        mask: As for ``compare``.
        check_float32: Whether the layers are compared in float32 if a model computes in less.

    >>> import numpy as np, paddle, torch, isoeval
    >>> original = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    >>> port = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.GELU(approximate=True))
    >>> isoeval.copy_weights(original, port)
    >>> found = locate(original, port, np.ones((2, 4), "float32"))
    >>> found.first, found.findings[0].causes
    ('1', ('approximation none vs tanh',))
    """
    min_tolerance = 0.0 if tolerance is None else parse_tolerance(tolerance)
    if isinstance(min_tolerance, Tolerance):
        raise DataError("locate measures a relative error. Give tolerance= as a number or a dtype's name.")
    models = [load_model(source, device=device) for source in (reference_model, candidate_model)]
    reference = _callee_of(models[0], "reference")
    locator = Locator([reference, _callee_of(models[1], "candidate")], pairs or {}, min_tolerance, check_float32)
    options = DataOptions.of(
        reference,
        inputs=inputs,
        labels=labels,
        keep=keep,
        limit=limit,
        batch_axis=batch_axis,
        preprocess=preprocess,
        classes=classes,
        allow_gaps=True,
    )
    size = BATCH_SIZE if batch_size is None else whole_number(batch_size, "batch_size")
    data, picks = made_data(data), to_index(list(samples)).tolist() if isinstance(samples, Iterable) else None
    count, layers, is_masked = 0, [], False
    while True:
        options = dataclasses.replace(options, default_batch_size=size)
        picked = (
            first_steps(data, options, whole_number(samples, "samples"))
            if picks is None
            else steps_at(data, options, picks)
        )
        can_shrink = batch_size is None and size > 1 and not picked.is_stream
        with suppress(OutOfRoom):
            for step in picked.steps:
                if not count and reference.signature is not None:
                    check_arguments(step, reference.signature)
                real = mask_of(step, mask_name(mask), isinstance(mask, str))
                real = None if real is None or real.all() else real
                layers = locator.run(
                    step, real, HOST_BYTES if can_shrink and not count and len(step.indices) > 1 else math.inf
                )
                count, is_masked = count + len(step.indices), is_masked or real is not None
                if not all(layer.passed for layer in layers):
                    break
            break
        size = max(size // 4, 1)
    if (paired := locator.search.pairs) is None:
        raise DataError("The data is empty: it has no samples. Check its source; an iterator can be used only once.")
    notes = [*locator.notes, *[f"only the positions that {mask_name(mask)!r} marks were compared"] * is_masked]
    if all(layer.passed for layer in layers) and (unseen := locator.search.unobserved()):
        notes.append(f"{UNOBSERVED}: {first_few(unseen, len(unseen), 4)}")
    return Location(
        reference=title_of(reference_model, "reference"),
        candidate=title_of(candidate_model, "candidate"),
        samples=count,
        layers=tuple(layers),
        only_reference=tuple(paired.unpaired(0)),
        only_candidate=tuple(paired.unpaired(1)),
        output_error=locator.output_error,
        float32_error=locator.float32_error,
        notes=tuple(notes),
    )


def _callee_of(model: Model, role: str) -> LiveCallee:
    callee = loaded_of(model).callee
    if not isinstance(callee, LiveCallee) or callee.module is None:
        raise ModelError(
            f"The {role} {model.name!r} has no layers to look into. locate takes modules, such as a torch.nn.Module "
            "or a paddle.nn.Layer. For a function or a model file, use compare."
        )
    return callee
