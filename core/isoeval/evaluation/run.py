"""A run: the rows, metrics and provenance of one evaluation."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.base.columns import Field, Rows
from isoeval.base.errors import DataError, IsoevalWarning, MismatchError, UnsupportedError
from isoeval.base.host import Array, as_numbers
from isoeval.base.paths import PathLike
from isoeval.base.sizes import whole_number
from isoeval.base.text import counted, first_few, quoted
from isoeval.evaluation.padding import padded
from isoeval.metrics.definitions import Metrics
from isoeval.metrics.scorecards import score
from isoeval.store.files import open_folder
from isoeval.store.manifest import Manifest
from isoeval.store.reader import read_folder
from isoeval.store.sections import Sections
from isoeval.tensors.batches import to_index


class Run:
    """The result of an evaluation, as ``evaluate`` and ``open_run`` return it.

    Attributes:
        path: Its folder, or None for a run that is only in memory.
        complete: Whether writing finished.
        index: The sample indices, ascending.
        fields: The type of each field, by its name ``section/field``.
        metrics: The metrics, by name.
        provenance: Where it came from: backend, versions, device, numeric state, the weights' fingerprint.
    """

    def __init__(self, sections: Sections, manifest: Manifest, path: Path | str | None = None) -> None:
        self._sections = sections
        self.path = path
        self.complete = manifest.complete
        self.metrics: dict[str, Any] = dict(manifest.metrics)
        self.provenance: dict[str, Any] = dict(manifest.provenance)
        self.fields: dict[str, Field] = dict(sections.fields)
        self.index: Array = sections.index

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        where = "in memory" if self.path is None else repr(str(self.path))
        state = "" if self.complete else ", incomplete"
        return f"<Run {where}{state}: {counted(len(self), 'sample')}, fields {quoted(self.fields)}>"

    def read(self, field: str, index: Any = None, *, pad: bool = False, fill: float | None = None) -> Rows:
        """Return a field's rows as NumPy, by ascending index.

        Rows of differing shapes come as a list of arrays, and text as a list of strings.

        Args:
            field: ``"section/field"``, or the field alone if one section has it.
            index: The samples to read, in the order wanted, or a slice of ``run.index``. By default all.
            pad: Whether to pad rows of differing shapes, at the end of each axis, into one array.
            fill: What to pad with: by default NaN for floats, and else 0. Giving it turns ``pad`` on.
        """
        section, name = self._sections.locate(field)
        rows = section.read(name, self.index if index is None else self._present(index))
        return padded(field, section.fields[name], rows, fill) if pad or fill is not None else rows

    def to_pandas(self, fields: Iterable[str] | None = None) -> Any:
        """Return a ``pandas.DataFrame`` indexed by sample, with a ``section/field`` column per field (default: all).

        A cell holds a number, a string, or a row as a NumPy array. All of it is read into memory.
        """
        try:
            pandas = import_module("pandas")
        except ImportError:
            raise UnsupportedError("to_pandas needs pandas. Install it: pip install pandas") from None
        columns = {}
        for name in self._names(fields):
            rows = self.read(name)
            flat = isinstance(rows, np.ndarray) and rows.ndim == 1
            kind = None if len(rows) and isinstance(rows[0], str) else object
            columns[name] = as_numbers(np.asarray(rows)) if flat else pandas.Series(list(rows), self.index, kind)
        return pandas.DataFrame(columns, pandas.Index(self.index, name="index", copy=True))

    def score(
        self,
        metrics: Metrics = (),
        *,
        by: str | Sequence[str] | None = None,
        at_least: Mapping[str, float] | None = None,
    ) -> dict[Any, Any]:
        """Return metrics of the stored rows, by name. It needs no model, data or framework, and changes nothing.

        Args:
            metrics: Names, functions, metric objects or ``Metric`` objects, as ``evaluate`` takes them.
            by: A kept column or a label. The result is then a dict from each of that column's values to its metrics.
                A list of columns crosses them, and the keys are tuples.
            at_least: A floor for some metrics, also in each slice. A value that misses it raises ``MismatchError``.

        >>> import isoeval
        >>> data = {"x": [0, 1, 1, 0], "labels": [0, 1, 0, 0], "source": ["web", "web", "app", "app"]}
        >>> isoeval.evaluate(lambda x: x, data, keep="source").score("accuracy", by="source")
        {'app': {'accuracy': 0.5}, 'web': {'accuracy': 1.0}}
        """
        if at_least and not self.complete:
            raise MismatchError("FAIL  the run is incomplete. Resume it before it is gated.")
        if not self.complete and len(self):
            message = f"The run is incomplete, so its metrics are those of its {counted(len(self), 'sample')} so far."
            warnings.warn(message, IsoevalWarning, stacklevel=2)
        return score(self._sections, self.index, self.provenance, metrics, by, at_least)

    def verify(self) -> None:
        """Read every shard, and raise ``RunError`` for the first that is damaged."""
        self._sections.verify()

    def batches(
        self, batch_size: int, fields: Iterable[str] | None = None, *, pad: bool = False, fill: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield ``{"index": ..., "section/field": ...}`` by ascending index, in bounded memory.

        ``pad`` and ``fill`` are as in ``read``. Each batch is padded to its own longest row.
        """
        batch_size = whole_number(batch_size, "batch_size")
        names = self._names(fields)
        step = max(self._sections.rows_per_window(names) // batch_size, 1) * batch_size
        batches = self._batches(names, batch_size, step)
        if not pad and fill is None:
            return batches
        kinds = {name: section.fields[field] for name in names for section, field in [self._sections.locate(name)]}
        return ({**batch, **{n: padded(n, kind, batch[n], fill) for n, kind in kinds.items()}} for batch in batches)

    def _names(self, fields: Iterable[str] | None) -> list[str]:
        return list(self.fields if fields is None else [fields] if isinstance(fields, str) else fields)

    def _batches(self, names: list[str], batch_size: int, step: int) -> Iterator[dict[str, Any]]:
        for first in range(0, len(self), step):
            index = self.index[first : first + step]
            window = {"index": index.copy(), **{name: self.read(name, index) for name in names}}
            for start in range(0, len(index), batch_size):
                yield {name: rows[start : start + batch_size] for name, rows in window.items()}

    def _present(self, index: Any) -> Array:
        wanted = self.index[index] if isinstance(index, slice) else to_index(index)
        places = np.searchsorted(self.index, wanted).clip(max=len(self) - 1)
        absent = wanted[self.index[places] != wanted] if len(self) else wanted
        if len(absent):
            raise DataError(f"The run has no sample {first_few(absent, len(absent))}. See run.index.")
        return wanted


def sections_of(run: Run) -> Sections:
    """Return the ``Sections`` that hold a run's rows."""
    return run._sections


def open_run(path: PathLike) -> Run:
    """Open a run folder for reading. A shard's checksum is checked when its rows are first read.

    It also opens a folder of ``<section>-<12 digits>.npz`` shards from another tool.

    >>> import tempfile, isoeval
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with isoeval.NpzWriter(folder) as writer:
    ...         writer.write(index=[1, 0], outputs={"score": [0.25, 0.75]})
    ...     open_run(folder).read("outputs/score")
    array([0.75, 0.25])
    """
    folder = open_folder(path, "A run")
    return Run(*read_folder(folder), folder.path)
