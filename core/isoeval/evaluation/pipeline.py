"""One evaluation, from its source to its writers and metrics:

source -> shard -> skip what is done -> split and hash -> model -> Writer, Accumulator
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.indices import describe_gaps
from isoeval.base.protocols import Accumulator, Writer
from isoeval.base.signals import unwinding_before_sigterm
from isoeval.data import digests
from isoeval.data.adapters import Source, made_data, open_source
from isoeval.data.options import DataOptions
from isoeval.data.padding import DEFAULT_MASK, with_masks
from isoeval.data.schema import Schema, Step
from isoeval.data.sources import EMPTY_DATA, Batch, Stream
from isoeval.evaluation import overlap
from isoeval.evaluation.forward import TOP_SCORE, Forward, Postprocess, Rows, Uploaded, to_device
from isoeval.evaluation.gathering import consume_gathered
from isoeval.evaluation.metrics import MetricAccumulator, by_full_name
from isoeval.evaluation.progress import progress_of
from isoeval.evaluation.provenance import check_ranks_agree, completed, provenance_of, rank0_statistics
from isoeval.evaluation.resuming import Resumption, find_resumption
from isoeval.evaluation.run import Run
from isoeval.evaluation.sharding import shard_batches, take_first
from isoeval.metrics.definitions import Metric
from isoeval.metrics.scoring import classes_of
from isoeval.models.loaded import LoadedModel
from isoeval.models.modes import watching_modules
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.ranks.link import mark_announced
from isoeval.store.attempt import Attempt
from isoeval.store.files import Folder
from isoeval.store.folder_writers import FolderWriter
from isoeval.store.manifest import Manifest
from isoeval.store.sections import OWN_SECTION, SHARES, Sections, is_private
from isoeval.store.writer import SHARD_BYTES, MemoryWriter, RunWriter


@dataclass(frozen=True)
class Evaluation:
    """What to compute. ``outputs`` maps the names to store to the model's outputs.

    ``mask`` names the input to store as the padding mask, in place of ``attention_mask``.
    """

    model: LoadedModel
    data: Any
    options: DataOptions
    ranks: Group
    metrics: Mapping[str, Metric]
    outputs: Mapping[str, str | int] | None
    stores_outputs: bool
    postprocess: Postprocess | None
    progress: bool | None
    overlap: bool | None
    mask: str | None = None


@dataclass(frozen=True)
class Destination:
    """Where the rows go: to a folder, or else to memory up to ``max_bytes``, and also to the user's writer."""

    folder: Folder | None = None
    shard_format: str = "npz"
    resume: bool | str = False
    writer: Writer | None = None
    max_bytes: int | None = None


def run_evaluation(job: Evaluation, to: Destination) -> Run:
    """Run the evaluation and return the complete run. Every rank must call it."""
    ranks, model = job.ranks, job.model
    with ExitStack() as signals, ranks.guard():
        if to.folder is not None:
            signals.enter_context(unwinding_before_sigterm())
        data = made_data(job.data)  # Before gradients are turned off.
        with model.callee.session(), rank0_statistics(model.callee, ranks), ExitStack() as stack:
            if job.postprocess is not None or job.options.preprocess is not None:
                stack.enter_context(watching_modules())
            source = open_source(data, job.options)
            shard = shard_batches(source, job.options, ranks)
            provenance = provenance_of(model, job.data, source, shard, job.metrics, ranks.size)
            provenance["schema"].update(stores_outputs=job.stores_outputs, mask=job.mask or DEFAULT_MASK)
            check_ranks_agree(ranks, to.folder is not None, provenance)
            once_each = ranks.size == 1 and not shard.schema.has_index
            metrics = MetricAccumulator(job.metrics, classes_of(provenance), ranks, job.stores_outputs, once_each)
            forward = Forward(model, shard.schema, job.outputs, job.postprocess, metrics.scorers)
            forward.needs_outputs, forward.notes_top_score = metrics.needs_outputs, not job.stores_outputs
            resumed = find_resumption(to.folder, ranks, to.resume, forward) if to.folder and to.resume else None
            batches, skipped = shard.batches, 0
            steps_of = partial(steps_from, job, shard.schema, isinstance(source, Stream), resumed)
            if resumed is not None:
                resumed.check_origin(provenance, model.callee.backend, to.shard_format, job.metrics)
                forward.notes_top_score &= resumed.own_fields is None or TOP_SCORE in resumed.own_fields
                batches, skipped = resumed.remaining_batches(shard, source, steps_of), len(resumed.kept)
                metrics.count_stored(resumed.rows, resumed.kept)
            total = None if shard.total is None else shard.total - skipped
            forward.samples_left = None if total is None else total // ranks.size
            computed = _computed(job, source, batches, steps_of, forward, resumed, stack)
            own = None if resumed and resumed.manifest.complete else _attempt(to, ranks, provenance, resumed)
            writer: RunWriter | None = None
            if resumed is not None and resumed.manifest.complete:
                for indices, sections in map(forward.with_shares, computed):  # Even none checks the data.
                    metrics.update(indices, **by_full_name(sections))
                resumed.check_all_seen()
                rows, stored = resumed.rows, resumed.manifest
            else:
                writer = MemoryWriter(ranks, to.max_bytes) if own is None else FolderWriter(own, SHARD_BYTES)
                store = partial(_store, forward, resumed, metrics, writer, to.writer, job.stores_outputs)
                with _keeping_rows(writer, own, resumed, heartbeat := Heartbeat(ranks)):
                    title, shows = shard.schema.describe(shard.total), job.progress if ranks.rank == 0 else False
                    with progress_of(total, shows, title) as show, heartbeat.running(show):
                        _consume(computed, store, heartbeat, may_gather=to.writer is None)
                    if resumed is not None:
                        resumed.check_all_seen()
                    _check_samples(rows := writer.finish(), source, job, shard.schema)
                stored = Manifest() if own is None else own.manifest
                if len(rows.index) > skipped:
                    provenance["speed"] = forward.meter.figures(len(rows.index) - skipped)
        if to.writer is not None:
            to.writer.flush()

        metrics.rows = rows
        values = {**stored.metrics, **metrics.accumulate()}
        final = ranks.run_on_rank0("evaluate(): the provenance", partial(completed, provenance, stored, model))
        # As text, since NaN is not equal to itself.
        is_new = repr((values, final["metrics"])) != repr((stored.metrics, stored.provenance.get("metrics")))
        if writer is None and is_new and (own := _attempt(to, ranks, provenance, resumed)):
            writer = FolderWriter(own, SHARD_BYTES)
        if writer is not None:  # Before a metric's failure is raised, which must not cost the outputs.
            writer.complete(rows, metrics=values, provenance=final)
    if metrics.failure is not None:
        raise mark_announced(metrics.failure)
    return Run(rows, Manifest(complete=True, metrics=values, provenance=final), to.folder and to.folder.path)


def steps_from(
    job: Evaluation, schema: Schema, is_stream: bool, resumed: Resumption | None, batches: Iterator[Batch]
) -> Iterator[Step]:
    """The stage that splits and hashes batches, and adds the padding masks that ``compare`` needs."""
    steps = take_first(schema.split(batches), job.options.limit) if is_stream else schema.split(batches)
    return with_masks(steps, job.mask or DEFAULT_MASK, job.mask is not None, resumed.own_fields if resumed else None)


def _computed(
    job: Evaluation,
    source: Source,
    batches: Iterator[Batch],
    steps_of: Callable[[Iterator[Batch]], Iterator[Step]],
    forward: Forward,
    resumed: Resumption | None,
    threads: ExitStack,
) -> Iterator[Rows]:
    """Chain the stages. Only isoeval's own code runs ahead on a thread, unless the user has allowed more."""
    callee, reads_ahead = job.model.callee, job.overlap is None and source.is_thread_safe
    context = partial(overlap.beside_the_model, callee)
    if reads_ahead and job.options.preprocess is not None:
        batches = threads.enter_context(closing(overlap.ahead(batches, context)))
    uploaded: Iterator[Uploaded] = to_device(steps_of(batches), job.model)
    if job.overlap or (reads_ahead and job.options.preprocess is None):
        own = partial(overlap.own_copy, callee, job.postprocess is not None) if job.overlap else lambda batch: batch
        uploaded = threads.enter_context(closing(overlap.ahead(uploaded, context, own)))
    else:
        forward.meter.could_overlap = True
    uploaded = forward.meter.loading(uploaded)
    started = map(forward.start, uploaded if resumed is None else resumed.skip_done(uploaded))
    return overlap.behind(started, overlap.BATCHES_BEHIND if forward.is_on_device and job.overlap is not False else 0)


def _attempt(to: Destination, ranks: Group, provenance: dict[str, Any], resumed: Resumption | None) -> Attempt | None:
    manifest = Manifest(to.shard_format, provenance=provenance) if resumed is None else resumed.manifest
    return None if to.folder is None else Attempt(to.folder, manifest, ranks, resumes=resumed is not None)


def _store(
    forward: Forward,
    resumed: Resumption | None,
    metrics: Accumulator,
    writer: Writer,
    theirs: Writer | None,
    stores_outputs: bool,
    rows: Rows,
) -> None:
    """Give some rows to the metrics and the writers. What may refuse them comes before what stores them."""
    indices, sections = forward.with_shares(rows)
    if resumed is not None:
        resumed.check_fields(sections)
    metrics.update(indices, **by_full_name(sections))
    sections = {name: own for name, own in sections.items() if name != (SHARES if stores_outputs else "outputs")}
    writer.write(indices, **sections)
    if theirs is not None and (public := _for_the_user(sections)):
        theirs.write(index=indices.copy(), **public)


def _consume(computed: Iterator[Rows], store: Callable[[Rows], None], heartbeat: Heartbeat, may_gather: bool) -> None:
    def consume(rows: Rows) -> None:
        store(rows)
        heartbeat.advance(len(rows.indices))

    if may_gather:
        consume_gathered(computed, consume)
    else:
        for rows in computed:
            consume(rows)


@contextmanager
def _keeping_rows(
    writer: RunWriter, attempt: Attempt | None, resumed: Resumption | None, heartbeat: Heartbeat
) -> Iterator[None]:
    """If the block fails, commit the rows so far, unless they do not belong to the run. Leave no empty run behind."""
    try:
        with nullcontext() if attempt is None else attempt.occupying():
            yield
    except BaseException as error:
        writer.abandon()
        if attempt is not None and resumed is not None and resumed.is_refusal(error):
            attempt.take_back()  # An iterable may show only at its end that it is other data.
        elif attempt is not None and not heartbeat.total:
            attempt.discard_if_empty()
        raise


def _for_the_user(sections: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    public = {section: columns for section, columns in sections.items() if not is_private(section)}
    return {section: {name: c.copy().rows() for name, c in columns.items()} for section, columns in public.items()}


def _check_samples(rows: Sections, source: Source, job: Evaluation, schema: Schema) -> None:
    has_index = any(job.ranks.all_gather_json("evaluate(): the index", schema.has_index))
    options, count = job.options, len(rows.index)
    if not count:
        raise DataError(EMPTY_DATA)
    if has_index and not options.allow_gaps and options.limit is None and (gaps := describe_gaps(rows.index, None)):
        raise DataError(f"In the data's 'index', {gaps}. Pass allow_gaps=True or --allow-gaps if that is meant.")
    if isinstance(source, Stream) and source.length is not None and not options.allow_gaps:
        expected = min(source.length, options.limit or source.length)
        # On several ranks, the length may be that of one's shard.
        if count < expected or (count > expected and job.ranks.size == 1):
            cause = "drop_last or a sampler that shards" if count < expected else "samples that come twice"
            raise DataError(
                f"The data gave {count:,} samples, and its length is {expected:,}. Look for {cause}, "
                "or pass allow_gaps=True or --allow-gaps if that is meant."
            )
    for index, first, later in rows[OWN_SECTION].repeats(digests.FIELD):
        if len(other := index[digests.differ(np.asarray(first), np.asarray(later))]):
            raise DataError(
                f"Index {other[0]} came twice with different inputs, so it stands for two samples. Number the samples "
                "by their place in the whole dataset, and load each the same way every time."
            )
