"""``evaluate``: a model over data, into a run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.accumulate.means import MeanMetrics, call_metric
from isoeval.accumulate.metrics import Metric, Metrics, describe_metrics, fields_for, resolve_metrics
from isoeval.errors import DataError, IsoevalWarning, MetricError
from isoeval.evaluation import digests
from isoeval.evaluation.dealing import deal
from isoeval.evaluation.outputs import Choice, OutputNamer
from isoeval.evaluation.progress import progress_of
from isoeval.evaluation.resuming import find_earlier
from isoeval.evaluation.roles import Key, Keys, Roles
from isoeval.evaluation.sources import Indexed, Stream, open_source
from isoeval.evaluation.steps import Sections, Step, Stepper
from isoeval.host import Array
from isoeval.models.loading import load_model
from isoeval.models.model import Model
from isoeval.paths import PathLike, as_path
from isoeval.plugins.backend import Backend
from isoeval.protocols import Writer
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT, Group, same_on_all
from isoeval.ranks.link import marked
from isoeval.ranks.watch import Watch
from isoeval.runs.manifest import check_free
from isoeval.runs.occupancy import occupying
from isoeval.runs.run import OWN_SECTION, Run
from isoeval.runs.shard_files import checked_format
from isoeval.runs.sinks import FolderSink, MemorySink, Sink
from isoeval.runs.writer import RunWriter, base_provenance
from isoeval.sizes import whole_number
from isoeval.tensors.indices import describe_gaps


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
    outputs: Choice | None = None,
    postprocess: Callable[[Any, Any], Any] | None = None,
    backend: str | Backend | None = None,
    device: object = None,
    group: Any = None,
    timeout: float = TIMEOUT,
    format: str = "npz",
    writer: Writer | None = None,
    resume: bool = False,
    allow_gaps: bool = False,
    progress: bool | None = None,
) -> Run:
    """Run a model over data in inference mode, and return every sample's outputs and the metrics.

    Args:
        model: Anything that ``load_model`` takes.
        data: An array, a dict or pair of arrays, an .npz or .npy file, a data set, a loader, an iterable
            of batches, or a ``"file.py:name"`` that gives one of these.
        out: A new or empty folder to stream the run to. Without it the run is kept in memory.
        metrics: Names, functions or ``Metric`` objects, or a dict of them by name.
        batch_size: By default a loader's own, else 32.
        inputs: The columns that go to the model, or a dict from its parameters to columns.
        labels: The column or columns with the labels, or False if there are none.
        keep: Columns to store as ``keep/<name>``, such as file names.
        outputs: The outputs to store, or a dict from new names to outputs.
        postprocess: ``postprocess(outputs, batch)`` returns what to store, for example without padding.
        backend: The framework whose tensors a plain function takes.
        device: Where to run. The user's module is not moved.
        group: A process group. None finds the one that the program has initialised, and False means none.
            Every rank makes the same call, evaluates its share of the batches, and gets the whole run.
        timeout: The seconds to wait for another rank.
        format: The shards in ``out``: ``"npz"`` or ``"parquet"``.
        writer: A ``Writer`` that also gets every batch that is computed. It is flushed at the end, and left open.
        resume: Whether to go on with a run that is in ``out``, and compute only the samples that it lacks.
        allow_gaps: Whether an ``index`` column in the data may skip numbers.
        progress: Whether to show progress on standard error. By default only on a terminal.

    >>> import numpy as np
    >>> data = {"x": np.array([[0.0, 1.0], [2.0, 1.0]]), "labels": np.array([1, 1])}
    >>> run = evaluate(lambda x: 2 * x, data, metrics=["accuracy"])
    >>> run.metrics, list(run.fields)
    ({'accuracy': 0.5}, ['outputs/output', 'labels/labels'])
    """
    ranks = find_group(group, timeout)
    with ranks.guard():
        folder = None if out is None else as_path(out, "out")
        if folder is None and (resume or format != "npz"):
            raise DataError(f"{'resume' if resume else 'format'}= is about a folder. Give out= too.")
        if folder is not None and ranks.rank == 0 and not resume:
            check_free(folder)
        if writer is not None and not callable(getattr(writer, "write", None)):
            raise DataError(f"writer= takes a Writer, not a {type(writer).__qualname__}. For a folder, use out=.")
        checked_format(format)
        batch_size = None if batch_size is None else whole_number(batch_size, "batch_size")
        chosen = resolve_metrics(metrics)
        loaded = load_model(model, backend=backend, device=device)
        roles = Roles.of(inputs, labels, keep, loaded._callee.signature)
        source = open_source(data, batch_size, roles, loaded._callee.batch_size or 1)
        stepper = Stepper(loaded, roles, OutputNamer(outputs, postprocess is not None), postprocess)
        means = MeanMetrics(chosen, ranks)
        hand = deal(source, ranks, stepper)

        with loaded._session() as call:
            provenance = {**_provenance(loaded, data, source, folder), "samples": hand.total, "ranks": ranks.size}
            named = {"inputs": inputs, "outputs": outputs}
            provenance.update({name: str(dict(value)) for name, value in named.items() if isinstance(value, Mapping)})
            _check_ranks_agree(ranks, describe_metrics(chosen), folder, provenance)
            earlier = find_earlier(folder, ranks) if folder is not None and resume else None
            if earlier is None:
                steps: Iterator[Step] = filter(None, map(stepper.prepare, hand.batches))
            else:
                earlier.check_origin(provenance)
                steps = earlier.remaining(hand, source, stepper)
                if earlier.run.complete and not list(steps) and chosen.keys() <= earlier.run.metrics.keys():
                    earlier.check_all_seen()
                    return earlier.run
                earlier.count_into(means)
            sink: Sink = MemorySink(ranks)
            if folder is not None:
                manifest = None if earlier is None else earlier.manifest
                sink = FolderSink(folder, provenance, ranks, shard_format=format, earlier=manifest)
            store, watch = RunWriter(sink), Watch(ranks)
            total = hand.total and hand.total - (0 if earlier is None else len(earlier.run))
            try:
                with (
                    occupying(folder if ranks.rank == 0 else None),
                    progress_of(total, progress if ranks.rank == 0 else False) as show,
                    watch.running(show),
                ):
                    for step in steps:
                        left = None if total is None else (total - watch.total) // (ranks.size * len(step.indices))
                        index, sections = step.indices, stepper.compute(step, call, left)
                        if earlier is not None:
                            index, sections = earlier.new_rows(step, sections)
                        means.update(index, sections["outputs"], sections.get("labels", {}))
                        store._write_columns(index, sections, len(index))
                        if writer is not None:
                            _hand_over(writer, index, sections)
                        watch.advance(len(index))
                if earlier is not None:
                    earlier.check_all_seen()
                run = store._finish()
                _check_samples(run, any(ranks.share("evaluate(): the index", stepper.carries_index)) and not allow_gaps)
            except BaseException:
                store._abandon()
                if earlier is not None and earlier.refused and isinstance(sink, FolderSink):
                    sink.take_back()  # An iterable may show only at its end that it is other data.
                elif not watch.total:
                    sink.discard_if_empty()
                raise
        if writer is not None:
            writer.flush()

        late: dict[str, Any] = {"casts": {**run.provenance.get("casts", {}), **loaded._callee.casts}}
        if loaded.decisions:
            late["decisions"] = [vars(decision) for decision in loaded.decisions]
        run.provenance = ranks.on_first("evaluate(): the provenance", lambda: {**provenance, **run.provenance, **late})
        stored, run.metrics = run.metrics, means.accumulate()
        failure = _add_function_metrics(run, chosen, ranks)
        run.metrics = {**stored, **run.metrics}
        store._complete(run)  # A metric that fails must not cost the outputs.
    if failure is not None:
        raise marked(failure)
    return run


def _provenance(model: Model, data: Any, source: Indexed | Stream, folder: Path | None) -> dict[str, Any]:
    provenance = {**base_provenance(), **model._provenance(for_resuming=folder is not None)}
    provenance["versions"].update(model.backend.versions)
    provenance["data"] = os.fsdecode(data) if isinstance(data, (str, os.PathLike)) else type(data).__qualname__
    return {**provenance, "batch_size": source.batch_size, "input_stage": source.stage}


def _check_ranks_agree(ranks: Group, metrics: list[str], folder: Path | None, provenance: dict[str, Any]) -> None:
    shared = ranks.share("evaluate(): the options", [metrics, "a folder" if folder else None, provenance["weights"]])
    for place, option in enumerate(("metrics", "out")):
        same_on_all([values[place] for values in shared], option, "Give every rank the same.")
    if ranks.rank == 0 and (others := [rank for rank, values in enumerate(shared) if values[2] != shared[0][2]]):
        message = (
            f"The model's weights differ between rank 0 and rank {others[0]}, so the result depends on the number of "
            "ranks. Load the same weights and buffers on every rank, or seed their initialisation."
        )
        warnings.warn(message, IsoevalWarning, stacklevel=3)


def _hand_over(writer: Writer, indices: Array, sections: Sections) -> None:
    rows = {
        section: {name: column.copy().rows() for name, column in columns.items()}
        for section, columns in sections.items()
        if section != OWN_SECTION
    }
    writer.write(index=indices.copy(), **rows)


def _check_samples(run: Run, no_gaps: bool) -> None:
    if not len(run):
        raise DataError("The data is empty: it has no samples. Check its source; an iterator can be used only once.")
    if no_gaps and (gaps := describe_gaps(run.index, None)):
        raise DataError(f"In the data's 'index', {gaps}. Pass allow_gaps=True or --allow-gaps if that is meant.")
    for index, first, later in run._sections[OWN_SECTION].repeats(digests.FIELD):
        if len(other := index[digests.differ(np.asarray(first), np.asarray(later))]):
            message = (
                f"Index {other[0]} came twice with different inputs, and only the first counts. "
                "If these are two samples, number them by their place in the whole data set."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=3)
            break


def _add_function_metrics(run: Run, metrics: Mapping[str, Metric], ranks: Group) -> MetricError | None:
    """Compute on rank 0 the metrics that need all rows. Return the error of the first that fails."""
    outputs, labels = ([n.removeprefix(p) for n in run.fields if n.startswith(p)] for p in ("outputs/", "labels/"))
    failures: list[MetricError] = []
    for name, metric in metrics.items() if ranks.rank == 0 else ():
        if callable(metric.fn):
            output, label = fields_for(name, metric, outputs, labels)
            try:
                run.metrics[name] = call_metric(
                    name, metric, run.read(f"outputs/{output}"), run.read(f"labels/{label}")
                )
            except MetricError as error:
                failures.append(error)
    values, messages = ranks.share("evaluate(): the metrics", [run.metrics, [str(error) for error in failures]])[0]
    run.metrics = {name: values[name] for name in metrics if name in values}
    return next(iter(failures or map(MetricError, messages)), None)
