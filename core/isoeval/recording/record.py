"""``record``: saving a model's intermediate values on one batch, for ``locate`` to use later."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, ModelError
from isoeval.base.paths import PathLike
from isoeval.base.sizes import whole_number
from isoeval.comparison.sides import title_of
from isoeval.data.adapters import made_data
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.padding import mask_name, with_masks
from isoeval.data.roles import Key, Keys
from isoeval.data.schema import Step, check_arguments
from isoeval.data.sources import EMPTY_DATA
from isoeval.data.steps import padding_of
from isoeval.evaluation.picking import first_steps
from isoeval.models.loading import load_model
from isoeval.recording import folders
from isoeval.recording.batches import on_rows_that_fit
from isoeval.recording.graphs import Graph
from isoeval.recording.sides import Running
from isoeval.recording.values import OutOfRoom
from isoeval.store.files import open_folder
from isoeval.tensors.axes import BatchAxis

SAMPLES = 4


def record(
    model: Any,
    data: Any,
    *,
    out: PathLike,
    backend: str | None = None,
    weights: bool = False,
    samples: int = SAMPLES,
    inputs: Keys | Mapping[str, Key] | None = None,
    labels: Keys | bool | None = None,
    keep: Keys = (),
    device: object = None,
    preprocess: Preprocess | None = None,
    classes: Classes | None = None,
    batch_axis: BatchAxis | None = None,
    mask: str | bool | None = None,
) -> Path | str:
    """Run a model on one batch and save what ``locate`` needs, for use where the model's framework is not installed.

    Args:
        model: A module, a model file, or a source of one.
        data: Anything that ``evaluate`` accepts.
        out: A new or empty folder.
        backend: A file's engine.
        weights: Whether to also store a module's weights, so that ``copy_weights`` can read them.
        samples: The maximum batch size. It is reduced if the recorded values would exceed 4 GiB.
        inputs: As for ``evaluate``.
        labels: As for ``evaluate``.
        keep: Columns that are not model inputs.
        device: The device to run the model on.
        preprocess: As for ``evaluate``.
        classes: As for ``evaluate``.
        batch_axis: As for ``evaluate``.
        mask: As for ``compare``.

    Returns:
        The folder.

    >>> import numpy as np, tempfile, torch, isoeval
    >>> model = torch.nn.Linear(4, 2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     isoeval.locate(record(model, np.ones((4, 4), "float32"), out=folder), model).passed
    True
    """
    folder, size = open_folder(out, "out", sync=False), whole_number(samples, "samples")
    folders.check_empty(folder)
    side = Running(load_model(model, backend=backend, device=device), "model")
    if side.callee.lockstep is not None:
        raise ModelError("A sharded model cannot be recorded. Record the unsharded one, and locate against that.")
    if weights and not side.layers:
        raise ModelError("Only a module's weights can be recorded. For a model file, leave weights out.")
    about = {
        "model": title_of(model, "model"),
        "backend": side.callee.backend.name,
        "versions": side.callee.backend.versions,
        "parameters": [spec.name for spec in side.inputs],
        "shows_operations": side.shows_operations,
    }

    options = DataOptions.of(
        side.callee,
        inputs=inputs,
        labels=labels,
        keep=keep,
        batch_axis=batch_axis,
        preprocess=preprocess,
        classes=classes,
        allow_gaps=True,
    )
    picked = first_steps(made_data(data), dataclasses.replace(options, default_batch_size=size), size)
    if (step := next(with_masks(picked.steps, mask_name(mask), isinstance(mask, str), None), None)) is None:
        raise DataError(EMPTY_DATA)
    if side.callee.signature is not None:
        check_arguments(step, side.callee.signature)

    def trace(batch: Step, free_bytes: float) -> tuple[Step, Graph]:
        try:
            return batch, side.graph(batch.args, batch.kwargs, {}, folders.MAX_BYTES)
        except OutOfRoom:
            if free_bytes < math.inf:
                raise
            raise DataError(
                f"The values of a batch of {len(batch.indices)} take more than {folders.MAX_BYTES // 1024**3} GiB, "
                "the limit of a recording. Give a smaller batch, or smaller inputs."
            ) from None

    step, graph = on_rows_that_fit(trace, step, np.arange(len(step.indices)), options, side.sizes)
    folders.save(
        folder, about, step, padding_of(step), side.result(step.args, step.kwargs), graph, side.layers, weights
    )
    return folder.path
