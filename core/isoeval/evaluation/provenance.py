"""A run's provenance, and the check that all ranks have the same options and weights."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isoeval.data import digests
from isoeval.data.sources import Indexed, Stream
from isoeval.errors import IsoevalWarning
from isoeval.evaluation.sharding import RankShard
from isoeval.metrics.definitions import Metric, describe
from isoeval.models.loaded import LoadedModel
from isoeval.ranks.group import Group, same_on_all
from isoeval.runs.writer import base_provenance


def provenance_of(
    model: LoadedModel,
    data: Any,
    source: Indexed | Stream,
    shard: RankShard,
    outputs: Mapping[str, str | int] | None,
    metrics: Mapping[str, Metric],
    for_resuming: bool,
) -> dict[str, Any]:
    """Return the provenance that is known before the model's first call."""
    schema, axes = shard.schema, shard.schema.options.axes
    provenance = {**base_provenance(), **model.provenance(for_resuming)}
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
            "outputs": None if outputs is None else [[name, key] for name, key in outputs.items()],
            "flags": schema.options.flags(),
        },
        "metrics": {name: describe(metric) for name, metric in metrics.items()},
        "batch_size": source.batch_size,
        "input_stage": source.stage if schema.options.preprocess is None else digests.BATCH,
        "samples": shard.total,
    }


def completed(provenance: Mapping[str, Any], stored: Mapping[str, Any], model: LoadedModel) -> dict[str, Any]:
    """Return the provenance, merged with an earlier attempt's and with the casts, decisions and speed since."""
    late: dict[str, Any] = {
        "casts": {**stored.get("casts", {}), **model.callee.casts},
        "metrics": {**stored.get("metrics", {}), **provenance["metrics"]},
    }
    if model.decisions:
        late["decisions"] = [vars(decision) for decision in model.decisions]
    if "speed" in provenance:
        late["speed"] = provenance["speed"]
    return {**provenance, **stored, **late}


def check_ranks_agree(ranks: Group, folder: Path | None, provenance: dict[str, Any]) -> None:
    """Raise if the ranks were given different options, and warn if they have different weights."""
    metrics = [f"{name}: {text}" for name, text in provenance["metrics"].items()]
    shared = ranks.all_gather_json(
        "evaluate(): the options", [metrics, "a folder" if folder else None, provenance["weights"]]
    )
    for place, option in enumerate(("metrics", "out")):
        same_on_all([values[place] for values in shared], option, "Give every rank the same.")
    if ranks.rank == 0 and (others := [rank for rank, values in enumerate(shared) if values[2] != shared[0][2]]):
        message = (
            f"The model's weights differ between rank 0 and rank {others[0]}, so the result depends on the number of "
            "ranks. Load the same weights and buffers on every rank, or seed their initialisation."
        )
        warnings.warn(message, IsoevalWarning, stacklevel=3)
