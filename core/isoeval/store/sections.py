"""The sections of a run, and where in their shards each sample's row is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from isoeval.base.blocks import locate
from isoeval.base.columns import Column, Rows, assemble, column_of, is_consecutive, is_dense, widened
from isoeval.base.errors import DataError
from isoeval.base.host import Array, host_dtype
from isoeval.base.indices import LABEL_KEYS, check_repeats, first_copies, later_copies
from isoeval.base.text import quoted
from isoeval.store.shards import Shard

# The section in which evaluate keeps what only isoeval reads, such as each sample's input fingerprint.
OWN_SECTION = "_isoeval"
# Its field that is False at the padding of the inputs.
MASK_FIELD = "mask"
# The section that has each sample's share of the built-in metrics, in a run without its outputs.
SHARES = "_isoeval_shares"

WINDOW_BYTES = 32 * 1024**2
_REPEATS_AT_ONCE = 4096


def is_private(section: str) -> bool:
    """Return whether a section is one that only isoeval reads."""
    return section in (OWN_SECTION, SHARES)


class Section:
    """The shards of one section. If a sample is in several shards, the earliest shard's row is used."""

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        self.name = name
        self.shards = shards
        self.fields = dict(shards[0].fields)
        for shard in shards[1:]:
            for field, kind in self.fields.items():
                places = ("in one shard", "in another")
                self.fields[field] = widened(f"{name}/{field}", kind, shard.fields[field], places)
        parts = [shard.indices() for shard in shards]
        self._starts = np.cumsum([0, *map(len, parts)])
        written = np.concatenate(parts)
        self.index, firsts = first_copies(written)
        self._later = later_copies(written, self.index, firsts)[0]
        self.rows = len(written)
        self.labels = [f for f in self.fields if name == "labels" or (f in LABEL_KEYS and name != "outputs")]
        self._repeated = written[self._later]
        self._firsts = None if self.index is written else firsts

    def read(self, field: str, index: Array) -> Rows:
        """Return the rows of samples that the section has, in the order asked for."""
        places = np.searchsorted(self.index, index)
        return self._rows_at(field, places if self._firsts is None else self._firsts[places])

    def peek(self, field: str, index: Array) -> Rows:
        """Like ``read``, but rows that are consecutive in one shard come as a view, which must not be changed."""
        if len(index) and self._firsts is None and is_dense(self.fields[field]):
            places = np.searchsorted(self.index, index)
            number = int(np.searchsorted(self._starts, places[0], "right")) - 1
            if is_consecutive(places) and places[-1] < self._starts[number + 1]:
                column = self.shards[number].load(field).take(places - self._starts[number])
                if column.shapes is None:
                    return np.require(column.values, host_dtype(self.fields[field].dtype), ["C", "A"])
        return self.read(field, index)

    @property
    def shard_starts(self) -> Array:
        """Each shard's first sample, if the shards are in order."""
        starts = self._starts[: -1 if self._firsts is None else 0]
        return np.take(self.index, starts[starts < len(self.index)])

    def check_repeats(self) -> None:
        """Raise if a sample was written twice with different labels."""
        for field in self.labels:
            for repeats in self.repeats(field):
                check_repeats(f"{self.name}/{field}", *repeats)

    def repeats(self, field: str) -> Iterator[tuple[Array, Rows, Rows]]:
        """Yield the indices that were written more than once, with their first rows and their later rows."""
        for start in range(0, len(self._later), _REPEATS_AT_ONCE):
            part = slice(start, start + _REPEATS_AT_ONCE)
            index = self._repeated[part]
            yield index, self.read(field, index), self._rows_at(field, self._later[part])

    def _rows_at(self, field: str, positions: Array) -> Rows:
        return assemble(self.fields[field], len(positions), self._pieces(field, positions))

    def _pieces(self, field: str, positions: Array) -> Iterator[tuple[Array, Column]]:
        for number, places, within in locate(self._starts, positions):
            yield places, self.shards[number].load(field).take(within)


class Sections(dict[str, Section]):
    """A run's sections, by name. ``index`` has the samples that all of them have, ascending."""

    def __init__(self, shards: Mapping[str, Sequence[Shard]]) -> None:
        super().__init__({name: Section(name, parts) for name, parts in shards.items()})
        indices = [section.index for section in self.values()]
        self.index: Array = reduce(_in_both, indices) if indices else np.empty(0, np.int64)
        self.index.flags.writeable = False
        self.places = {
            f"{section.name}/{field}": (section, field) for section in self.values() for field in section.fields
        }
        self.all_fields = {name: section.fields[field] for name, (section, field) in self.places.items()}
        self.fields = {
            name: section.fields[field]
            for name, (section, field) in self.places.items()
            if not is_private(section.name)
        }

    def locate(self, field: str) -> tuple[Section, str]:
        """Return a field's section and short name, given its full name or an unambiguous short name."""
        if field in self.places:
            return self.places[field]
        matches = [name for name in self.fields if self.places[name][1] == field]
        if len(matches) != 1:
            problem = f"has several fields {field!r}" if matches else f"has no field {field!r}"
            raise DataError(f"The run {problem}. Use one of: {quoted(matches or self.fields)}.")
        return self.places[matches[0]]

    def column(self, field: str, index: Array) -> Column:
        """Return a copy of some samples' rows."""
        section, name = self.places[field]
        return column_of(section.fields[name], section.read(name, index))

    def windows(
        self, fields: Sequence[str], index: Array, rows: int | None = None
    ) -> Iterator[tuple[Array, dict[str, Column]]]:
        """Yield samples in bounded memory, perhaps as views: in chunks of at most ``rows``, or else shard by shard."""
        places = {field: self.places[field] for field in fields}
        step = min(self.rows_per_window(fields), rows or len(index))
        starts = [] if rows else [section.shard_starts for section, _ in places.values()]
        for part in np.split(index, np.searchsorted(index, np.unique(np.concatenate([index[:1], *starts])))):
            for start in range(0, len(part), step):
                indices = part[start : start + step]
                yield indices, {f: column_of(s.fields[n], s.peek(n, indices)) for f, (s, n) in places.items()}

    def rows_per_window(self, names: Iterable[str], window_bytes: int = WINDOW_BYTES) -> int:
        """Return how many rows of some fields fit in a number of bytes."""
        row_bytes = 8
        for section, name in map(self.locate, names):
            field = section.fields[name]
            if is_dense(field):
                row_bytes += math.prod(n or 0 for n in field.shape) * host_dtype(field.dtype).itemsize
            else:
                row_bytes += 128 + max(shard.row_bytes for shard in section.shards)
        return max(window_bytes // row_bytes, 1)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Read one rank's share of the shards, which checks their checksums."""
        for shard in [shard for section in self.values() for shard in section.shards][rank::ranks]:
            for name in shard.fields:
                shard.load(name)


def _in_both(first: Array, second: Array) -> Array:
    return first if np.array_equal(first, second) else np.intersect1d(first, second, assume_unique=True)
