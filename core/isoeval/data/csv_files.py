"""CSV and TSV files: where the header is, and the rows beneath it, as text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from statistics import multimode
from typing import Any, NamedTuple

from isoeval.base.errors import DataError
from isoeval.base.indices import LABEL_KEYS
from isoeval.data.tables import FORMATTED, NUMBER, Table, matches, require, unique_names
from isoeval.data.text_tables import MAX_LINE, TextTable, in_chunks, lines_of

_QUOTES = 'Put a cell that holds the separator or a quote in double quotes, and write a quote inside it as "".'
_NUMERAL = f"{NUMBER}|{FORMATTED}"

# The line on which a row ends, and its stripped cells.
_Row = tuple[int, list[str]]


class _Layout(NamedTuple):
    """``quoted`` has the columns whose first cell is in quotes while others are not, as writers mark text."""

    separator: str
    spaced: bool
    header_end: int
    header: list[str]
    quoted: set[str]


class _MergedRowsError(DataError):
    """A quoted cell of a TSV file holds what looks like further rows."""


def open_csv(path: str) -> Table:
    """Read a ``.csv`` or ``.tsv`` file."""
    limit = csv.field_size_limit(MAX_LINE)
    try:
        layout = _layout_of(path)

        def read(quoting: Any, doubts: bool = False) -> Table:
            return TextTable(path, _columns(path, layout, _rows(path, layout, quoting, doubts)), layout.quoted)

        try:
            return read(csv.QUOTE_MINIMAL, doubts=layout.separator == "\t")
        except DataError:
            if layout.separator != "\t":
                raise
        # Many TSV files know no quoting: a line is a row, and a quote is text.
        with suppress(DataError):
            return read(csv.QUOTE_NONE)
        return read(csv.QUOTE_MINIMAL)
    finally:
        csv.field_size_limit(limit)


def _rows(path: str, layout: _Layout, quoting: Any, doubts: bool) -> Iterator[list[str]]:
    header, width, end = layout.header, len(layout.header), 0
    lines = islice(lines_of(path), layout.header_end, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.spaced, quoting=quoting, strict=True)
    try:
        for cells in reader:
            # In a file of one column, "" is a blank text, and only an empty line is no row.
            if any(map(str.strip, cells)) or (cells == [""] and width == 1):
                if len(cells) != width:
                    if any(header[len(cells) :]) or any(map(str.strip, cells[width:])):
                        raise DataError(
                            f"{path}, line {layout.header_end + end + 1:,} ({cells!r:.120}) has "
                            f"{'fewer' if len(cells) < width else 'more'} cells than the header {header!r:.200}. "
                            f"Correct or delete the line. {_QUOTES}"
                        )
                    cells = (cells + [""] * width)[:width]
                if doubts and reader.line_num > end + 1 and any("\t" in cell for cell in cells):
                    raise _MergedRowsError
                yield cells
            end = reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path}, line {layout.header_end + end + 1:,} has a quote that is not closed at the end of its cell "
            f"({error}). {_QUOTES}"
        ) from None


def _columns(path: str, layout: _Layout, rows: Iterable[list[str]]) -> Iterator[dict[str, Any]]:
    pa = require("pyarrow", "CSV files")
    for chunk in in_chunks(rows, lambda cells: 60 * len(cells) + sum(map(len, cells))):
        columns = {}
        for number, (name, cells) in enumerate(zip(layout.header, zip(*chunk, strict=True), strict=True)):
            # pandas writes its row numbers as a first column without a name.
            if name and not (number == 0 and name == "Unnamed: 0"):
                columns[name] = pa.array(cells, pa.string())
            elif number and (value := next(filter(str.strip, cells), None)):
                raise DataError(
                    f"Column {number + 1} of {path} has values, such as {value!r:.80}, but no name in the header "
                    f"{layout.header!r:.200}. Name it, or delete any lines above the real header. {_QUOTES}"
                )
        yield columns


def _layout_of(path: str) -> _Layout:
    lines = list(islice(lines_of(path), 200))
    stated = re.match(r'"?sep=(.)"?\s*$', lines[0]) if lines else None
    separators = stated[1] if stated else "\t,;|" if ".tsv" in path.lower()[-7:] else ",;\t|"
    heads = {separator: _filled_rows(lines, separator)[bool(stated) :] for separator in separators}
    separator = max(heads, key=lambda separator: _evenness(heads[separator]))
    if not (rows := heads[separator]):
        raise DataError(f"{path} is empty. It needs a header, and a row for each sample.")
    # One column of texts that each hold a semicolon is no table under a title.
    is_bare = len(rows) > 1 and len(rows[0][1]) == 1 and rows[1][0] == rows[0][0] + 1
    if is_bare and all(len(cells) == 1 for _, cells in heads[separators[0]]):
        below = [cells for _, cells in rows[1:] if len(cells) > 1]
        if not (below and _names_its_columns(below[0], below[1:])):
            rows = heads[separator := separators[0]]
    most = max(multimode(sum(map(bool, cells)) for _, cells in rows))
    start = next(number for number, (_, cells) in enumerate(rows) if not _is_title(cells, most))
    (end, header), below = rows[start], [cells for _, cells in rows[start + 1 :]]
    if not below and not any(line.strip() for line in lines[end:]):
        raise DataError(f"{path} has only a header, {header!r:.200}. Add a row for each sample.")
    if _is_a_sample(header, below):
        raise DataError(
            f"{path} has no header: line {end} ({header!r:.120}) reads like the rows beneath it. Add a first row that "
            "names the columns with words, and write numbers with a decimal point."
        )
    unique_names(filter(None, header), path)
    header += [""] * (max(multimode(len(cells) for _, cells in rows)) - len(header))
    # A header written as "a, b" shows that the space belongs to the separator.
    spaced = 0 < lines[end - 1].count(separator) == lines[end - 1].count(f"{separator} ")
    first = re.findall(
        f'(?:^|{(sign := re.escape(separator))})(?:(")(?:[^"]|"")*"|[^{sign}\r\n]*)', "".join(lines[end:])
    )
    quoted = {name for name, quote in zip(header, first, strict=False) if quote}
    return _Layout(separator, spaced, end, header, set() if all(first[: len(header)]) and len(header) > 1 else quoted)


def _filled_rows(lines: list[str], separator: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=separator)
    with suppress(csv.Error):  # The reading proper names the line.
        return [(reader.line_num, stripped) for cells in reader if any(stripped := [cell.strip() for cell in cells])]
    return [(1, lines[0].strip().split(separator))]


def _evenness(rows: list[_Row]) -> tuple[int, int]:
    """Return how many rows a separator splits into the most common number of cells, and that number."""
    widths = [len(cells) for _, cells in rows]
    width = max(multimode(widths), default=1)
    return (widths.count(width), width) if width > 1 and any(any(cells[1:]) for _, cells in rows) else (0, 0)


def _is_title(cells: list[str], usual: int) -> bool:
    """Return whether a row has too few cells to be the header of rows that usually fill this many."""
    last = max(number for number, cell in enumerate(cells, 1) if cell)
    return (last == 1 and usual > 1) or 2 * last < usual


def _over_numbers(header: list[str], below: list[list[str]]) -> list[str]:
    """Return the names that stand above columns of numbers."""
    columns = zip(header, *(cells for cells in below if len(cells) >= len(header)), strict=False)
    return [name for name, *cells in columns if any(cells) and all(matches(_NUMERAL, c) for c in cells if c)]


def _names_its_columns(header: list[str], below: list[list[str]]) -> bool:
    is_word = [bool(name) and not matches(_NUMERAL, name) for name in _over_numbers(header, below)]
    return any(is_word) or any(name.lower() in LABEL_KEYS for name in header)


def _is_a_sample(header: list[str], below: list[list[str]]) -> bool:
    numerals = [name for name in header if matches(_NUMERAL, name)]
    are_positions = len(numerals) > 2 and numerals == list(map(str, range(len(numerals))))  # As pandas names columns.
    are_years = len(numerals) > 1 and all(matches(r"(19|20)\d\d", name) for name in numerals)
    if are_positions or are_years or _names_its_columns(header, below):
        return False
    repeats = len(header) > 1 and any(a and a == b for cells in below for a, b in zip(header, cells, strict=False))
    return repeats or any(_over_numbers(header, below)) or len(numerals) == sum(map(bool, header))
