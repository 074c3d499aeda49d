"""``locate``."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from isoeval.comparison.sides import title_of
from isoeval.data.adapters import made_data, open_source
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import Step, check_arguments, is_empty, settle_schema
from isoeval.data.sources import EvenBatches, Stream, peek
from isoeval.errors import DataError, ModelError
from isoeval.evaluation.sharding import take_first
from isoeval.locating.results import Location
from isoeval.locating.search import Search
from isoeval.locating.values import OutOfRoom
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import Model, loaded_of
from isoeval.sizes import whole_number
from isoeval.tensors.axes import BatchAxis
from isoeval.tensors.batches import to_index
from isoeval.tensors.closeness import Tolerance, parse_tolerance

BATCH_SIZE = 8
SAMPLES = 256
# If a batch's tensors take more than this on the host, the batches are made smaller.
HOST_BYTES = 4 * 1024**3


def locate(
    reference_model: Any,
    candidate_model: Any,
    data: Any,
    *,
    pairs: Mapping[str, str | None] | None = None,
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
) -> Location:
    """Find the layers at which two models part, by running each layer of the candidate on the reference's input.

    It stops after the first batch that shows a fault, and changes neither model.

    Args:
        reference_model: A module of a framework, or a source of one.
        candidate_model: Likewise, in any framework.
        data: Anything that ``evaluate`` takes.
        pairs: From paths in the reference to paths in the candidate, where they do not pair by themselves.
            ``*`` is any one part of a path, and None leaves a layer out.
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
    search = Search(reference, _callee_of(models[1], "candidate"), pairs or {}, min_tolerance)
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
    data, samples = made_data(data), list(samples) if isinstance(samples, Iterable) else samples
    count, layers = 0, []
    while not count:
        with suppress(OutOfRoom):
            for step, can_shrink in _steps(data, options, samples, size):
                if not count and reference.signature is not None:
                    check_arguments(step, reference.signature)
                is_bound = can_shrink and batch_size is None and not count and len(step.indices) > 1
                layers = search.run(step, HOST_BYTES if is_bound else math.inf)
                count += len(step.indices)
                if not all(layer.passed for layer in layers):
                    break
            break
        size = max(size // 4, 1)
    if search.pairs is None:
        raise DataError("The data is empty: it has no samples. Check its source; an iterator can be used only once.")
    return Location(
        reference=title_of(reference_model, "reference"),
        candidate=title_of(candidate_model, "candidate"),
        samples=count,
        layers=tuple(layers),
        only_reference=tuple(search.pairs.unpaired(0)),
        only_candidate=tuple(search.pairs.unpaired(1)),
        output_error=search.output_error,
    )


def _callee_of(model: Model, role: str) -> LiveCallee:
    callee = loaded_of(model).callee
    if not isinstance(callee, LiveCallee) or callee.module is None:
        raise ModelError(
            f"The {role} {model.name!r} has no layers to look into. locate takes modules, such as a torch.nn.Module "
            "or a paddle.nn.Layer. For a function or a model file, use compare."
        )
    return callee


def _steps(data: Any, options: DataOptions, samples: Any, batch_size: int) -> Iterator[tuple[Step, bool]]:
    """Return the first half of the evaluation's pipeline, for the first ``samples`` or for those at some positions.

    Each step comes with whether a smaller ``batch_size`` would make it smaller.
    """
    picks = to_index(list(samples)).tolist() if isinstance(samples, Iterable) else None
    limit = None if picks is not None else min(whole_number(samples, "samples"), options.limit or sys.maxsize)
    source = open_source(data, dataclasses.replace(options, limit=limit, default_batch_size=batch_size))
    if isinstance(source, Stream):
        if picks is not None:
            raise DataError("An iterable's samples cannot be picked. Give samples= as a number, or give a data set.")
        batches = source.batches
    elif picks is None:
        batches = source.load(dataclasses.replace(source, batch_size=batch_size).plan(limit))
    else:
        batches = source.load(EvenBatches(to_index(picks, source.length).tolist(), 1))
    head, batches = peek(batch for batch in batches if not is_empty(batch))
    steps = settle_schema(next(iter(head), None), source, options).split(batches)
    steps = take_first(steps, limit) if isinstance(source, Stream) else steps
    return ((step, batch_size > 1 and not isinstance(source, Stream)) for step in steps)


def positions_of(indices: Sequence[int], model: Any, data: Any, **arguments: Any) -> list[int]:
    """Return where in the data some samples are, which is their index unless the data has an index column."""
    options = DataOptions.of(loaded_of(load_model(model)).callee, allow_gaps=True, **arguments)
    source = open_source(data, options)
    if isinstance(source, Stream):
        return list(indices)
    head, batches = peek(batch for batch in source.load(source.plan(options.limit)) if not is_empty(batch))
    schema = settle_schema(next(iter(head), None), source, options)
    found: dict[int, int] = {}
    if not schema.has_index:
        return list(indices)
    for step in schema.split(batches):
        found.update(
            pair for pair in zip(step.indices.tolist(), step.positions.tolist(), strict=True) if pair[0] in indices
        )
        if len(found) == len(set(indices)):
            break
    return [found[index] for index in indices if index in found]
