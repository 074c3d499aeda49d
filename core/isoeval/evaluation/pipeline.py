"""One evaluation, from its source to its writers and metrics:

source -> shard -> skip what is done -> split and hash -> model -> Writer, Accumulator
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.indices import describe_gaps
from isoeval.base.protocols import Accumulator
from isoeval.base.signals import unwinding_before_sigterm
from isoeval.data import digests
from isoeval.data.adapters import Source, made_data, open_source
from isoeval.data.padding import DEFAULT_MASK, with_masks
from isoeval.data.schema import Schema, Step
from isoeval.data.sources import EMPTY_DATA, Batch, Stream
from isoeval.evaluation import overlap
from isoeval.evaluation.forward import EXTRAS, Forward, Rows, Uploaded, to_device
from isoeval.evaluation.gathering import consume_gathered
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.metrics import MetricAccumulator, by_full_name, with_shifts_checked
from isoeval.evaluation.probes import Probes
from isoeval.evaluation.progress import progress_of
from isoeval.evaluation.provenance import check_ranks_agree, completed, provenance_of, rank0_statistics
from isoeval.evaluation.resuming import Resumption, find_resumption
from isoeval.evaluation.run import Run
from isoeval.evaluation.sharding import shard_batches, take_first
from isoeval.evaluation.storing import Destination, Writers
from isoeval.metrics.scoring import classes_of
from isoeval.models.lockstep import Lockstep
from isoeval.models.modes import watching_modules
from isoeval.ranks.heartbeat import Heartbeat
from isoeval.ranks.link import mark_announced
from isoeval.store.manifest import Manifest
from isoeval.store.sections import OWN_SECTION, SHARES, Sections
from isoeval.tensors.copies import Copies


def run_evaluation(job: Evaluation, to: Destination) -> Run:
    """Run the evaluation and return the complete run. Every rank must call it."""
    ranks, model = job.ranks, job.model
    with nullcontext() if to.folder is None else unwinding_before_sigterm(), ranks.guard():
        data = made_data(job.data)  # Before gradients are turned off.
        with model.callee.session(), rank0_statistics(model.callee, ranks), ExitStack() as stack:
            stack.enter_context(watching_modules())  # For preprocess and postprocess, also around a model file.
            source = open_source(data, job.options)
            shard = shard_batches(source, job.options, ranks, job.replicas)
            provenance = provenance_of(model, job.data, source, shard, job.metrics, ranks.size)
            provenance["schema"].update(stores_outputs=job.stores_outputs, mask=job.mask or DEFAULT_MASK)
            check_ranks_agree(ranks, to.folder is not None, provenance)

            once_each = ranks.size == 1 and not shard.schema.has_index
            metrics = MetricAccumulator(job.metrics, classes_of(provenance), ranks, job.stores_outputs, once_each)
            forward = Forward(model, shard.schema, job.outputs, job.postprocess, metrics.scorers, job.with_extras)
            forward.needs_outputs, forward.notes_top_score = metrics.needs_outputs, not job.stores_outputs
            forward.copies = Copies(overlapped=bool(job.overlap))
            stack.enter_context(forward.guard.watching(ranks, model.callee.lockstep))
            resumed = find_resumption(to.folder, ranks, to.resume, forward) if to.folder and to.resume else None
            batches, skipped = shard.batches, 0
            token_labels: set[str] = set()
            steps_of = partial(steps_from, job, shard.schema, isinstance(source, Stream), resumed, token_labels)
            if resumed is not None:
                resumed.check_origin(provenance, model.callee.backend, to.shard_format, job.metrics)
                batches = resumed.remaining_batches(shard, source, steps_of, job.heartbeat())
                skipped = len(resumed.kept)
                metrics.count_stored(resumed.rows, resumed.kept)

            total = None if shard.total is None else shard.total - skipped
            forward.samples_left = None if total is None else total // len(job.replicas)
            probes = Probes(job, shard.schema)
            computed = _computed(
                job, source, batches, lambda own: probes.sampling(steps_of(own)), forward, resumed, stack
            )
            writers, heartbeat = Writers(to, ranks, provenance, resumed), job.heartbeat()
            store = partial(_store, job.stores_outputs, forward, resumed, metrics, writers, heartbeat)
            # The other ranks of a replica have the same rows.
            stores = any(ranks.rank == own[0] for own in job.replicas)
            progress = progress_of(total, job.progress if ranks.rank == 0 else False, provenance["columns"])
            with writers.keeping_rows(heartbeat):
                with progress as show, heartbeat.running(show):
                    consume_gathered(computed, store if stores else lambda rows: None, may_join=to.writer is None)
                if resumed is not None:
                    resumed.check_all_seen()
                if ranks.size > 1 and provenance["weights"] is None:  # The model may have made them in its first call.
                    check_ranks_agree(ranks, to.folder is not None, {**provenance, **model.provenance()})
                metrics.rows = rows = writers.finish()
                _check_samples(rows, source, job, shard.schema)
            if len(rows.index) > skipped and not writers.manifest.complete:
                provenance["speed"] = forward.meter.figures(len(rows.index) - skipped)

        if forward.extras:
            provenance[EXTRAS] = forward.extras
        if forward.output_device:
            provenance["output_device"] = forward.output_device
        provenance.update(probes.results(rows, provenance))
        if token_labels:
            provenance["labels_that_are_inputs"] = sorted(token_labels)
        values = {**writers.manifest.metrics, **metrics.accumulate()}
        final = ranks.run_on_rank0(
            "evaluate(): the provenance", partial(completed, provenance, writers.manifest, model)
        )
        writers.complete(rows, values, final)  # Before a metric's failure is raised, which must not cost the outputs.
    if metrics.failure is not None:
        raise mark_announced(metrics.failure)
    return Run(rows, Manifest(complete=True, metrics=values, provenance=final), to.folder and to.folder.path)


def steps_from(
    job: Evaluation,
    schema: Schema,
    is_stream: bool,
    resumed: Resumption | None,
    token_labels: set[str],
    batches: Iterator[Batch],
) -> Iterator[Step]:
    """The stage that splits and hashes batches, and adds the padding masks that ``compare`` needs."""
    steps = take_first(schema.split(batches), job.options.limit) if is_stream else schema.split(batches)
    steps = with_shifts_checked(steps, job.metrics, token_labels)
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
    uploaded: Iterator[Uploaded] = to_device(steps_of(batches), job.model, forward.copies)
    if job.overlap or (reads_ahead and job.options.preprocess is None):
        own = partial(overlap.own_copy, callee, job.postprocess is not None) if job.overlap else lambda batch: batch
        uploaded = threads.enter_context(closing(overlap.ahead(uploaded, context, own)))
    else:
        forward.meter.could_overlap = True
    uploaded = forward.meter.loading(uploaded)
    started = map(forward.start, uploaded if resumed is None else resumed.skip_done(uploaded))
    return overlap.behind(started, overlap.BATCHES_BEHIND if forward.is_on_device and job.overlap else 0)


def _store(
    stores_outputs: bool,
    forward: Forward,
    resumed: Resumption | None,
    metrics: Accumulator,
    writers: Writers,
    heartbeat: Heartbeat | Lockstep,
    rows: Rows,
) -> None:
    """Give some rows to the metrics and the writers. What may refuse them comes before what stores them."""
    indices, sections = forward.with_shares(rows)
    if resumed is not None:
        resumed.check_fields(sections)
    metrics.update(indices, **by_full_name(sections))
    left_out = SHARES if stores_outputs else "outputs"
    writers.write(indices, {name: columns for name, columns in sections.items() if name != left_out})
    heartbeat.advance(len(indices))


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
