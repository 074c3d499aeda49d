"""``evaluate``: a model over data, into a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from isoeval.accumulate.means import MeanMetrics, call_metric
from isoeval.accumulate.metrics import Metric, Metrics, describe_metrics, fields_for, resolve_metrics
from isoeval.errors import DataError, MetricError
from isoeval.evaluation.dealing import deal
from isoeval.evaluation.loop import Loop
from isoeval.evaluation.outputs import Choice, OutputNamer
from isoeval.evaluation.provenance import check_ranks_agree, completed, provenance_of
from isoeval.evaluation.resuming import find_earlier
from isoeval.evaluation.roles import Key, Keys, Roles
from isoeval.evaluation.sources import open_source
from isoeval.evaluation.steps import Step, Stepper
from isoeval.models.loading import load_model
from isoeval.paths import PathLike, as_path
from isoeval.plugins.backend import Backend
from isoeval.protocols import Writer
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT, Group
from isoeval.ranks.link import marked
from isoeval.runs.manifest import check_free
from isoeval.runs.run import Run
from isoeval.runs.shard_files import checked_format
from isoeval.runs.sinks import FolderSink, MemorySink, Sink
from isoeval.runs.writer import RunWriter
from isoeval.sizes import whole_number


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
            provenance = provenance_of(loaded, data, source, folder, inputs=inputs, outputs=outputs)
            provenance.update(samples=hand.total, ranks=ranks.size)
            check_ranks_agree(ranks, describe_metrics(chosen), folder, provenance)
            earlier = find_earlier(folder, ranks) if folder is not None and resume else None
            if earlier is None:
                steps: Iterator[Step] = filter(None, map(stepper.prepare, hand.batches))
            else:
                earlier.check_origin(provenance, format)
                steps = earlier.remaining(hand, source, stepper)
                if earlier.run.complete and not list(steps) and chosen.keys() <= earlier.run.metrics.keys():
                    earlier.check_all_seen()
                    return earlier.run
                earlier.count_into(means)
            sink: Sink = MemorySink(ranks)
            if folder is not None:
                manifest = None if earlier is None else earlier.manifest
                sink = FolderSink(folder, provenance, ranks, shard_format=format, earlier=manifest)
            store, loop = RunWriter(sink), Loop(ranks, stepper, means, writer, earlier, allow_gaps, progress)
            run = loop.run(steps, call, store, hand.total)
        if writer is not None:
            writer.flush()

        run.provenance = ranks.on_first(
            "evaluate(): the provenance", lambda: completed(provenance, run.provenance, loaded)
        )
        stored, run.metrics = run.metrics, means.accumulate()
        failure = _add_function_metrics(run, chosen, ranks)
        run.metrics = {**stored, **run.metrics}
        store._complete(run)  # A metric that fails must not cost the outputs.
    if failure is not None:
        raise marked(failure)
    return run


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
