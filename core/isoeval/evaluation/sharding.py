"""The stage that shards batches across ranks.

Batches are formed first and assigned whole. So each sample is in the same batch, and its outputs are bitwise
identical, on any number of ranks.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from isoeval.base.errors import DataError
from isoeval.data import digests
from isoeval.data.options import DataOptions
from isoeval.data.schema import Schema, Step, is_empty, settle_schema
from isoeval.data.sources import Batch, Indexed, Plan, Stream, peek
from isoeval.ranks.group import Group, alike_on_all_ranks, same_on_all
from isoeval.ranks.link import mark_announced
from isoeval.store.sections import OWN_SECTION
from isoeval.tensors.fingerprint import fingerprint

NEEDS_INDEX = (
    "On several ranks, and to resume, the batches of an iterable need an 'index' with each sample's place "
    "in the whole dataset. Add it to each batch's dict, or give a dataset or a loader."
)


@dataclass(frozen=True)
class RankShard:
    """One rank's shard of the data.

    Attributes:
        total: The number of samples on all ranks, if the data can be indexed.
        plan: Each batch's positions, if the data can be indexed.
        has_positions: Whether the source says where in the data each sample is.
    """

    schema: Schema
    batches: Iterator[Batch]
    total: int | None = None
    plan: Plan | None = None
    has_positions: bool = True


def shard_batches(
    source: Indexed | Stream, options: DataOptions, group: Group, replicas: Sequence[Sequence[int]]
) -> RankShard:
    """Return this rank's batches, and the schema inferred from the data's first batch. Every rank must call it.

    ``replicas`` has the ranks of each copy of the model, which get the same batches.
    """
    share = slice(next(n for n, ranks in enumerate(replicas) if group.rank in ranks), None, len(replicas))
    kinds = group.all_gather_json("evaluate(): the data", "an iterable" if isinstance(source, Stream) else "a dataset")
    same_on_all(kinds, "The data", "Give every rank the same kind.")
    if isinstance(source, Stream):
        return _shard_stream(source, options, group, share)
    plan = source.plan(options.limit)
    head, batches = peek(batch for batch in source.load(plan) if not is_empty(batch))
    schema = settle_schema(next(iter(head), None), source, options)
    if group.size == 1:
        _check_none_left_out(source, options)
        return RankShard(schema, batches, _count(plan), plan)
    del head, batches  # Which ends the workers that are loading every batch.
    if not _same_data(source, schema, group):
        _refuse_limit(options)
        _check_none_left_out(source, options)
        counts = group.all_gather_json("evaluate(): the shards", _count(plan))
        return RankShard(schema, source.load(plan), sum(counts[ranks[0]] for ranks in replicas), plan)
    source = _with_all_picks(source, group)
    with alike_on_all_ranks():
        _check_none_left_out(source, options)
    sizes = group.all_gather_json("evaluate(): the batches", source.keeps_batches or source.batch_size)
    same_on_all(sizes, "batch_size", "Give every rank the same.")
    plan = source.plan(options.limit)
    own = _share_of(plan, share)
    return RankShard(schema, source.load(own), _count(plan), own)


def take_first(steps: Iterator[Step], limit: int | None) -> Iterator[Step]:
    """The stage that ends a stream after its first ``limit`` samples."""
    for step in steps:
        if limit is None or step.positions.max() < limit - 1:
            yield step
            continue
        if len(wanted := np.flatnonzero(step.positions < limit)):
            yield step._replace(wanted=wanted)
        return


def _check_none_left_out(source: Indexed, options: DataOptions) -> None:
    """Refuse a batch sampler that leaves samples out: nothing tells a subset from the tails that it drops."""
    if source.keeps_batches and not options.allow_gaps and (missing := source.length - _count(source.plan())):
        raise DataError(
            f"The loader's batch sampler leaves out {missing:,} of the dataset's {source.length:,} samples. Have it "
            "keep its last batches, or pass allow_gaps=True or --allow-gaps if that is meant."
        )


def _count(plan: Plan) -> int:
    return sum(map(len, plan))


def _share_of(plan: Plan, share: slice) -> Plan:
    # A rank's first batch settles what the outputs are called, and a short one could settle that otherwise.
    if 1 < len(plan) <= share.step and len(plan[-1]) < len(plan[0]):
        return [plan[0], plan[-1]] if share.start == 0 else plan[:-1][share]
    return plan[share]


def _with_all_picks(source: Indexed, group: Group) -> Indexed:
    """Return the source with the union of all ranks' sampler picks, since each may pick its own shard of a subset."""
    sizes = group.all_gather_json("evaluate(): the sampler", [source.picked is not None, source.batch_size])
    if not any(picks for picks, _ in sizes):
        return source
    own = [np.arange(source.length)] if source.picked is None else source.picked
    lengths = group.all_gather_array("evaluate(): the picks", np.array([len(batch) for batch in own], np.int64))
    positions = group.all_gather_array("evaluate(): the subset", np.concatenate([np.empty(0, np.int64), *own]))
    picked = np.split(np.concatenate(positions), np.cumsum(np.concatenate(lengths)))
    batch_size = max(size for _, size in sizes) if source.keeps_batches else source.batch_size
    return dataclasses.replace(source, picked=picked, batch_size=batch_size)


def _shard_stream(source: Stream, options: DataOptions, group: Group, share: slice) -> RankShard:
    head, batches = peek(batch for batch in source.batches if not is_empty(batch))
    schema = settle_schema(next(iter(head), None), source, options)
    has_positions = all(batch.positions is not None for batch in head)
    if group.size == 1:
        return RankShard(schema, batches, has_positions=has_positions)
    first = _digests(list(schema.split(head))) if has_positions else None
    firsts = group.all_gather_json("evaluate(): the first batch", [first, schema.has_index or not head])
    if first is not None and all(other == first for other, _ in firsts):  # Each rank has the whole stream.
        return RankShard(schema, itertools.islice(batches, share.start, None, share.step))
    if not all(has_index for _, has_index in firsts):
        raise mark_announced(DataError(NEEDS_INDEX))
    _refuse_limit(options)
    return RankShard(schema, batches, has_positions=has_positions)


def _refuse_limit(options: DataOptions) -> None:
    if options.limit is not None:
        raise DataError("Each rank has data of its own, so limit= has no first samples. Give each the whole dataset.")


def _digests(steps: list[Step]) -> list[str]:
    """Return two hashes of some batches: one of the inputs, and one of the indices, labels and kept columns."""
    inputs = [step.sections[OWN_SECTION][digests.FIELD].values for step in steps]
    columns = [
        column for step in steps for name in ("labels", "keep") for column in step.sections.get(name, {}).values()
    ]
    return [fingerprint(inputs), fingerprint([[step.indices for step in steps], [column.values for column in columns]])]


def _same_data(source: Indexed, schema: Schema, group: Group) -> bool:
    """Return True if all ranks have the whole dataset, False if they have shards with indices, and else raise."""
    spread = np.linspace(0, source.length - 1, min(source.probes, source.length))
    probes = [[position] for position in spread.astype(np.int64).tolist()]

    def probe() -> list[str]:
        return _digests(list(schema.split(source.load(probes))))

    first = probe()
    seen = group.all_gather_json("evaluate(): a few samples", [source.length, first, schema.has_index or not probes])
    if all(other[:2] == seen[0][:2] for other in seen):
        return True
    if all(indexed for _, _, indexed in seen):  # The same samples may still differ each time, as random crops do.
        return all((length, hashes[1]) == (seen[0][0], seen[0][1][1]) for length, hashes, _ in seen)
    if any(group.all_gather_json("evaluate(): the samples again", probe() != first)):
        raise mark_announced(
            DataError(
                "The samples differ each time they are loaded, so it cannot be checked that every rank has the whole "
                "dataset and not a shard. Give each sample an 'index', or turn the random transforms off."
            )
        )
    rank = next(rank for rank, other in enumerate(seen) if other[:2] != seen[0][:2])
    raise mark_announced(
        DataError(
            f"The data differs between rank 0 ({seen[0][0]:,} samples) and rank {rank} ({seen[rank][0]:,} samples). "
            "Give every rank the whole dataset, in one order, and evaluate will share it out; "
            "or give each sample an 'index'."
        )
    )
