"""The end of the pipeline: what takes each batch's rows."""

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
    """Takes batches. It must copy what it keeps, and change nothing."""

    def update(self, indices: Array, sections: Columns) -> None:
        """Take one batch's rows."""


@dataclass(frozen=True)
class RunConsumer:
    """Stores the rows in the run: their outputs, or else their shares of the metrics."""

    writer: RunWriter
    stores_outputs: bool

    def update(self, indices: Array, sections: Columns) -> None:
        left_out = SHARES if self.stores_outputs else "outputs"
        self.writer.write(indices, {name: part for name, part in sections.items() if name != left_out}, len(indices))


@dataclass(frozen=True)
class WriterConsumer:
    """Gives the user's own writer a copy of the rows."""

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
