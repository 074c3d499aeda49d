"""Reading folders of ``<section>-<12 digits>.npz`` shards with no manifest, as other tools write them."""

from __future__ import annotations

import re
import warnings
from functools import partial

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, Column, Field
from isoeval.base.errors import DataError, IsoevalWarning, RunError, UnsupportedError
from isoeval.base.host import CARRIERS, Array, dtype_name, host_dtype
from isoeval.base.text import quoted
from isoeval.store import npz
from isoeval.store.files import Folder, damaged
from isoeval.store.sections import Sections
from isoeval.store.shards import Unpacked, reading

_NAME = re.compile(r"([^.].*)-(\d{12})(-a\d+-r\d+)?\.npz", re.DOTALL)


class BareShard:
    """An .npz file with an array for each field. Reading one checks the zip file's own checksum."""

    def __init__(self, folder: Folder, name: str, unpacked: Unpacked) -> None:
        self.folder, self.name, self.path = folder, name, folder / name
        self.start = 0
        self._unpacked = unpacked
        with reading(folder, name) as data:
            members = npz.list_members(data)
            self._index = members.pop(npz.INDEX_KEY, None)
            self._members = {key: member for key, member in members.items() if member.shape}
            lengths = {member.shape[0] for member in (*self._members.values(), *filter(None, [self._index]))}
            if self._index and any(key.endswith("@shapes") for key in members):
                raise RunError(f"{self.path!r} needs the record files of its run, which are gone. Restore them.")
            if len(lengths) != 1:
                raise ValueError("its arrays do not all have one row for each sample")
            fields = {key: _field_of(key, member) for key, member in self._members.items()}
        self.fields = {key: field for key, field in fields.items() if field is not None}
        self.unread = [f"{key!r} ({self._members[key].dtype})" for key in fields if key not in self.fields]
        self.rows = lengths.pop()
        held = sum(int(np.prod(member.shape)) * member.dtype.itemsize for member in self._members.values())
        self.row_bytes = held // max(self.rows, 1)
        if self.rows > npz.MAX_EXPANSION * len(data):
            raise damaged(self.path, f"it is too small for the {self.rows:,} rows that it claims")

    @property
    def has_index(self) -> bool:
        return self._index is not None

    def indices(self) -> Array:
        if self._index is None:
            return np.arange(self.rows) + self.start
        with reading(self.folder, self.name) as data:
            return npz.checked_indices(npz.read_member(data, self._index), self.rows)

    def load(self, name: str) -> Column:
        return self._unpacked.get((self.path, name), partial(self._read, name))

    def _read(self, name: str) -> Column:
        dtype = self.fields[name].dtype
        with reading(self.folder, self.name) as data:
            array = npz.read_member(data, self._members[name])
        if dtype in TEXT_DTYPES:
            return Column.of_text(dtype, array.tolist())
        return Column(dtype, array.view(host_dtype(dtype)) if dtype in CARRIERS else array.astype(dtype, copy=False))


def bare_rows(folder: Folder) -> Sections:
    """Return the rows of a folder's shards, in the order of their names."""
    found: dict[str, list[tuple[int, BareShard]]] = {}
    unpacked = Unpacked()
    for name in sorted(names := folder.files.names()):
        if match := _NAME.fullmatch(name):
            found.setdefault(match[1], []).append((int(match[2]), BareShard(folder, name, unpacked)))
    if unread := {name for numbered in found.values() for name in numbered[0][1].unread}:
        message = f"These arrays in {str(folder)!r} are left out, for their types: {', '.join(sorted(unread))}."
        warnings.warn(message, IsoevalWarning, stacklevel=4)
    for numbered in found.values():
        if not all(shard.has_index for _, shard in numbered):
            _number_rows(numbered)
        _unify([shard for _, shard in numbered if shard.rows])
    sections = {name: shards for name, numbered in found.items() if (shards := [s for _, s in numbered if s.rows])}
    if not sections:
        problem = "has no run's manifest.json and no shard such as outputs-000000000000.npz"
        problem = problem if names else "does not exist or is empty"
        raise RunError(f"{str(folder)!r} {problem}, so it is not a run. Give a run's folder.")
    try:
        rows = Sections(sections)
    except DataError as error:
        raise damaged(folder, error) from None
    counts = {name: len(section.index) for name, section in rows.items()}
    if max(counts.values()) != len(rows.index):
        short = min(counts, key=counts.__getitem__)
        problem = f"{short!r} has {counts[short]:,} rows and another section {max(counts.values()):,}"
        raise damaged(folder, f"{problem}, so a shard such as {short}-{counts[short]:012d}.npz is missing")
    return rows


def _field_of(key: str, member: npz.Member) -> Field | None:
    if member.dtype.hasobject:
        raise ValueError(f"the array {key!r} holds pickled objects, which can run code and are not loaded")
    if member.dtype.kind in "US" and len(member.shape) == 1:
        return Field("str" if member.dtype.kind == "U" else "bytes", ())
    narrow = key.rpartition("@")[2]
    try:
        name = narrow if "@" in key and CARRIERS.get(narrow) == member.dtype.name else dtype_name(member.dtype)
    except UnsupportedError:
        return None
    return Field(name, member.shape[1:])


def _number_rows(numbered: list[tuple[int, BareShard]]) -> None:
    """Set each shard's first index. File numbers must be row offsets or consecutive, or else a shard is missing."""
    first = numbered[0][0]
    counted = first <= 1 and all(number == first + place for place, (number, _) in enumerate(numbered))
    start = 0
    for number, shard in numbered:
        if number != start and not counted:
            expected = shard.folder / f"{shard.name[:-16]}{start:012d}.npz"
            raise RunError(
                f"The shard {expected!r} is missing: {start:,} rows come before {shard.name!r}. "
                "Restore it, or number each shard by its first row."
            )
        shard.start, start = start, start + shard.rows


def _unify(shards: list[BareShard]) -> None:
    """Promote each field to one dtype across shards, since NaN padding turns integers into floats in some shards."""
    for shard in shards:
        if shard.fields.keys() != shards[0].fields.keys():
            raise damaged(shard.path, f"it has {quoted(shard.fields)}, and the first shard {quoted(shards[0].fields)}")
    for name in shards[0].fields if shards else ():
        dtypes = {shard.fields[name].dtype for shard in shards}
        if len(dtypes) > 1 and not dtypes & {*TEXT_DTYPES, *CARRIERS}:
            for shard in shards:
                shard.fields[name] = Field(np.result_type(*dtypes).name, shard.fields[name].shape)
