"""Dumping each model call's inputs and outputs to a run folder."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from isoeval.base.paths import PathLike
from isoeval.base.trees import named_leaves
from isoeval.store.folder_writers import NpzWriter
from isoeval.tensors.leaves import shape_of


class Dump:
    """Writes one row per sample. A value with no batch axis is stored whole with every sample."""

    def __init__(self, folder: PathLike) -> None:
        self._writer = NpzWriter(folder, sync=False, group=False)
        self._has_rows: dict[tuple[str, str], bool] = {}
        self.close = weakref.finalize(self, self._writer.close)

    def add(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Write one call and flush at once, since a dump is for debugging."""
        sections = {"inputs": named_leaves(inputs), "outputs": named_leaves(outputs)}
        shapes = (shape_of(value) for fields in sections.values() for value in fields.values())
        rows = next((shape[0] for shape in shapes if shape), 1)
        for section, fields in sections.items():
            for name, value in fields.items():
                fits = (shape_of(value) or getattr(value, "shape", ()))[:1] == (rows,)
                if not self._has_rows.setdefault((section, name), fits) or not fits:
                    fields[name] = [value] * rows
        self._writer.write(None, **sections)
        self._writer.flush()
