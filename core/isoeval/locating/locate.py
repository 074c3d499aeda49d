"""``locate``: the entry point, which loads both models and chooses how to search for the faulty layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from isoeval.base.closeness import Tolerance, parse_tolerance
from isoeval.base.errors import DataError, ModelError
from isoeval.base.host import Array
from isoeval.base.sizes import whole_number
from isoeval.base.trees import flatten
from isoeval.comparison.sides import title_of
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.padding import mask_name
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import Step
from isoeval.locating.by_value import Side, ValueSearch
from isoeval.locating.gradient_search import GradientSearch
from isoeval.locating.precision import Locator
from isoeval.locating.results import Location
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.recording.batches import Batches
from isoeval.recording.folders import Recording, is_recording
from isoeval.recording.sides import Running
from isoeval.tensors.axes import BatchAxis
from isoeval.tensors.fingerprint import fingerprint

BATCH_SIZE = 8
SAMPLES = 256


def locate(
    reference_model: Any,
    candidate_model: Any,
    data: Any = None,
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
    backward: bool = False,
) -> Location:
    """Find the layers and operations at which two models diverge.

    Each candidate layer is run on the reference's input. The search stops after the first batch that shows a fault, and
    modifies neither model.

    Args:
        reference_model: A framework module, an ONNX or ``.pt2`` file, a recording's folder, or a source of one.
        candidate_model: The model to check, in any of the same forms and in any framework.
        data: Anything that ``evaluate`` accepts. Not needed with a recording, which includes its inputs.
        pairs: A map from reference paths to candidate paths, for layers that are not paired automatically. ``*``
            matches one path component, and None skips a layer. A map returned by ``copy_weights`` also works.
        samples: The maximum number of samples to run, or their positions, such as those of a comparison's worst
            samples.
        tolerance: The relative L2 error allowed per layer, if that is more than the default for its dtype.
        batch_size: By default 8, or fewer if needed to fit in 4 GiB, since every layer's input and output are kept for
            one batch.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        keep: Columns that are not model inputs.
        device: The device to run both models on.
        preprocess: As for ``evaluate``.
        classes: As for ``evaluate``.
        limit: Use only the first ``limit`` samples.
        batch_axis: As for ``evaluate``.
        mask: As for ``compare``.
        check_float32: Whether to compare the layers in float32 if a model computes in lower precision.
        backward: Whether to also compare two modules' gradients and training settings.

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
    sources = {"reference": reference_model, "candidate": candidate_model}
    sides: list[Side] = [
        Recording(source) if is_recording(source) else Running(load_model(source, device=device), role)
        for role, source in sources.items()
    ]
    found = Location(title_of(reference_model, "reference"), title_of(candidate_model, "candidate"), 0, (), (), (), 0.0)
    callees = [side.callee for side in sides if isinstance(side, Running) and isinstance(side.callee, LiveCallee)]
    if len(callees) < 2 and pairs:
        raise DataError("A model file or a recording is paired by its values. Leave pairs= out.")
    if len(callees) < 2 and backward:
        raise ModelError("A model file or a recording has no backward pass. Give two modules, or leave backward out.")
    if recordings := [side for side in sides if isinstance(side, Recording)]:
        return _with_recording(found, sides, recordings, min_tolerance, data is not None)
    if data is None:
        raise DataError("Both models have to be run. Give data, or --data; only a recording brings its own.")
    running = [side for side in sides if isinstance(side, Running)]
    options = DataOptions.of(
        running[0].callee,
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
    sizes = min((side.sizes for side in running if side.sizes), key=len, default=None)
    batches = Batches(running[0].callee, data, options, samples, size, batch_size is not None, mask, sizes)
    search = (
        Locator(callees, pairs or {}, min_tolerance, check_float32)
        if len(callees) == 2
        else ValueSearch(sides, running[0], min_tolerance)
    )
    gradients = GradientSearch(callees, pairs or {}, min_tolerance) if backward else None

    def look(step: Step, real: Array | None, room: float) -> bool:
        return search.look(step, real, room) and (gradients is None or gradients.look(step, real))

    count, is_masked = batches.feed(look)
    found = search.completed(dataclasses.replace(found, samples=count))
    found = found if gradients is None else gradients.completed(found)
    note = f"only the positions that {mask_name(mask)!r} marks were compared"
    return dataclasses.replace(found, notes=(*found.notes, note)) if is_masked else found


def _with_recording(
    found: Location, sides: list[Side], recordings: list[Recording], tolerance: float | str, has_data: bool
) -> Location:
    step, mask = recordings[0].batch
    if len(recordings) == 2 and _inputs_of(recordings[0]) != _inputs_of(recordings[1]):
        raise DataError("The two recordings were made on different inputs. Record both on the same data and samples.")
    if any(side.sizes and len(step.indices) not in side.sizes for side in sides):
        sizes = next(side.sizes for side in sides if side.sizes)
        raise DataError(
            f"The recording has {len(step.indices)} samples, which the file does not take. Record {sizes[0]}."
        )
    search = ValueSearch(sides, recordings[0], tolerance)
    search.notes += ["the recording's own inputs were used, and not the data"] * has_data
    search.notes += ["only the positions that the recording's mask marks were compared"] * (mask is not None)
    search.look(step, mask, math.inf)
    return search.completed(dataclasses.replace(found, samples=len(step.indices)))


def _inputs_of(recording: Recording) -> list[str]:
    step = recording.batch[0]
    return sorted(map(fingerprint, flatten((step.args, step.kwargs))[0]))
