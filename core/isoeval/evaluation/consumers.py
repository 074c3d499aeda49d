"""Consumers: the last pipeline stage, which receives each batch's rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from isoeval.data.schema import Columns
from isoeval.host import Array
from isoeval.metrics.fields import SHARES
from isoeval.protocols import Writer
from isoeval.runs.sections import is_private
from isoeval.runs.writer import RunWriter


class Consumer(Protocol):
    """Receives batches. It must copy what it keeps, and must not modify them."""

    def update(self, indices: Array, sections: Columns) -> None:
        """Receive one batch's rows."""


@dataclass(frozen=True)
class RunConsumer:
    """Writes the rows to the run: the outputs, or else the per-sample metric contributions ("shares")."""

    writer: RunWriter
    stores_outputs: bool

    def update(self, indices: Array, sections: Columns) -> None:
        left_out = SHARES if self.stores_outputs else "outputs"
        self.writer.write(indices, {name: part for name, part in sections.items() if name != left_out}, len(indices))


@dataclass(frozen=True)
class WriterConsumer:
    """Passes a copy of the rows to the user's writer."""

    writer: Writer
    stores_outputs: bool

    def update(self, indices: Array, sections: Columns) -> None:
        rows = {
            section: {name: column.copy().rows() for name, column in columns.items()}
            for section, columns in sections.items()
            if not is_private(section) and (self.stores_outputs or section != "outputs")
        }
        if rows:
            self.writer.write(index=indices.copy(), **rows)
