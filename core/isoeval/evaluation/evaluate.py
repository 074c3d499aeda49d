"""``evaluate``: run a model over data, and return the outputs and metrics as a ``Run``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

from isoeval.base.errors import DataError
from isoeval.base.paths import PathLike
from isoeval.base.protocols import Writer
from isoeval.data.classes import Classes
from isoeval.data.options import DataOptions, Preprocess
from isoeval.data.roles import Key, Keys
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.outputs import Choice, chosen_outputs
from isoeval.evaluation.pipeline import run_evaluation
from isoeval.evaluation.resuming import UNCHECKED
from isoeval.evaluation.run import Run
from isoeval.evaluation.storing import Destination
from isoeval.metrics.definitions import Metrics, resolve_metrics
from isoeval.models.loading import Generate, load_model
from isoeval.models.model import loaded_of
from isoeval.models.spreading import in_lockstep
from isoeval.plugins.backend import Backend
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT, Group
from isoeval.store.files import open_folder
from isoeval.store.manifest import check_free
from isoeval.store.shard_files import checked_format
from isoeval.tensors.axes import BatchAxis


def evaluate(
    model: Any,
    data: Any,
    *,
    out: PathLike | None = None,
    metrics: Metrics = (),
    batch_size: int | None = None,
    inputs: Keys | Mapping[str, Key] | None = None,
    labels: Keys | bool | None = None,
    keep: Keys = (),
    outputs: Choice | bool | None = None,
    postprocess: Callable[[Any, Any], Any] | None = None,
    backend: str | Backend | None = None,
    device: object = None,
    group: Any = None,
    timeout: float = TIMEOUT,
    format: str = "npz",
    writer: Writer | None = None,
    resume: bool | Literal["unchecked"] = False,
    allow_gaps: bool = False,
    progress: bool | None = None,
    preprocess: Preprocess | None = None,
    classes: Classes | None = None,
    limit: int | None = None,
    batch_axis: BatchAxis | None = None,
    overlap: bool | None = None,
    generate: Generate = None,
    model_group: Any = None,
) -> Run:
    """Run a model over data in inference mode, and return every sample's outputs and the metrics.

    Args:
        model: Anything that ``load_model`` takes.
        data: An array, a dict or pair of arrays, a table, an .npz, .npy, .csv, .tsv, .jsonl or .parquet file, a folder
            of images, a dataset, a loader, an iterable of batches, or a ``"file.py:name"`` that gives one of these.
        out: A new or empty folder to stream the run to. Without it the run is kept in memory.
        metrics: Names, functions, metric objects or ``Metric`` objects, or a dict of them by name.
        batch_size: By default a loader's own, else 32.
        inputs: The columns that go to the model, or a dict from its parameters to columns.
        labels: The column or columns with the labels, or False if there are none.
        keep: Columns to store as ``keep/<name>``, such as file names.
        outputs: The outputs to store, or a dict from new names to outputs. With False none is stored, only
            each sample's contribution to the built-in metrics.
        postprocess: ``postprocess(outputs, batch)`` returns what to store, for example without padding.
        backend: The framework whose tensors a plain function takes.
        device: Where to run. The user's module is not moved.
        group: A process group. None finds the one that the program has initialised, and False disables it.
            Every rank makes the same call, evaluates its share of the batches, and gets the whole run.
        timeout: The seconds to wait for another rank.
        format: The format of the shards in ``out``: ``"npz"`` or ``"parquet"``.
        writer: A ``Writer`` that also gets every batch that is computed. It is flushed at the end, and left open.
        resume: Whether to resume the run in ``out``, and compute only the missing samples. Some stored ones are
            computed again, to check the model. ``"unchecked"`` leaves that out, for a model that samples.
        allow_gaps: Whether samples may be missing: skipped by an ``index`` column, or dropped by a collate function.
        progress: Whether to show progress on standard error. By default only on a terminal.
        preprocess: A function, or its ``"file.py:name"``, from a batch's input columns to the model's inputs.
        classes: The names of the classes in the order of the scores, for labels that are text: a list, a string with
            commas, or a file with one on each line.
        limit: Evaluate only the first ``limit`` samples.
        batch_axis: The batch axis of the inputs and outputs, or a dict from their names to axes.
        overlap: With True, your dataset, iterable and ``preprocess`` may run ahead on another thread, and copies to
            and from a GPU do not block. By default only isoeval's own readers run ahead, and with False nothing does.
        generate: True or the options of generation, for a Hub model or a server. The output is then ``text``.
        model_group: For a model that communicates by its own code, the process group of the ranks that work on one
            batch together. FSDP2 and DTensor need none.

    >>> import numpy as np
    >>> data = {"x": np.array([[0.0, 1.0], [2.0, 1.0]]), "labels": np.array([1, 1])}
    >>> run = evaluate(lambda x: 2 * x, data, metrics=["accuracy"])
    >>> run.metrics, list(run.fields)
    ({'accuracy': 0.5}, ['outputs/output', 'labels/labels'])
    """
    ranks = find_group(group, timeout)
    with ranks.guard():
        folder = None if out is None else open_folder(out, "out")
        if isinstance(resume, str) and resume != UNCHECKED:
            raise DataError(f"resume must be True, False or {UNCHECKED!r}, not {resume!r}.")
        if folder is None and (resume or format != "npz"):
            raise DataError(f"{'resume' if resume else 'format'}= is about a folder. Give out= too.")
        if folder is not None and ranks.rank == 0 and not resume:
            check_free(folder)
        if writer is not None and not callable(getattr(writer, "write", None)):
            raise DataError(f"writer= takes a Writer, not a {type(writer).__qualname__}. For a folder, use out=.")
        checked_format(format)
        job = evaluation_of(
            model,
            data,
            ranks,
            metrics=metrics,
            outputs=outputs,
            postprocess=postprocess,
            backend=backend,
            device=device,
            progress=progress,
            overlap=overlap,
            generate=generate,
            model_group=model_group,
            inputs=inputs,
            labels=labels,
            keep=keep,
            batch_size=batch_size,
            limit=limit,
            batch_axis=batch_axis,
            preprocess=preprocess,
            classes=classes,
            allow_gaps=allow_gaps,
        )
    return run_evaluation(job, Destination(folder, format, resume, writer))


def evaluation_of(
    model: Any,
    data: Any,
    ranks: Group,
    *,
    metrics: Metrics = (),
    outputs: Choice | bool | None = None,
    postprocess: Callable[[Any, Any], Any] | None = None,
    backend: str | Backend | None = None,
    device: object = None,
    progress: bool | None = None,
    overlap: bool | None = None,
    generate: Generate = None,
    model_group: Any = None,
    is_compared: bool = False,
    **data_options: Any,
) -> Evaluation:
    """Load the model, and validate ``evaluate``'s arguments except those that say where the rows are stored."""
    chosen = resolve_metrics(metrics)
    if outputs is False and not chosen:
        raise DataError("With outputs=False and no metric, nothing would come of the run. Give metrics= or --metric.")
    loaded = loaded_of(load_model(model, backend=backend, device=device, generate=generate))
    loaded = in_lockstep(loaded, ranks, model_group, is_compared)
    return Evaluation(
        model=loaded,
        data=data,
        options=DataOptions.of(loaded.callee, needs_labels=bool(chosen), **data_options),
        ranks=ranks,
        metrics=chosen,
        outputs=chosen_outputs(outputs),
        stores_outputs=outputs is not False,
        postprocess=postprocess,
        progress=progress,
        overlap=overlap,
    )
