"""The end of the pipeline: what takes each batch's rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from isoeval.data.schema import Columns
from isoeval.host import Array
from isoeval.protocols import Writer
from isoeval.runs.sections import OWN_SECTION
from isoeval.runs.writer import RunWriter


class Consumer(Protocol):
    """Takes batches. It must copy what it keeps, and change nothing."""

    def update(self, indices: Array, sections: Columns) -> None:
        """Take one batch's rows."""


@dataclass(frozen=True)
class RunConsumer:
    """Stores the rows in the run."""

    writer: RunWriter

    def update(self, indices: Array, sections: Columns) -> None:
        self.writer.write(indices, sections, len(indices))


@dataclass(frozen=True)
class WriterConsumer:
    """Gives the user's own writer a copy of the rows."""

    writer: Writer

    def update(self, indices: Array, sections: Columns) -> None:
        rows = {
            section: {name: column.copy().rows() for name, column in columns.items()}
            for section, columns in sections.items()
            if section != OWN_SECTION
        }
        self.writer.write(index=indices.copy(), **rows)
