"""``compare_training``: checking that two models train the same way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.closeness import coarsest, is_low
from isoeval.base.errors import DataError, ModelError
from isoeval.base.host import Array, dtype_name, is_float
from isoeval.base.sizes import whole_number
from isoeval.base.trees import flatten, rebuild
from isoeval.comparison.batches import compare_in_float32, compare_results, error_of
from isoeval.comparison.criteria import Criteria
from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import title_of
from isoeval.data.adapters import made_data
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.padding import DEFAULT_MASK, mask_of
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import Step, check_arguments
from isoeval.data.sources import EMPTY_DATA
from isoeval.evaluation.picking import first_steps
from isoeval.locating.backward import Backward, how_it_differs
from isoeval.locating.matching import error_between
from isoeval.locating.results import TrainingComparison, TrainingFinding
from isoeval.locating.updates import Stepper, update_faults
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import loaded_of
from isoeval.models.precision import stated_precision, without_tf32
from isoeval.plugins.registry import owner_of
from isoeval.recording.values import arrays_in
from isoeval.recording.watching import arguments_for
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.leaves import host_array

_BATCH_SIZE = 8


def compare_training(
    reference: Any,
    candidate: Any,
    data: Any,
    *,
    loss: Sequence[Callable[..., Any]],
    optimizer: Sequence[Any],
    steps: int = 3,
    pairs: Mapping[Any, Any] | None = None,
    batch_size: int | None = None,
    inputs: Keys | Mapping[str, Key] | None = None,
    labels: Keys | bool | None = None,
    preprocess: Preprocess | None = None,
) -> TrainingComparison:
    """Train copies of two models side by side, and report whether the loss, backward pass or optimizer differs.

    Dropout is disabled. Each stage of the candidate receives the same inputs as the reference's, so a fault appears in
    only one stage.

    Args:
        reference: A torch or Paddle module, or a source of one.
        candidate: The model to check, in the same forms, with the same weights.
        data: Anything that ``evaluate`` accepts. Each step uses the next batch, restarting when the data runs out.
        loss: A function for each model, called as ``loss(outputs, labels)``, or without labels if there are none.
        optimizer: For each model, an optimizer or a function that creates one from a list of parameters.
        steps: The number of steps.
        pairs: As for ``locate``.
        batch_size: By default 8.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        preprocess: As for ``evaluate``.

    >>> import numpy as np, paddle, torch, isoeval
    >>> original, port = torch.nn.Linear(4, 2), paddle.nn.Linear(4, 2)
    >>> isoeval.copy_weights(original, port)
    >>> data = np.ones((8, 4), "float32"), np.zeros((8, 2), "float32")
    >>> losses = torch.nn.MSELoss(), paddle.nn.MSELoss()
    >>> optimizers = torch.optim.RMSprop, lambda parameters: paddle.optimizer.RMSProp(0.01, parameters=parameters)
    >>> compare_training(original, port, data, loss=losses, optimizer=optimizers).findings[0].stage
    'optimizer'
    """
    for name, pair in {"loss": loss, "optimizer": optimizer}.items():
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise DataError(f"{name}= takes a pair: the reference's, then the candidate's.")
    count = whole_number(steps, "steps")
    sides = zip((reference, candidate), loss, optimizer, ("reference", "candidate"), strict=True)
    copies = [_copy(*side) for side in sides]
    callees, steppers = [callee for callee, _ in copies], [stepper for _, stepper in copies]
    size = _BATCH_SIZE if batch_size is None else whole_number(batch_size, "batch_size")
    options = DataOptions.of(callees[0], inputs=inputs, labels=labels, preprocess=preprocess, batch_size=size)
    backward = Backward(callees, pairs or {}, 0.0)
    with without_tf32(callees):
        losses, findings = _train(callees, backward, loss, steppers, _steps(data, options, count, size, callees[0]))
    return TrainingComparison(
        reference=title_of(reference, "reference"),
        candidate=title_of(candidate, "candidate"),
        losses=tuple(losses),
        findings=tuple(findings),
        notes=tuple(backward.notes()),
    )


def _train(
    callees: Sequence[LiveCallee],
    backward: Backward,
    loss: Sequence[Callable[..., Any]],
    steppers: Sequence[Stepper],
    steps: Iterator[Step],
) -> tuple[list[tuple[float, float]], list[TrainingFinding]]:
    """Take the steps. Return both losses at each, and the first findings of each stage."""
    losses: list[tuple[float, float]] = []
    findings: dict[str, list[TrainingFinding]] = {}
    for number, step in enumerate(steps, 1):
        mask = mask_of(step, DEFAULT_MASK, is_stated=False)
        mask = None if mask is None or mask.all() else mask
        results = backward.results(step)
        if not (outputs := _compare_outputs(callees, results, step, mask)):
            stage, error = "forward", error_of(outputs)
            cause = next(iter(outputs.problems), f"the outputs have the error {error:.1e}: use locate")
            # A weight without a partner is trained on its own gradient, and cannot be made equal again.
            has_drifted = number > 1 and bool(backward.unpaired_weights())
            if has_drifted:
                stage, cause = "backward", "the weights without a partner have drifted apart"
            if not (has_drifted and findings):
                findings[stage] = [TrainingFinding(stage, number, "", error, (cause,))]
            break
        values, seeds = zip(*map(_loss_of, callees, loss, results, [step] * 2), strict=True)
        losses.append((values[0], values[1]))
        backward.tap(step, mask)
        faults = backward.run(seeds[0])
        found: dict[str, list[tuple[str, float | None, list[str]]]] = {
            "loss": _loss_faults(values, seeds, backward.tolerance),
            "backward": [(path, *fault) for path, fault in faults.items()],
            "optimizer": update_faults(backward, steppers),
            "settings": [(path, None, causes) for path, causes in backward.settings().items()],
        }
        for stage, own in found.items():
            if own and stage not in findings:
                findings[stage] = [TrainingFinding(stage, number, p, error, tuple(causes)) for p, error, causes in own]
    return losses, list(itertools.chain(*findings.values()))


def _compare_outputs(
    callees: Sequence[LiveCallee], results: Sequence[Any], step: Step, mask: Array | None
) -> Comparison:
    """Compare the forward passes. Where they compute in low precision, compare them in float32 too."""
    criteria = Criteria(precision=coarsest(*map(stated_precision, callees)))
    found = compare_results(results[0], results[1], mask, criteria)
    if not found or not is_low(str(criteria.precision)):
        return found
    exact = compare_in_float32(
        found, callees, [arguments_for(own, callees[0], step) for own in callees], mask, criteria
    )
    return exact if exact.float32 is None or exact.float32.passed else exact.float32


def _copy(source: Any, loss: Any, optimizer: Any, role: str) -> tuple[LiveCallee, Stepper]:
    callee = loaded_of(load_model(source)).callee
    if not isinstance(callee, LiveCallee) or callee.module is None or callee.module is not callee.source:
        raise ModelError(f"The {role} is no module. Give a torch.nn.Module or a paddle.nn.Layer.")
    if not callable(optimizer) and not hasattr(optimizer, "step"):
        raise DataError(f"The {role}'s optimizer is {optimizer!r}. Give an optimizer, or a function that makes one.")
    for name, part in {"loss": loss, "optimizer": optimizer}.items():
        if (owner := owner_of(part)) is not None and owner.name not in (callee.backend.name, "numpy"):
            raise DataError(f"The {role}'s {name} is {owner.name}'s, and its model is not. Give the reference's first.")
    module, step = callee.backend.gradients.trainer(callee.module, optimizer)
    twin = loaded_of(load_model(module)).callee
    assert isinstance(twin, LiveCallee)
    return twin, step


def _steps(data: Any, options: DataOptions, count: int, size: int, callee: LiveCallee) -> Iterator[Step]:
    steps = first_steps(made_data(data), options, count * max(size, 4096)).steps
    if (first := next(steps, None)) is None:
        raise DataError(EMPTY_DATA)
    if callee.signature is not None:
        check_arguments(first, callee.signature)
    return itertools.islice(itertools.cycle(itertools.chain([first], steps)), count)


def _loss_of(callee: LiveCallee, loss: Callable[..., Any], result: Any, step: Step) -> tuple[float, dict[int, Array]]:
    """Return a loss, and its gradient for each leaf of a model's result."""
    backend, (leaves, structure) = callee.backend, flatten(result)
    places = [place for place, array in arrays_in(result) if is_float(dtype_name(array.dtype))]
    columns = step.sections.get("labels", {})
    labels = {name: convert_leaf(np.array(own.values), backend, callee.device) for name, own in columns.items()}
    if any(own.shapes is not None for own in columns.values()):
        raise DataError("compare_training takes labels that are arrays of one shape. Pad or encode them first.")
    values = []

    def function(module: Any, given: Sequence[Any]) -> list[Any]:
        own = dict(zip(places, given, strict=True))
        outputs = rebuild(structure, [own.get(place, leaf) for place, leaf in enumerate(leaves)])
        value = loss(outputs, *([labels] if len(labels) > 1 else labels.values()))
        if (array := host_array(value)) is None or array.size != 1:
            raise DataError("A loss must return one number, as a tensor of its framework. Take its mean or sum.")
        values.append(float(array.reshape(-1)[0]))
        return [value.sum()]

    with callee.session():
        one = convert_leaf(np.ones((), "float32"), backend, callee.device)
        found = backend.gradients.backward(callee.module, function, [leaves[place] for place in places], [], [one])
    return values[0], {place: np.asarray(gradient) for place, gradient in zip(places, found, strict=True)}


def _loss_faults(
    values: Sequence[float], seeds: Sequence[Mapping[int, Array]], tolerance: float
) -> list[tuple[str, float | None, list[str]]]:
    ours, theirs = ([np.atleast_1d(own).astype(np.float64) for own in side.values() if own.any()] for side in seeds)
    error = abs(values[1] - values[0]) / max(abs(values[0]), 1e-3)
    causes = [] if error <= tolerance / 10 else [f"the loss is {values[0]:.6g} vs {values[1]:.6g} on equal outputs"]
    for a, b in itertools.zip_longest(ours, theirs, fillvalue=np.zeros(1)):
        if (a.shape == b.shape or not a.any() or not b.any()) and (
            gap := error_between(a, b) if a.shape == b.shape else math.inf
        ) > tolerance:
            error = max(error, gap)
            causes.append(f"its gradient {how_it_differs(a, b)}")
    return [("", error, causes)] if causes else []
