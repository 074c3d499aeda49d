"""A run's provenance, and the check that all ranks have the same options and weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from isoeval.base.errors import ModelError
from isoeval.base.processes import processor
from isoeval.base.redacting import redacted
from isoeval.data import digests
from isoeval.data.sources import Indexed, Stream
from isoeval.evaluation.sharding import RankShard
from isoeval.metrics.definitions import Metric, describe, recorded_texts
from isoeval.models.callees import Callee
from isoeval.models.loaded import LoadedModel
from isoeval.models.weights import weights_of
from isoeval.ranks.group import Group, same_on_all
from isoeval.ranks.link import mark_announced
from isoeval.store.manifest import Manifest, base_provenance
from isoeval.tensors.codec import pack, unpack


def provenance_of(
    model: LoadedModel,
    data: Any,
    source: Indexed | Stream,
    shard: RankShard,
    metrics: Mapping[str, Metric],
    ranks: int,
) -> dict[str, Any]:
    """Return the provenance that is known before the model's first call."""
    schema, axes = shard.schema, shard.schema.options.axes
    provenance = {**base_provenance(), **model.provenance()}
    provenance["versions"].update(model.callee.backend.versions)
    return {
        **provenance,
        "data": os.fsdecode(data) if isinstance(data, (str, os.PathLike)) else type(data).__qualname__,
        "columns": schema.describe(shard.total),
        "schema": {
            "inputs": list(schema.inputs),
            "stacked": schema.layout.roles.stacks,
            "preprocessed": schema.options.preprocess is not None,
            "labels": list(schema.labels),
            "keep": list(schema.keep),
            "batch_axis": {**({"*": axes.default} if axes.default else {}), **axes.named},
            "classes": None if schema.classes is None else list(schema.classes.names),
            "flags": schema.options.flags(),
        },
        "metrics": {name: describe(metric) for name, metric in metrics.items()},
        "batch_size": source.batch_size,
        "input_stage": source.stage if schema.options.preprocess is None else digests.BATCH,
        "samples": shard.total,
        "ranks": ranks,
        "processor": processor(),
    }


def completed(provenance: Mapping[str, Any], earlier: Manifest, model: LoadedModel) -> dict[str, Any]:
    """Return the provenance, merged with an earlier attempt's and with the casts, decisions and speed since."""
    stored = earlier.provenance
    late: dict[str, Any] = {
        "casts": {**stored.get("casts", {}), **model.callee.casts},
        "metrics": {**recorded_texts(stored), **provenance["metrics"]},
    }
    if model.decisions:
        late["decisions"] = [vars(decision) for decision in model.decisions]
    if "speed" in provenance:
        late["speed"] = provenance["speed"]
    return dict(redacted({**provenance, **stored, **late}))


def weights_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Say how the weights or model files of two provenances differ, or return None."""
    if any(own.get("model_ranks", 1) > 1 and own.get("weights") is None for own in (old, new)):
        old, new = ({**own, "weights": None} for own in (old, new))  # A model_group's parts make no known whole.
    for key, what in (("weights", "model's weights have"), ("file", "model file has")):
        if old.get(key) != new.get(key):
            return f"the {what} changed, from the fingerprint {old.get(key)} to {new.get(key)}"
    if old.get("origin") != new.get("origin"):
        return f"the model has changed from {old.get('origin')} to {new.get('origin')}"
    # A function may load its modules at its first call, so it need not hold the same ones yet.
    before, after = (provenance.get("held_weights") or [] for provenance in (old, new))
    if [names for names, _ in before] == [names for names, _ in after] and before != after:
        return "the weights of a module that the function holds, or of a rank's part of the model, have changed"
    return None


def check_ranks_agree(ranks: Group, has_folder: bool, provenance: dict[str, Any]) -> None:
    """Raise if the ranks were given different options or weights."""
    if ranks.size == 1:
        return
    metrics = [f"{name}: {text}" for name, text in provenance["metrics"].items()]
    weights = {key: provenance.get(key) for key in ("weights", "file", "held_weights", "origin")}
    shared = ranks.all_gather_json("evaluate(): the options", [metrics, "a folder" if has_folder else None, weights])
    for place, option in enumerate(("metrics", "out")):
        same_on_all([values[place] for values in shared], option, "Give every rank the same.")
    if others := [rank for rank, values in enumerate(shared) if weights_change(shared[0][2], values[2])]:
        raise mark_announced(
            ModelError(
                f"The model's weights differ between rank 0 and rank {others[0]}, so the result would belong to "
                "neither. Load the same weights and buffers on every rank, or seed their initialisation. During "
                "data-parallel training, give the wrapper and not the module within it. If the ranks hold one model "
                "together, give their process group as model_group=."
            )
        )


@contextmanager
def rank0_statistics(callee: Callee, ranks: Group) -> Iterator[None]:
    """Lend every rank the running statistics of rank 0, in a data-parallel wrapper: training gives each its own."""
    with ExitStack() as undo:
        if ranks.size > 1:
            weights = weights_of(callee.backend, callee.module) if callee.is_data_parallel else {}
            own = [w for name, w in weights.items() if name.rpartition(".")[2] in ("running_mean", "running_var")]
            message = pack(None, [weight.read() for weight in own] if ranks.rank == 0 else [])
            first = unpack(ranks.all_gather_bytes("evaluate(): the running statistics", message)[0])[1]
            for weight, values in zip(own, first, strict=False) if ranks.rank else ():
                undo.callback(weight.write, np.array(weight.read()))
                weight.write(values)
        yield
