"""One evaluation, from its source to its consumers:

source -> shard -> skip what is done -> split and digest -> to the device -> model -> to the host -> consumers
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.data import digests
from isoeval.data.adapters import Source, made_data, open_source
from isoeval.data.options import DataOptions
from isoeval.data.padding import DEFAULT_MASK, with_masks
from isoeval.data.schema import Step
from isoeval.data.sources import EMPTY_DATA, Stream
from isoeval.errors import DataError, IsoevalWarning
from isoeval.evaluation import overlap, stages
from isoeval.evaluation.consumers import Consumer, RunConsumer, WriterConsumer
from isoeval.evaluation.loading_thread import LoadingThread
from isoeval.evaluation.metrics import MetricConsumer
from isoeval.evaluation.outputs import OutputSchema
from isoeval.evaluation.progress import progress_of
from isoeval.evaluation.provenance import check_ranks_agree, completed, provenance_of
from isoeval.evaluation.resuming import ResumeState, find_resume_state
from isoeval.evaluation.sharding import RankShard, shard_batches, take_first
from isoeval.evaluation.speed import SpeedMeter
from isoeval.metrics.definitions import Metric
from isoeval.metrics.scoring import classes_of
from isoeval.models.loaded import LoadedModel
from isoeval.protocols import Writer
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.ranks.link import mark_announced
from isoeval.runs.occupancy import occupying
from isoeval.runs.run import Run, sections_of
from isoeval.runs.sections import OWN_SECTION
from isoeval.runs.sinks import FolderSink, MemorySink, Sink
from isoeval.runs.writer import RunWriter
from isoeval.tensors.indices import describe_gaps
from isoeval.tensors.on_device import is_accelerator


@dataclass(frozen=True)
class Evaluation:
    """The validated arguments of ``evaluate``. ``outputs`` maps the names to store to the model's outputs.

    Without a ``folder``, the rows go to ``sink`` if there is one, and else stay in memory. ``mask`` names the
    input to store as the padding mask, in place of ``attention_mask``.
    """

    model: LoadedModel
    data: Any
    options: DataOptions
    ranks: Group
    metrics: Mapping[str, Metric]
    outputs: Mapping[str, str | int] | None
    stores_outputs: bool
    postprocess: stages.Postprocess | None
    progress: bool | None
    overlap: bool | None
    folder: Path | None = None
    shard_format: str = "npz"
    writer: Writer | None = None
    resume: bool = False
    sink: Sink | None = None
    mask: str | None = None


def run_evaluation(job: Evaluation) -> Run:
    """Run the evaluation and return the complete run. Every rank must call it."""
    ranks, model = job.ranks, job.model
    with ranks.guard():
        data = made_data(job.data)  # Before gradients are turned off.
        with model.callee.session(), ExitStack() as threads:
            loading = LoadingThread(data, model.callee, job.postprocess is not None)
            source = open_source(data, job.options)
            shard = shard_batches(source, job.options, ranks)
            loading.after_first_read()
            provenance = provenance_of(model, job.data, source, shard, job.outputs, job.metrics, job.folder is not None)
            provenance["ranks"], provenance["schema"]["stores_outputs"] = ranks.size, job.stores_outputs
            provenance["schema"]["mask"] = job.mask or DEFAULT_MASK
            check_ranks_agree(ranks, job.folder, provenance)
            resumed = find_resume_state(job.folder, ranks) if job.folder is not None and job.resume else None
            if resumed is not None:
                resumed.check_origin(provenance, model, job.shard_format)
                if not job.stores_outputs:
                    resumed.check_shares(job.metrics)
            once_each = ranks.size == 1 and not shard.schema.has_index
            metrics = MetricConsumer(job.metrics, classes_of(provenance), ranks, job.stores_outputs, once_each)
            if resumed is not None and not resumed.repeats_all:
                metrics.count_stored(resumed.run, resumed.done)
            meter = SpeedMeter(model.callee.backend, model.callee.device)
            batches = _batches(job, source, shard, resumed)
            # preprocess may leave a note for postprocess, such as the scale of the batch.
            if job.overlap or (job.overlap is None and None in (job.options.preprocess, job.postprocess)):
                is_safe = partial(loading.is_safe, may_refill=isinstance(source, Stream))
                stage = overlap.ahead(
                    loading.watching(batches),
                    (lambda _: True) if job.overlap else is_safe,
                    loading.own,
                    loading.context,
                )
                batches = threads.enter_context(closing(stage))
            rows = _rows(job, batches, shard, resumed, metrics, meter)
            if resumed is not None and resumed.run.complete:
                for indices, sections in rows:  # Even if there are none, getting there checks the data.
                    metrics.update(indices, sections)
                resumed.check_all_seen()
                store, run = None, resumed.run
            else:
                store = _open_store(job, provenance, resumed)
                run = _consume(job, rows, store, metrics, source, shard, resumed)
                if computed := len(run) - _skipped(resumed):
                    provenance = {**provenance, "speed": meter.figures(computed)}
        if job.writer is not None:
            job.writer.flush()

        values, failure = metrics.compute(run)
        stored, run.metrics = run.metrics, {**run.metrics, **values}
        # As text, since NaN is not equal to itself.
        has_changed = repr(run.metrics) != repr(stored) or any(
            run.provenance.get("metrics", provenance["metrics"]).get(name) != provenance["metrics"][name]
            for name in values
        )
        if store is not None or has_changed:
            late = partial(completed, provenance, run.provenance, model)
            run.provenance = ranks.run_on_rank0("evaluate(): the provenance", late)
            # Before a metric's failure is raised, which must not cost the outputs.
            (store or _open_store(job, provenance, resumed)).complete(run)
    if failure is not None:
        raise mark_announced(failure)
    return run


def _batches(
    job: Evaluation, source: Source, shard: RankShard, resumed: ResumeState | None
) -> Iterator[stages.Uploaded]:
    """Chain the pipeline stages before the model."""
    steps = shard.schema.split(shard.batches if resumed is None else resumed.remaining_batches(shard, source))
    if isinstance(source, Stream):
        steps = take_first(steps, job.options.limit)
    steps = steps if resumed is None else resumed.skip_done(steps)
    return stages.to_device(noting_masks(steps, job, resumed), job.model)


def noting_masks(steps: Iterator[Step], job: Evaluation, resumed: ResumeState | None) -> Iterator[Step]:
    """The stage that adds the padding masks, which ``compare`` needs to ignore padding."""
    stored = sections_of(resumed.run)[OWN_SECTION].fields if resumed is not None and len(resumed.done) else None
    return with_masks(steps, job.mask or DEFAULT_MASK, job.mask is not None, stored)


def _rows(
    job: Evaluation,
    batches: Iterator[stages.Uploaded],
    shard: RankShard,
    resumed: ResumeState | None,
    metrics: MetricConsumer,
    meter: SpeedMeter,
) -> Iterator[stages.Rows]:
    """Chain the model and the pipeline stages after it."""
    options, callee = job.options, job.model.callee
    own_samples = None if shard.total is None else (shard.total - _skipped(resumed)) // job.ranks.size
    results = stages.run_model(batches, job.model, shard.schema, job.postprocess, own_samples, meter)
    start, stored = OutputSchema(job.outputs, options.axes), {} if resumed is None else resumed.stored_outputs
    named = stages.name_outputs(results, shard.schema, start, job.postprocess is not None, stored)
    lags = is_accelerator(callee.backend, callee.device)
    started = stages.to_host(named, metrics.scorers, job.stores_outputs or metrics.needs_outputs, lags)
    return overlap.behind(started, overlap.BATCHES_BEHIND if lags and job.overlap is not False else 0)


def _skipped(resumed: ResumeState | None) -> int:
    return 0 if resumed is None or resumed.repeats_all else len(resumed.done)


def _open_store(job: Evaluation, provenance: dict[str, Any], resumed: ResumeState | None) -> RunWriter:
    sink: Sink = job.sink or MemorySink(job.ranks)
    if job.folder is not None:
        earlier = None if resumed is None else resumed.manifest
        sink = FolderSink(job.folder, provenance, job.ranks, shard_format=job.shard_format, earlier=earlier)
    return RunWriter(sink)


def _consume(
    job: Evaluation,
    rows: Iterator[stages.Rows],
    store: RunWriter,
    metrics: MetricConsumer,
    source: Source,
    shard: RankShard,
    resumed: ResumeState | None,
) -> Run:
    """Give every batch to the consumers, and return all ranks' rows as a run that is not yet complete."""
    ranks, heartbeat = job.ranks, Heartbeat(job.ranks)
    # What may refuse a batch comes before what stores it.
    consumers: list[Consumer] = [
        *([] if resumed is None else [resumed]),
        metrics,
        RunConsumer(store, job.stores_outputs),
    ]
    consumers += [] if job.writer is None else [WriterConsumer(job.writer, job.stores_outputs)]
    total = shard.total and shard.total - _skipped(resumed)
    try:
        with (
            occupying(job.folder if ranks.rank == 0 else None),
            progress_of(total, job.progress if ranks.rank == 0 else False, shard.schema.describe(shard.total)) as show,
            heartbeat.running(show),
        ):
            for indices, sections in rows:
                for consumer in consumers:
                    consumer.update(indices, sections)
                heartbeat.advance(len(indices))
        if resumed is not None:
            resumed.check_all_seen()
        run = store.finish()
        has_index = any(ranks.all_gather_json("evaluate(): the index", shard.schema.has_index))
        _check_samples(run, source, job, has_index)
    except BaseException:
        store.abandon()
        if resumed is not None and resumed.refused and isinstance(store.sink, FolderSink):
            store.sink.take_back()  # An iterable may show only at its end that it is other data.
        elif not heartbeat.total:
            store.sink.discard_if_empty()
        raise
    return run


def _check_samples(run: Run, source: Source, job: Evaluation, has_index: bool) -> None:
    options = job.options
    if not len(run):
        raise DataError(EMPTY_DATA)
    if has_index and not options.allow_gaps and options.limit is None and (gaps := describe_gaps(run.index, None)):
        raise DataError(f"In the data's 'index', {gaps}. Pass allow_gaps=True or --allow-gaps if that is meant.")
    if isinstance(source, Stream) and source.length is not None:
        expected = min(source.length, options.limit or source.length)
        if len(run) < expected and not options.allow_gaps:
            raise DataError(
                f"The data gave {len(run):,} samples, and its length is {expected:,}. Look for drop_last or a "
                "sampler that shards, or pass allow_gaps=True or --allow-gaps if that is meant."
            )
        if len(run) > expected and job.ranks.size == 1:  # On several, the length may be that of one's shard.
            message = (
                f"The data gave {len(run):,} samples, and its length is {expected:,}. Check that none comes twice."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=5)
    for index, first, later in sections_of(run)[OWN_SECTION].repeats(digests.FIELD):
        if len(other := index[digests.differ(np.asarray(first), np.asarray(later))]):
            message = (
                f"Index {other[0]} came twice with different inputs, and only the first counts. "
                "If these are two samples, number them by their place in the whole dataset."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=5)
            break
