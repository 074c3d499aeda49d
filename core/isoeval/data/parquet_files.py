"""A Parquet file, or a folder or glob of shards, as one table that is streamed."""

from __future__ import annotations

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path
from isoeval.base.text import quoted
from isoeval.data.arrow_tables import StreamedTable
from isoeval.data.images import load_rgb
from isoeval.data.tables import Table, require

_BATCH_BYTES = 4 * 1024**2
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def shards_of(name: str) -> list[str]:
    """Return the Parquet files that a path, a folder or a glob means, in the order of their names and numbers."""
    path = str(as_path(name, "data", DataError))
    if os.path.isfile(path):
        return [path] if path.lower().endswith(".parquet") else []
    pattern = os.path.join(glob.escape(path), "**", "*.parquet") if os.path.isdir(path) else path
    files = [file for file in glob.glob(pattern, recursive=True) if file.endswith(".parquet") and os.path.isfile(file)]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file))


def open_parquet(path: str) -> Table:
    """Open Parquet shards, whose rows are read lazily."""
    files, root = shards_of(path), as_path(path, "data", DataError)
    inside = [os.path.relpath(file, root) for file in files] if root.is_dir() else []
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
    return _ParquetTable(path, files or [str(root)])


def _load_audio(name: str, content: IO[bytes]) -> dict[str, Any]:
    try:
        array, rate = require("soundfile", "sounds").read(content, dtype="float32", always_2d=True)
    except RuntimeError as error:
        raise DataError(f"The sound {name} cannot be read ({error}). Replace or remove it.") from error
    return {"array": array.mean(axis=1), "sampling_rate": rate}


def _typed(schema: Any) -> set[str]:
    return {f"{field.name}: {field.type}" for field in schema}


def _stamp(file: str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


class _ParquetTable(StreamedTable):
    def __init__(self, path: str, files: list[str]) -> None:
        self._pa, self._parquet = require("pyarrow", "Parquet files"), require("pyarrow.parquet", "Parquet files")
        self.path = path
        self._groups: list[tuple[str, Any, int]] = []
        with self.reading():
            self._stamps = {file: _stamp(file) for file in files}
            self._current, schema = files[0], self._parquet.read_schema(files[0])
            for file in files:
                if not (own := self._parquet.read_schema(file)).equals(schema):
                    raise DataError(
                        f"The shards {files[0]} and {file} differ in their columns or types: "
                        f"{quoted(sorted(_typed(own) ^ _typed(schema)) or own.names)}. Write them alike, or use a glob."
                    )
                metadata = self._parquet.read_metadata(file)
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
            self._check_unchanged()
            return super().rows(positions)

    def _check_unchanged(self) -> None:
        if _stamp(self._current) != self._stamps[self._current]:
            raise DataError(f"{self._current} changed while it was being read. Run again once it is written.")

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        self._current, metadata, number = self._groups[group]
        own = metadata.row_group(number)
        # The stated size is that after dictionary and run-length encoding.
        size = own.total_byte_size + 8 * sum(own.column(column).num_values for column in range(own.num_columns))
        rows = min(max(_BATCH_BYTES * own.num_rows // (size + 1), 1), 2048)
        with self.reading():
            self._check_unchanged()
            # Without a buffer's size, pyarrow loads a row group's whole column at once.
            options = {"metadata": metadata, "pre_buffer": False, "buffer_size": 1 << 16}
            with self._parquet.ParquetFile(self._current, **options) as file:
                yield from file.iter_batches(rows, [number], list(names), use_threads=False)
