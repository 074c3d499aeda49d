"""One rank's batches, through the model and into the run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from isoeval.accumulate.means import MeanMetrics
from isoeval.errors import DataError, IsoevalWarning
from isoeval.evaluation import digests
from isoeval.evaluation.progress import progress_of
from isoeval.evaluation.resuming import Earlier
from isoeval.evaluation.steps import Sections, Step, Stepper
from isoeval.host import Array
from isoeval.models.model import BatchCall
from isoeval.protocols import Writer
from isoeval.ranks.group import Group
from isoeval.ranks.watch import Watch
from isoeval.runs.occupancy import occupying
from isoeval.runs.run import OWN_SECTION, Run
from isoeval.runs.sinks import FolderSink
from isoeval.runs.writer import RunWriter
from isoeval.tensors.indices import describe_gaps


@dataclass(frozen=True)
class Loop:
    """``writer`` is the user's own, and ``earlier`` is what there is to go on from."""

    ranks: Group
    stepper: Stepper
    means: MeanMetrics
    writer: Writer | None
    earlier: Earlier | None
    allow_gaps: bool
    progress: bool | None

    def run(self, steps: Iterator[Step], call: BatchCall, store: RunWriter, total: int | None) -> Run:
        """Return all ranks' rows, as a run that is not yet complete. ``total`` counts the earlier ones too."""
        ranks, earlier, sink, watch = self.ranks, self.earlier, store._sink, Watch(self.ranks)
        total = total and total - (0 if earlier is None else len(earlier.run))
        try:
            with (
                occupying(sink.folder if ranks.rank == 0 else None),
                progress_of(total, self.progress if ranks.rank == 0 else False) as show,
                watch.running(show),
            ):
                for step in steps:
                    left = None if total is None else (total - watch.total) // (ranks.size * len(step.indices))
                    watch.advance(self._keep(step, self.stepper.compute(step, call, left), store))
            if earlier is not None:
                earlier.check_all_seen()
            run = store._finish()
            indexed = any(ranks.share("evaluate(): the index", self.stepper.carries_index))
            _check_samples(run, indexed and not self.allow_gaps)
        except BaseException:
            store._abandon()
            if earlier is not None and earlier.refused and isinstance(sink, FolderSink):
                sink.take_back()  # An iterable may show only at its end that it is other data.
            elif not watch.total:
                sink.discard_if_empty()
            raise
        return run

    def _keep(self, step: Step, sections: Sections, store: RunWriter) -> int:
        """Count and store those rows of a computed batch that are new, and return their number."""
        index = step.indices
        if self.earlier is not None:
            index, sections = self.earlier.new_rows(step, sections)
        self.means.update(index, sections["outputs"], sections.get("labels", {}))
        store._write_columns(index, sections, len(index))
        if self.writer is not None:
            _hand_over(self.writer, index, sections)
        return len(index)


def _hand_over(writer: Writer, indices: Array, sections: Sections) -> None:
    rows = {
        section: {name: column.copy().rows() for name, column in columns.items()}
        for section, columns in sections.items()
        if section != OWN_SECTION
    }
    writer.write(index=indices.copy(), **rows)


def _check_samples(run: Run, no_gaps: bool) -> None:
    if not len(run):
        raise DataError("The data is empty: it has no samples. Check its source; an iterator can be used only once.")
    if no_gaps and (gaps := describe_gaps(run.index, None)):
        raise DataError(f"In the data's 'index', {gaps}. Pass allow_gaps=True or --allow-gaps if that is meant.")
    for index, first, later in run._sections[OWN_SECTION].repeats(digests.FIELD):
        if len(other := index[digests.differ(np.asarray(first), np.asarray(later))]):
            message = (
                f"Index {other[0]} came twice with different inputs, and only the first counts. "
                "If these are two samples, number them by their place in the whole data set."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=4)
            break
