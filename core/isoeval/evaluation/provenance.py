"""What a run records of where it came from, and what every rank has to agree on."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isoeval.errors import IsoevalWarning
from isoeval.evaluation.sources import Indexed, Stream
from isoeval.models.model import Model
from isoeval.ranks.group import Group, same_on_all
from isoeval.runs.writer import base_provenance


def provenance_of(
    model: Model, data: Any, source: Indexed | Stream, folder: Path | None, **choices: Any
) -> dict[str, Any]:
    """Return what is known before the first batch. Of the choices of fields, those that rename any are recorded."""
    provenance = {**base_provenance(), **model._provenance(for_resuming=folder is not None)}
    provenance["versions"].update(model.backend.versions)
    provenance["data"] = os.fsdecode(data) if isinstance(data, (str, os.PathLike)) else type(data).__qualname__
    provenance.update({name: str(dict(value)) for name, value in choices.items() if isinstance(value, Mapping)})
    return {**provenance, "batch_size": source.batch_size, "input_stage": source.stage}


def completed(provenance: Mapping[str, Any], stored: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Return the provenance with what an earlier attempt has stored, and what the model has done since."""
    late: dict[str, Any] = {"casts": {**stored.get("casts", {}), **model._callee.casts}}
    if model.decisions:
        late["decisions"] = [vars(decision) for decision in model.decisions]
    return {**provenance, **stored, **late}


def check_ranks_agree(ranks: Group, metrics: list[str], folder: Path | None, provenance: dict[str, Any]) -> None:
    """Raise if the ranks were given other options, and warn if they were given other weights."""
    shared = ranks.share("evaluate(): the options", [metrics, "a folder" if folder else None, provenance["weights"]])
    for place, option in enumerate(("metrics", "out")):
        same_on_all([values[place] for values in shared], option, "Give every rank the same.")
    if ranks.rank == 0 and (others := [rank for rank, values in enumerate(shared) if values[2] != shared[0][2]]):
        message = (
            f"The model's weights differ between rank 0 and rank {others[0]}, so the result depends on the number of "
            "ranks. Load the same weights and buffers on every rank, or seed their initialisation."
        )
        warnings.warn(message, IsoevalWarning, stacklevel=3)
