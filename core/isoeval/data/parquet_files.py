"""A Parquet file, or a folder or glob of shards, as one table that is streamed."""

from __future__ import annotations

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import IO, Any

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path, is_url
from isoeval.base.text import quoted
from isoeval.data.arrow_tables import StreamedTable
from isoeval.data.images import load_rgb
from isoeval.data.tables import Table, require
from isoeval.store.files import Folder, open_folder
from isoeval.store.manifest import names_in
from isoeval.store.ranges import BytesFile, RemoteBytes

_BATCH_BYTES = 4 * 1024**2
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def shards_of(name: str) -> list[str]:
    """Return the Parquet files that a path, a folder or a glob means, in the order of their names and numbers."""
    if is_url(name):
        return sorted(_shards_behind(name), key=_with_numbers_in_order)
    path = str(as_path(name, "data", DataError))
    if os.path.isfile(path):
        return [path] if path.lower().endswith(".parquet") else []
    pattern = os.path.join(glob.escape(path), "**", "*.parquet") if os.path.isdir(path) else path
    files = [file for file in glob.glob(pattern, recursive=True) if file.endswith(".parquet") and os.path.isfile(file)]
    return sorted(files, key=_with_numbers_in_order)


def _with_numbers_in_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file)


def _shards_behind(url: str) -> Iterator[str]:
    if "*" not in url and url.lower().endswith(".parquet") and url.count("/") > 2:
        if not (names := names_in(open_folder(url, "The data"))):  # Spark gives its folders such names too.
            yield url
            return
        yield from (f"{url}/{name}" for name in names if name.endswith(".parquet"))
        return
    pattern = url if "*" in url else f"{url.rstrip('/')}/**/*.parquet"
    wanted = re.escape(pattern).replace(r"\*\*/", "(.*/)?").replace(r"\*", "[^/]*")
    folders = [pattern.partition("*")[0].rpartition("/")[0]]
    for folder in folders:
        for name in (name for name in names_in(open_folder(folder, "The data")) if not name.startswith(".")):
            place = f"{folder}/{name}"
            if name.endswith(".parquet"):
                yield from filter(re.compile(wanted).fullmatch, [place])
            elif "**" in pattern or place.count("/") < pattern.count("/"):
                folders.append(place)


def open_parquet(path: str) -> Table:
    """Open Parquet shards, whose rows are read lazily."""
    files, root = (
        shards_of(path),
        f"{path.rstrip('/')}/" if is_url(path) else os.path.join(as_path(path, "data", DataError), ""),
    )
    if not files and is_url(path):
        raise DataError(f"{path} has no Parquet file, and only those are read from a bucket. Check the URL.")
    inside = [file.removeprefix(root) for file in files if file.startswith(root)]
    if len(splits := sorted({split for name in inside for split in _SPLIT.findall(name.lower())[-1:]})) > 1:
        raise DataError(
            f"{path} has the splits {quoted(splits)}. Choose with a glob, such as '{path}/**/test*.parquet'."
        )
    if partitioned := [name for name in inside if "=" in os.path.dirname(name)]:
        raise DataError(
            f"{path} keeps a column in the names of its folders ({partitioned[0]}). Pass pandas.read_parquet(folder), "
            f"or the glob '{path}/**/*.parquet' to do without that column."
        )
    for (stem, total), count in Counter(m.groups() for n in inside if (m := re.match(r"(.*)-\d+-of-(\d+)", n))).items():
        if count != int(total):
            raise DataError(f"{path} has {count} of the {int(total)} shards of {stem!r}. Get them all, or give a glob.")
    return _ParquetTable(path, files or [root[:-1]])


def _load_audio(name: str, content: IO[bytes]) -> dict[str, Any]:
    try:
        array, rate = require("soundfile", "sounds").read(content, dtype="float32", always_2d=True)
    except RuntimeError as error:
        raise DataError(f"The sound {name} cannot be read ({error}). Replace or remove it.") from error
    return {"array": array.mean(axis=1), "sampling_rate": rate}


def _typed(schema: Any) -> set[str]:
    return {f"{field.name}: {field.type}" for field in schema}


class _File:
    """A shard, local or behind a URL, and what it was like when it was first opened."""

    def __init__(self, place: str, open_parent: Callable[[str], Folder]) -> None:
        self.place = place
        parent, _, self._name = place.rpartition("/")
        self._folder = open_parent(parent) if is_url(place) else None
        self._stamp = self._stamp_now()

    def source(self) -> str | BytesFile:
        if self._folder is None:
            return self.place
        return BytesFile(RemoteBytes(self._folder.files, self._name, self._stamp[0]))

    def check_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise DataError(f"{self.place} changed while it was being read. Run again once it is written.")

    def _stamp_now(self) -> tuple[int, Hashable]:
        if self._folder is not None:
            return self._folder.files.stat(self._name)
        status = os.stat(self.place)
        return status.st_size, (status.st_ino, status.st_mtime_ns)


class _ParquetTable(StreamedTable):
    def __init__(self, path: str, places: list[str]) -> None:
        self._pa, self._parquet = require("pyarrow", "Parquet files"), require("pyarrow.parquet", "Parquet files")
        self.path = path
        self._groups: list[tuple[_File, Any, int]] = []
        schemas, open_parent = [], cache(partial(open_folder, what="The data"))
        with self.reading():
            for file in (_File(place, open_parent) for place in places):
                with self._parquet.ParquetFile(file.source()) as opened:
                    metadata, own = opened.metadata, opened.schema_arrow
                schemas.append(own)
                if not own.equals(schema := schemas[0]):
                    raise DataError(
                        f"The shards {places[0]} and {file.place} differ in their columns or types: "
                        f"{quoted(sorted(_typed(own) ^ _typed(schema)) or own.names)}. Write them alike, or use a glob."
                    )
                self._groups += [(file, metadata, number) for number in range(metadata.num_row_groups)]
        empty = self._pa.Table.from_batches([], schema)
        super().__init__(empty, path, [metadata.row_group(number).num_rows for _, metadata, number in self._groups])
        for name in self.names:
            if load := {"Image": load_rgb, "Audio": _load_audio}.get(str(self.feature_of(name).get("_type"))):
                self.decoders[name] = partial(self._decoded, load)

    def _decoded(self, load: Callable[[str, IO[bytes]], Any], array: Any) -> list[Any]:
        cells = [cell or {} for cell in array.to_pylist()]
        if not all(cell.get("bytes") for cell in cells):
            raise DataError(f"{self.path} lacks the bytes of an image or sound. Pass it as a Hugging Face Dataset.")
        return [load(f"{cell['path']} in {self.path}", io.BytesIO(cell["bytes"])) for cell in cells]

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._pa.ArrowException) as error:
            raise DataError(f"{self.path} cannot be read as Parquet: {error} Check it, or write it again.") from error

    def rows(self, positions: Sequence[int]) -> Any:
        with self.reading():
            return super().rows(positions)

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        file, metadata, number = self._groups[group]
        own = metadata.row_group(number)
        # The stated size is that after dictionary and run-length encoding.
        size = own.total_byte_size + 8 * sum(own.column(column).num_values for column in range(own.num_columns))
        is_remote = is_url(file.place)  # There each read and each check is a request.
        rows = min(max(_BATCH_BYTES * own.num_rows // (size + 1), 1), 65536 if is_remote else 2048)
        with self.reading():
            # Without a buffer's size, pyarrow loads a row group's whole column at once.
            options = {"metadata": metadata, "pre_buffer": False, "buffer_size": 1 << (20 if is_remote else 16)}
            try:
                with self._parquet.ParquetFile(file.source(), **options) as opened:
                    for batch in opened.iter_batches(rows, [number], list(names), use_threads=False):
                        file.check_unchanged()
                        yield batch
            except (OSError, ValueError):
                file.check_unchanged()
                raise
