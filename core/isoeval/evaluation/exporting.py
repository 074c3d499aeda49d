"""Exporting a run as one table with a row per sample: CSV, TSV, JSON Lines or Parquet."""

from __future__ import annotations

import base64
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from isoeval.base.columns import TEXT_DTYPES, TEXT_LIST, Column, Field, Rows, empty_rows
from isoeval.base.errors import DataError, IsoevalWarning, RunError
from isoeval.base.host import as_numbers
from isoeval.base.paths import PathLike
from isoeval.base.text import counted, quoted
from isoeval.evaluation.run import Run, sections_of
from isoeval.store.files import Folder, open_parent, writing
from isoeval.store.parquet import arrow, to_arrow

_BATCH_BYTES = 8 * 1024**2
# Spreadsheets in East Asian locales take the full-width signs for = + - @ too.
_FORMULA = re.compile(r"\s*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")
# In many locales a spreadsheet starts a new cell at a semicolon.
_NEEDS_QUOTES = re.compile(r'[,;\t\r\n"]')
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def export_run(run: Run, path: PathLike, fields: Iterable[str] | None = None) -> list[str]:
    """Write all or some fields to a new file, in the format given by its extension, and return the column names."""
    folder, name = open_parent(path, "The file to export to")
    file, write = folder / name, _WRITERS.get(os.path.splitext(name)[1].lower())
    if write is None:
        raise RunError(f"The format of {file!r} is unknown. End its name in one of: {', '.join(_WRITERS)}.")
    places = map(sections_of(run).locate, run.fields if fields is None else fields)
    names = list(dict.fromkeys(f"{section.name}/{field}" for section, field in places))
    if hidden := [name for name in names if name not in run.fields]:
        raise DataError(f"The field {hidden[0]!r} is private to isoeval. Use one of: {quoted(run.fields)}.")
    with writing(file):
        _check_new(folder, name, run)
        with folder.files.put(name) as opened:
            write(opened, run, names)
            _check_new(folder, name, run)  # A long export leaves time for the file to appear.
    if not run.complete:
        message = f"The run is incomplete, so the file has only its {counted(len(run), 'sample')} so far."
        warnings.warn(f"{message} Finish or resume it, and export again.", IsoevalWarning, stacklevel=2)
    return ["index", *names]


def _check_new(folder: Folder, name: str, run: Run) -> None:
    if isinstance(place := folder.path, Path):
        if not place.is_dir():
            raise RunError(f"The folder {str(place)!r} does not exist. Create it, or give another file.")
        is_inside = isinstance(run.path, Path) and any(map(run.path.samefile, (place.resolve() / name).parents))
    else:
        is_inside = (folder / name).startswith(f"{str(run.path).rstrip('/')}/")
    if is_inside:
        raise RunError(f"{folder / name!r} is inside the run's folder, among its shards. Give a file outside it.")
    if os.path.lexists(folder / name) if folder.is_local else name in folder.files.names():
        raise RunError(f"{folder / name!r} exists already. Remove it, or give a new file.")


def _batches(run: Run, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    return run.batches(sections_of(run).rows_per_window(names, _BATCH_BYTES), names)


def _json_rows(run: Run, names: Sequence[str]) -> Iterator[list[Any]]:
    for batch in _batches(run, names):
        columns = [map(_json_value, batch[name]) for name in names]
        yield from map(list, zip(map(int, batch["index"]), *columns, strict=True))


def _json_value(row: Any) -> Any:
    if isinstance(row, (str, list)):
        return row
    if isinstance(row, bytes):
        return base64.b64encode(row).decode()
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
        array = as_numbers(np.asarray(row))
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        if array.dtype.kind != "f" or np.isfinite(array).all():
            return array.tolist()
        values = array.astype(object)
        values[np.isnan(array)] = "NaN"
        values[array == np.inf] = "Infinity"
        values[array == -np.inf] = "-Infinity"
    return values.tolist()


def _write_json_lines(file: BinaryIO, run: Run, names: Sequence[str]) -> None:
    for row in _json_rows(run, names):
        file.write(json.dumps(dict(zip(["index", *names], row, strict=True))).encode() + b"\n")


def _write_delimited(file: BinaryIO, run: Run, names: Sequence[str], delimiter: str) -> None:
    def write(cells: Iterable[str]) -> None:
        file.write(delimiter.join(cells).encode("utf-8", "backslashreplace") + b"\n")

    write(_cell(name, is_text=True) for name in ["index", *names])
    are_text = [False, *(run.fields[name].dtype in TEXT_DTYPES for name in names)]
    for row in _json_rows(run, names):
        write(map(_cell, row, are_text))


def _cell(value: Any, is_text: bool) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if is_text and _FORMULA.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _write_parquet(file: BinaryIO, run: Run, names: Sequence[str]) -> None:
    pa = arrow()
    # A file has one schema, so a lone surrogate in the last row must be known before the first is written.
    binary = {name for name in names if _has_surrogate(run, name)}

    def column(name: str, rows: Rows) -> Any:
        dtype = run.fields[name].dtype
        if dtype == TEXT_LIST and name in binary:
            encoded = [[text.encode("utf-8", "surrogatepass") for text in row] for row in rows]
            return pa.array(encoded, pa.large_list(pa.large_binary()))
        if dtype in TEXT_DTYPES:
            array = to_arrow(Column.of_text(dtype, list(rows)))
            return array.cast(pa.large_binary()) if name in binary else array
        return to_arrow(Column(dtype, rows) if isinstance(rows, np.ndarray) else Column.of_arrays(dtype, rows))

    types = [("index", pa.int64())]
    for name in names:
        field = run.fields[name]
        no_rows = empty_rows(Field(field.dtype, (1,) * len(field.shape)), 0)
        types.append((name.encode("utf-8", "backslashreplace").decode(), column(name, no_rows).type))
    with pa.parquet.ParquetWriter(file, pa.schema(types), compression="zstd", use_dictionary=False) as writer:
        for batch in _batches(run, names):
            arrays = [pa.array(batch["index"]), *(column(name, batch[name]) for name in names)]
            writer.write_table(pa.table(arrays, schema=writer.schema))


def _has_surrogate(run: Run, name: str) -> bool:
    if run.fields[name].dtype not in ("str", TEXT_LIST):
        return False
    return any(_SURROGATE.search("".join(row)) for batch in _batches(run, [name]) for row in batch[name])


_WRITERS: dict[str, Callable[[BinaryIO, Run, Sequence[str]], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}
