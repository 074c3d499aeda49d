"""``locate``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from isoeval.comparison.locating.results import Location
from isoeval.comparison.locating.search import Search
from isoeval.comparison.sides import title_of
from isoeval.errors import DataError, ModelError
from isoeval.evaluation.outputs import OutputNamer
from isoeval.evaluation.roles import Key, Keys, Roles
from isoeval.evaluation.sources import Stream, open_source
from isoeval.evaluation.steps import Step, Stepper
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import Model
from isoeval.sizes import whole_number
from isoeval.tensors.batches import to_index
from isoeval.tensors.closeness import Tolerance, parse_tolerance

BATCH_SIZE = 8
SAMPLES = 256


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
        batch_size: 8 by default, since every layer's input and output are held for one batch.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        keep: Columns that are no inputs.
        device: Where to run both.

    >>> import numpy as np, paddle, torch, isoeval
    >>> original = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    >>> port = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.GELU(approximate=True))
    >>> isoeval.copy_weights(original, port)
    >>> found = locate(original, port, np.ones((2, 4), "float32"))
    >>> found.first, found.findings[0].causes
    ('1', ('approximation none vs tanh',))
    """
    least = 0.0 if tolerance is None else parse_tolerance(tolerance)
    if isinstance(least, Tolerance):
        raise DataError("locate measures a relative error. Give tolerance= as a number or a dtype's name.")
    models = [load_model(source, device=device) for source in (reference_model, candidate_model)]
    search = Search(_callee_of(models[0], "reference"), _callee_of(models[1], "candidate"), pairs or {}, least)
    roles = Roles.of(inputs, labels, keep, models[0]._callee.signature)
    count, layers = 0, []
    for step in _steps(models[0], data, roles, samples, batch_size):
        count, layers = count + len(step.indices), search.run(step)
        if not all(layer.passed for layer in layers):
            break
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
    callee = model._callee
    if not isinstance(callee, LiveCallee) or callee.module is None:
        raise ModelError(
            f"The {role} {model.name!r} has no layers to look into. locate takes modules, such as a torch.nn.Module "
            "or a paddle.nn.Layer. For a function or a model file, use compare."
        )
    return callee


def _steps(model: Model, data: Any, roles: Roles, samples: Any, batch_size: int | None) -> Iterator[Step]:
    size = BATCH_SIZE if batch_size is None else whole_number(batch_size, "batch_size")
    source, stepper = open_source(data, None, roles, 1), Stepper(model, roles, OutputNamer(None, False), None)
    most = None if isinstance(samples, Iterable) else whole_number(samples, "samples")
    if isinstance(source, Stream):
        if most is None:
            raise DataError("An iterable's samples cannot be picked. Give samples= as a number, or give a data set.")
        for step in filter(None, map(stepper.prepare, source.batches())):
            yield step
            if (most := most - len(step.indices)) <= 0:
                return
        return
    positions = list(source.positions[:most]) if most else to_index(list(samples), source.length).tolist()
    picked = [[position] for position in positions]
    plan = [positions[start : start + size] for start in range(0, len(positions), size)] if most else picked
    for step in filter(None, map(stepper.prepare, source.load(plan))):
        stepper.check_inputs(step)
        yield step
