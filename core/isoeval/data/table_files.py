"""CSV, TSV, JSON Lines and Parquet files, as tables."""

from __future__ import annotations

import csv
import glob
import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from statistics import multimode
from typing import Any

from isoeval.base.errors import DataError
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.paths import as_path
from isoeval.base.text import printable
from isoeval.data.arrow_tables import ArrowTable
from isoeval.data.tables import FORMATTED, MISSING, NUMBER, Table, bad_cell, require, runs_of, unique_names

# Numbers that would not be written the same again: 007, +4420 and 1e5.
_ID = r"-?0[0-9]+|\+[0-9]+|[0-9]+e[0-9]+"
_BOOL = "true|false"
_SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel: "CSV UTF-8").'
_QUOTES = 'Put a cell that holds the separator or a quote in double quotes, and write a quote inside it as "".'
# DuckDB's JSON types that would respell a value. Followed by a space, the word is the name of a field.
_RESPELT = re.compile(r"\b(TIME\w*( WITH TIME ZONE)?|DATE|UUID|JSON|HUGEINT)(?=[,)\[]|$)")


def open_csv(path: str) -> Table:
    """Read a ``.csv`` or ``.tsv`` file into memory."""
    pa, pc = require("pyarrow", "CSV files"), require("pyarrow.compute", "CSV files")
    separator, spaced, newline, skip, header = _csv_layout(path)
    with _duckdb(path) as (connection, pattern):
        rows = connection.sql(
            """FROM read_csv(?, auto_detect=false, header=false, delim=?, new_line=?, skip=?, columns=?, quote='"',
            escape='"', max_line_size=16000000, store_rejects=true, allow_quoted_nulls=false,
            hive_partitioning=false)""",
            params=[pattern, separator, newline, skip, {f"c{number}": "VARCHAR" for number in range(len(header))}],
        )
        raw = pa.table(rows).columns
        cells = [column.fill_null("") for column in raw]
        rejected = connection.execute(
            "SELECT line, error_type, csv_line FROM reject_errors WHERE trim(csv_line, ?) != '' ORDER BY line LIMIT 1",
            [f"{separator} \t\r\n"],
        ).fetchone()
    if rejected:
        raise _bad_line(path, header, *rejected)

    # A header written as "a, b" shows that the space belongs to the separator.
    if spaced:
        cells[1:] = [pc.utf8_ltrim(column, " ") for column in cells[1:]]
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells]
    # In a file of one column, "" is a blank text, and only an empty line is no row.
    wanted = filled[0] if len(cells) > 1 else pc.or_(filled[0], pc.equal(raw[0], "").fill_null(False))
    for mask in filled[1:]:
        wanted = pc.or_(wanted, mask)
    columns = {}
    for number, (name, column) in enumerate(zip(header, cells, strict=True)):
        # pandas writes its row numbers as a first column without a name.
        if name and not (number == 0 and name == "Unnamed: 0"):
            columns[name] = column.filter(wanted)
        elif number > 0 and pc.any(filled[number]).as_py():
            value = column.filter(filled[number])[0].as_py()
            raise DataError(
                f"Column {number + 1} of {path} has values, such as {value!r:.80}, but no name in the header "
                f"{header!r:.200}. Name it, or delete any lines above the real header. {_QUOTES}"
            )
    return _TextTable(pa.table(columns), path, unquoted=columns)


def open_jsonl(path: str) -> Table:
    """Read a file with one JSON object per line into memory."""
    pa = require("pyarrow", "JSON Lines files")
    source = "FROM read_json(?, format='newline_delimited', records=true, hive_partitioning=false, {})"
    with _duckdb(path) as (connection, pattern):
        query = "SELECT DISTINCT unnest(json_keys(json)) FROM read_ndjson_objects(?, hive_partitioning=false)"
        keys = [key for (key,) in connection.execute(query, [pattern]).fetchall()]
        if not keys:
            raise DataError(f'{path} has no rows. Write one JSON object a line, such as {{"text": "a", "label": 1}}.')
        # DuckDB takes keys that differ only in case for the same.
        unique_names(map(str.lower, keys), path)
        query = "DESCRIBE " + source.format("sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0")
        found = {name: kind for name, kind, *_ in connection.execute(query, [pattern]).fetchall()}
        # DOUBLE is also what DuckDB makes of a very long id.
        kinds = {name: "VARCHAR" if kind == "DOUBLE" else _RESPELT.sub("VARCHAR", kind) for name, kind in found.items()}
        table = pa.table(connection.sql(source.format("columns=?"), params=[pattern, kinds]))
    return _TextTable(table, path, unquoted=[name for name, kind in found.items() if kind != "VARCHAR"])


def open_parquet(path: str) -> Table:
    """Open a Parquet file, whose rows are read lazily."""
    return _ParquetTable(path)


@contextmanager
def _duckdb(path: str) -> Iterator[tuple[Any, str]]:
    """Yield a DuckDB connection that downloads no extension, and a glob pattern that matches only this file."""
    duckdb = require("duckdb", "CSV and JSON Lines files")
    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar=false")
            yield connection, glob.escape(str(as_path(path, "data", DataError)))
    except (duckdb.Error, OSError) as error:
        cause = printable(str(error).splitlines()[0])
        if "invalid state" in cause:
            raise DataError(f"{path} mixes line endings (CRLF and LF) or has a stray quote. Save it again.") from None
        raise DataError(f"{path} cannot be read: {cause} Correct the file, and save it as UTF-8.") from None


def _csv_layout(path: str) -> tuple[str, bool, str, int, list[str]]:
    """Return the separator, whether a space follows it, the line ending, the rows before the data, and the header.

    DuckDB's sniffer is not used: one short or long row makes it skip the rows above, or pick another separator.
    """
    try:
        with open(as_path(path, "data", DataError), encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, 200))
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). {_SAVE_AS_UTF8}") from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if any("\0" in line for line in lines):
        raise DataError(f"{path} is not UTF-8 text (it has zero bytes). {_SAVE_AS_UTF8}")
    stated = re.match(r'"?sep=(.)"?\s*$', lines[0]) if lines else None
    separators = stated[1] if stated else "\t,;|" if path.lower().endswith(".tsv") else ",;\t|"
    heads = {separator: _first_rows(lines, separator) for separator in separators}
    separator = max(heads, key=lambda separator: _evenness(heads[separator]))
    # One column of texts that each hold a semicolon looks like a table under a title.
    first = [cells for _, cells in heads[separator][:2]]
    if not stated and len(first) == 2 and len(first[0]) == 1 and re.fullmatch("[a-z_]+", first[0][0]) and first[1]:
        is_one_column = all(len(cells) <= 1 for _, cells in heads[separators[0]])
        if is_one_column and not set(map(str.lower, first[1])) & set(LABEL_KEYS):
            separator = separators[0]
    rows = heads[separator][1:] if stated else heads[separator]
    if not any(any(cells) for _, cells in rows):
        raise DataError(f"{path} is empty. It needs a header, and a row for each sample.")
    width = max(multimode(len(cells) for _, cells in rows if any(cells)))
    most = max(multimode(sum(map(bool, cells)) for _, cells in rows if any(cells)))
    start = next(number for number, (_, cells) in enumerate(rows) if any(cells) and not _is_title(cells, most))
    end, header = rows[start]
    names = unique_names(filter(None, header), path)
    are_positions = len(names) > 2 and names == tuple(map(str, range(len(names))))  # As pandas names columns.
    if all(re.fullmatch(f"{NUMBER}|{FORMATTED}", name, re.IGNORECASE) for name in names) and not are_positions:
        raise DataError(
            f"{path} has no header: line {end} holds only numbers. Add a first row that names the columns, and write "
            "numbers with a decimal point."
        )
    newline = "\\r\\n" if lines[end - 1].endswith("\r\n") else "\\r" if lines[end - 1].endswith("\r") else "\\n"
    # The header and the rows may end in different numbers of empty cells.
    while not header[-1]:
        header.pop()
    header += [""] * (width - len(header))
    spaced = lines[end - 1].count(separator) == lines[end - 1].count(f"{separator} ")
    return separator, spaced, newline, start + 1 + bool(stated), header


def _first_rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Return the stripped cells of each row, with the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator)
    rows = []
    # The csv module refuses a very long cell, which DuckDB reads. The rows above it are enough.
    with suppress(csv.Error):
        for cells in reader:
            rows.append((reader.line_num, [cell.strip() for cell in cells]))
    return rows


def _evenness(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """Return how many rows a separator splits into the most common number of cells, and that number."""
    widths = [len(cells) for _, cells in rows if any(cells)]
    width = max(multimode(widths), default=1)
    separates = width > 1 and any(any(cells[1:]) for _, cells in rows)
    return (widths.count(width), width) if separates else (0, 0)


def _is_title(cells: list[str], usual: int) -> bool:
    """Return whether a row has too few cells to be the header of rows that usually fill this many."""
    last = max(number for number, cell in enumerate(cells, 1) if cell)
    return (last == 1 and usual > 1) or 2 * last < usual


def _bad_line(path: str, header: list[str], line: int, kind: str, text: str) -> DataError:
    where = f"{path}, line {line:,} ({text.strip()!r:.120})"
    if "COLUMNS" in kind:
        return DataError(
            f"{where} has {'fewer' if 'MISSING' in kind else 'more'} cells than the header {header!r:.200}. Correct "
            f"or delete the line. {_QUOTES}"
        )
    if "UNICODE" in kind or "ENCODING" in kind:
        return DataError(f"{where} is not UTF-8 text. {_SAVE_AS_UTF8}")
    if "QUOTE" in kind:
        return DataError(f"{where} has a quote that is not closed at the end of its cell. {_QUOTES}")
    return DataError(f"{where} cannot be read: {kind.lower()}. Correct or delete the line.")


def _matching(cells: Any, pattern: str) -> Any:
    return require("pyarrow.compute", "tables").match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _to_numbers(cells: Any) -> Any:
    """Cast stripped text to int64 if that holds it, or else to float64. A blank becomes null."""
    pa, pc = require("pyarrow", "tables"), require("pyarrow.compute", "tables")
    cells = pc.if_else(pc.equal(cells, ""), None, pc.utf8_ltrim(cells, "+"))
    # A cast that fails for every cell is slow, so it is tried only on whole numbers.
    if _matching(cells, "-?[0-9]+").false_count == 0:
        with suppress(pa.ArrowInvalid):
            return cells.cast("int64")
    return cells.cast("float64")


class _TextTable(ArrowTable):
    """A table of text cells. A column becomes numeric if that is lossless, or once it is an input or a label."""

    def __init__(self, table: Any, path: str, unquoted: Collection[str]) -> None:
        if len(table) == 0:
            raise DataError(f"{path} has only a header, {table.column_names!r:.200}. Add a row for each sample.")
        self._pa, self._pc = require("pyarrow", "tables"), require("pyarrow.compute", "tables")
        self._numeric: dict[str, bool] = {}
        columns = {name: table.column(name) for name in table.column_names}
        for name, column in columns.items():
            if self._pa.types.is_string(column.type):
                columns[name] = self._typed(name, column, convert=name in unquoted)
        super().__init__(self._pa.table(columns), path)

    def _stripped(self, column: Any) -> Any:
        return self._pc.utf8_trim_whitespace(column.fill_null("")).combine_chunks()

    def _typed(self, name: str, column: Any, convert: bool) -> Any:
        cells = self._stripped(column)
        if _matching(cells, _BOOL).false_count == 0:
            self._numeric[name] = True
            return column
        valid = _matching(cells, NUMBER).true_count
        if valid == 0 or valid + self._pc.equal(cells, "").true_count < len(cells):
            count = _matching(cells, f"{NUMBER}|{FORMATTED}").true_count
            self._numeric[name] = count > 0 and 2 * count >= len(cells) - _matching(cells, MISSING).true_count
            return column
        self._numeric[name] = True
        if not convert:
            return column
        numbers = _to_numbers(cells)
        if self._pc.match_substring(cells, ".").true_count:
            return numbers
        is_float = numbers.null_count or self._pa.types.is_floating(numbers.type)
        return column if _matching(cells, f"{_ID}|-?[0-9]{{16,}}" if is_float else _ID).true_count else numbers

    def is_numeric(self, name: str) -> bool:
        return self._numeric[name] if name in self._numeric else super().is_numeric(name)

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        for name in names:
            column = self.arrow.column(name)
            if not self._pa.types.is_string(column.type):
                super().check([name], numbers=numbers)
            elif _matching(cells := self._stripped(column), _BOOL).false_count == 0 and not numbers:
                continue  # As labels they may be the names of classes.
            elif numbers or self._numeric[name]:
                if _matching(cells, _BOOL).false_count == 0:
                    cells = self._pc.if_else(_matching(cells, "true"), "1", "0")
                row = self._pc.index(_matching(cells, NUMBER), False).as_py()
                if row >= 0:
                    raise bad_cell(self.path, row, name, cells[row].as_py(), numeric=self._numeric[name])
                self.arrow = self.arrow.set_column(self.names.index(name), name, _to_numbers(cells))
                self.readers[name] = self.reader(name)


class _ParquetTable(ArrowTable):
    """A Parquet file, streamed forwards. Seeking backwards restarts at the start of the row group."""

    def __init__(self, path: str) -> None:
        self._pa, parquet = require("pyarrow", "Parquet files"), require("pyarrow.parquet", "Parquet files")
        self.path = path
        self._location = as_path(path, "data", DataError)
        with self._reading():
            self._stamp = self._current_stamp()
            # Without a buffer's size, pyarrow loads a row group's whole column at once.
            self._file = parquet.ParquetFile(self._location, pre_buffer=False, buffer_size=1 << 16)
        schema, metadata = self._file.schema_arrow, self._file.metadata
        names = [name for name in unique_names(schema.names, path) if not re.fullmatch(r"__index_level_\d+__", name)]
        super().__init__(self._pa.Table.from_batches([], schema).select(names), path)
        self._groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self._starts = [0, *accumulate(group.num_rows for group in self._groups)]
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in self._groups), default=0)
        self._batch_size = min(max((4 << 20) // (row_bytes + 1), 1), 2048)
        self._stream: Iterator[Any] = iter(())
        self._batch: Any = None
        self._held = range(0)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _current_stamp(self) -> tuple[int, int, int]:
        status = os.stat(self._location)
        return status.st_ino, status.st_size, status.st_mtime_ns

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._pa.ArrowException) as error:
            raise DataError(f"{self.path} cannot be read as Parquet: {error} Check it, or write it again.") from error

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        yield from self._file.iter_batches(self._batch_size, [group], list(names), use_threads=False)

    def _move_to(self, position: int) -> None:
        group = bisect_right(self._starts, position) - 1
        start = self._starts[group]
        if position < self._held.start or start >= self._held.stop:
            self._stream, self._held = self._batches(group, self.names), range(start, start)
        while position not in self._held:
            self._batch = next(self._stream)
            self._held = range(self._held.stop, self._held.stop + len(self._batch))

    def rows(self, positions: Sequence[int]) -> Any:
        runs = runs_of(positions)
        parts: dict[range, list[Any]] = {run: [] for run in sorted(runs, key=lambda run: run.start)}
        with self._reading():
            if self._current_stamp() != self._stamp:
                raise DataError(f"{self.path} changed while it was being read. Run again once it is written.")
            for run, pieces in parts.items():
                while run:
                    if run.start not in self._held:
                        self._move_to(run.start)
                    pieces.append(self._batch.slice(run.start - self._held.start, len(run)))
                    run = run[len(pieces[-1]) :]
        return self._pa.Table.from_batches([piece for run in runs for piece in parts[run]]) if runs else self.arrow

    def scan(self, name: str) -> Iterator[Any]:
        with self._reading():
            for group in range(len(self._groups)):
                yield from (batch.column(name) for batch in self._batches(group, [name]))

    def has_nulls(self, name: str) -> bool:
        schema = self._file.schema
        number = next(number for number in range(len(schema)) if schema.column(number).path == name)
        counts = [getattr(group.column(number).statistics, "null_count", None) for group in self._groups]
        return super().has_nulls(name) if None in counts else any(counts)
