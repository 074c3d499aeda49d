"""Opening the two sides of a comparison (the reference and the candidate) as runs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.base.blocks import Block
from isoeval.base.closeness import coarsest, default_tolerance
from isoeval.base.columns import Field, Rows
from isoeval.base.differences import Differences
from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.numerics import recorded_precision
from isoeval.base.references import is_reference
from isoeval.base.trees import UNNAMED, flatten, items_of, kind_of
from isoeval.data.array_files import is_array_file, load_arrays
from isoeval.evaluation.forward import EXTRAS
from isoeval.evaluation.probes import PADDING
from isoeval.evaluation.run import Run, open_run, sections_of
from isoeval.models.files import as_bytes, is_model_file, is_model_path
from isoeval.models.loading import module_within
from isoeval.models.model import Model
from isoeval.store.blocks import BlockShard
from isoeval.store.manifest import Manifest
from isoeval.store.sections import Sections
from isoeval.tensors.batches import to_columns, to_index
from isoeval.tensors.convert import as_backend
from isoeval.tensors.leaves import tensor_backend

# These sections hold the data, not what a model made of it.
DATA_SECTIONS = ("labels", "inputs", "keep")

ROLES = ("reference", "candidate")

# One name, or the reference's and the candidate's.
Backends = str | Sequence[str | None] | None

_PLAIN = "arrays"


@dataclass(frozen=True)
class Side:
    """A run and its display name. The fields of plain arrays belong to no section."""

    title: str
    run: Run
    plain: bool = False

    @cached_property
    def fields(self) -> dict[str, str]:
        """A map from each field's user-facing name to its name in the run."""
        return {name.removeprefix(f"{_PLAIN}/") if self.plain else name: name for name in self.run.fields}

    def short_name(self, field: str) -> str:
        """Return a field's name without its section."""
        return field if self.plain else sections_of(self.run).locate(field)[1]

    def section(self, field: str) -> str | None:
        return None if self.plain else sections_of(self.run).locate(field)[0].name

    def holds_data(self, field: str) -> bool:
        """Return whether a field is data, not a result. In a data-only run not made by ``evaluate``, none is."""
        return self.section(field) in DATA_SECTIONS and self._has_results

    @cached_property
    def _has_results(self) -> bool:
        return "input_stage" in self.run.provenance or any(self.section(f) not in DATA_SECTIONS for f in self.fields)

    @cached_property
    def padded_axes(self) -> Mapping[str, int | None]:
        """For each output that was seen to have the mask's shape, its axis of positions or None."""
        found = self.run.provenance.get(PADDING)
        return found if isinstance(found, Mapping) else {}

    @cached_property
    def precision(self) -> str:
        """The lowest precision that the run records, or that one of its outputs has."""
        dtypes = (self.kind(name).dtype for name in self.fields if not self.holds_data(name))
        return coarsest(recorded_precision(self.run.provenance), *dtypes)

    @cached_property
    def extras(self) -> set[str]:
        """The fields that are no outputs of an ordinary run, such as those of a cache."""
        return {name if self.plain else f"outputs/{name}" for name in self.run.provenance.get(EXTRAS) or ()}

    def kind(self, field: str) -> Field:
        """Return a field's dtype and shape."""
        return self.run.fields[self.fields[field]]


def is_model_source(side: Any) -> bool:
    """Return whether a side is a model, which has to be evaluated first."""
    if isinstance(side, (str, os.PathLike)):
        text = os.fsdecode(side)
        return (not os.path.isdir(text) and (is_reference(text) or text.endswith(".py"))) or is_model_path(text)
    return callable(module_within(side)) or as_bytes(side) is not None


def backends_of(sides: Sequence[Any], backend: Backends) -> list[str | None]:
    """Return the backend that is named for each side. One name is for each model, or if an engine's, for each file."""
    if backend is None:
        return [None, None]
    if isinstance(backend, Sequence) and not isinstance(backend, str):
        if len(backend) != 2:
            raise DataError(f"backend= takes one name, or the reference's and the candidate's, not {len(backend)}.")
        for role, side, own in zip(ROLES, sides, backend, strict=True):
            if own is not None and not is_model_source(side):
                raise DataError(f"The {role} is no model, so it has no backend. Give None for it, or - in a command.")
        return [own and as_backend(own).name for own in backend]
    chosen = as_backend(backend)
    is_its_own = is_model_source if "tensors" in chosen.capabilities else _is_file
    names = [chosen.name if is_its_own(side) else None for side in sides]
    if not any(names):
        raise DataError(f"Neither side is a model that the {chosen.name} backend could run. Leave the backend out.")
    if all(map(_is_file, sides)) and _identity(sides[0]) == _identity(sides[1]):
        raise DataError(f"The file would be compared with itself on {chosen.name}. Name a backend for each side.")
    return names


def _is_file(side: Any) -> bool:
    return is_model_file(os.fsdecode(side)) if isinstance(side, (str, os.PathLike)) else as_bytes(side) is not None


def _identity(file: Any) -> Any:
    return as_bytes(file) or os.path.realpath(file)


def title_of(side: Any, role: str, backend: str | None = None) -> str:
    """Return a side's path or source string if it has one, else its role; with its backend, if that was named."""
    if backend is not None:
        return f"{title_of(side, role)} on {backend}"
    if isinstance(side, (str, os.PathLike)):
        return os.fsdecode(side)
    if isinstance(side, Run) and side.path is not None:
        return str(side.path).removeprefix(os.path.join(os.getcwd(), ""))
    return side.name if isinstance(side, Model) and (is_reference(side.name) or is_model_path(side.name)) else role


def open_side(side: Any, role: str) -> Side:
    """Return a run, a run folder, an array file or arrays as a side."""
    title = title_of(side, role)
    if isinstance(side, (str, os.PathLike)):
        side = load_arrays(title) if is_array_file(title) and not os.path.isdir(title) else open_run(side)
    if isinstance(side, Run):
        return Side(title, side)
    flatten(side)  # Refuses a tree that contains itself.
    fields = _named(side, role)
    index = to_index(fields.pop("index")) if "index" in fields else None
    found = side_of_arrays(title, fields, index)
    for section in sections_of(found.run).values():
        section.check_repeats()
        for name, kind in section.fields.items():
            for repeated, first, later in section.repeats(name):
                if len(others := repeated[_differ(kind, first, later)]):
                    raise DataError(
                        f"The {role}'s 'index' has {others[0]} twice, with different rows of {name!r}. 'index' must "
                        "number the samples: give an output of that name another."
                    )
    return found


def side_of_arrays(title: str, fields: Mapping[str, Any], index: Array | None = None) -> Side:
    """Return arrays that have a row for each sample as a side."""
    columns = to_columns(fields, None if index is None else len(index))
    rows = len(next(iter(columns.values()))) if columns else 0
    block = Block(np.arange(rows) if index is None else index, columns)
    return Side(
        title, Run(Sections({_PLAIN: [BlockShard(block)]} if rows else {}), Manifest(complete=True)), plain=True
    )


def _differ(kind: Field, first: Rows, later: Rows) -> Array:
    """Return which repeated rows differ beyond rounding, which may vary when a sampler pads another batch with them."""
    found = Differences(len(first), None, equal_nan=True)
    found.update(first, later)
    return found.errors()[0] > default_tolerance(kind.dtype)


def _named(side: Any, role: str, prefix: str = "") -> dict[str, Any]:
    kind = kind_of(side)
    if kind is None and not (tensor_backend(side) or isinstance(side, np.ndarray)):
        raise DataError(
            f"The {role} is a value of type {type(side).__qualname__}. Give a run, a run folder, a dict of arrays, "
            "or a model together with data=."
        )
    if kind in (None, "list") or (kind == "tuple" and not any(map(tensor_backend, side))):
        return {UNNAMED: side}
    keys, values = items_of(side, str(kind))
    fields = {}
    for key, value in zip(keys or [f"{UNNAMED}_{place}" for place in range(len(values))], values, strict=True):
        if isinstance(value, Mapping):
            fields.update(_named(value, role, f"{prefix}{key}."))
        elif value is not None:
            fields[f"{prefix}{key}"] = value
    return fields
