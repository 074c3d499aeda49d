"""A table whose cells are text, kept in a temporary file. A column becomes numbers only where that loses nothing."""

from __future__ import annotations

import gzip
import math
import tempfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path
from isoeval.data.arrow_tables import Reader, StreamedTable
from isoeval.data.tables import BOOL, FORMATTED, MISSING, NUMBER, bad_cell, blank_label, matches, require

MAX_LINE = 16_000_000
_CHUNK_BYTES = 4 * 1024**2
# A column of more distinct numbers holds measurements, and no names.
_MOST_NAMES = 4096
_WHOLE = "[+-]?[0-9]+"
# Numbers that would not be written the same again: 007, +4420 and 1e5; and then 3.10 and 3.
_ID = r"-?0[0-9]+|\+[0-9]+|[0-9]+e[0-9]+"
_PADDED = r"-?[0-9]*\.[0-9]+0"
_TEXT_NAMES = ("text", "sentence", "prompt")
_TOTAL = r"(grand |sub ?)?(totals?|sum|summe|gesamt|average|mean)[: ]*"

_T = TypeVar("_T")


def lines_of(path: str, limit: int | None = MAX_LINE) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, which may be gzipped, with their endings."""
    opened: Any = gzip.open if path.lower().endswith(".gz") else open
    fix = 'Save it as UTF-8 (in Excel: "CSV UTF-8").'
    try:
        with opened(as_path(path, "data", DataError), "rt", encoding="utf-8-sig", newline="") as file:
            for line in iter(partial(file.readline, limit or -1), ""):
                if "\0" in line:
                    raise DataError(f"{path} is not UTF-8 text (it has zero bytes). {fix}")
                if len(line) == limit:
                    raise DataError(f"{path} has a line of more than {limit:,} characters. Convert it to Parquet.")
                yield line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise DataError(f"{path} is not UTF-8 text ({error.reason}, in {near!r}). {fix}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}. Check the path, and that the file is whole.") from error


def in_chunks(rows: Iterable[_T], size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    """Yield rows in lists of bounded size. Wide rows get more room, since each column of a list has a fixed cost."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        if (size := size + size_of(row)) > _CHUNK_BYTES * (1 if len(chunk) >= 512 else 8) or len(chunk) == 8192:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _matching(cells: Any, pattern: str) -> Any:
    return require("pyarrow.compute", "tables").match_substring_regex(cells, f"^({pattern})$", ignore_case=True)


def _count(cells: Any, pattern: str) -> int:
    return int(_matching(cells, pattern).true_count) if len(cells) else 0


def _are_plain_integers(cells: Any) -> bool:
    """Return whether cells are short whole numbers, without the cost of compiling a pattern for each column."""
    pc = require("pyarrow.compute", "tables")
    if not pc.all(pc.ascii_is_decimal(cells)).as_py() or pc.max(pc.binary_length(cells)).as_py() > 15:
        return False
    return bool(cells.cast("int64").cast("string").equals(cells))


def _stripped(cells: Any) -> Any:
    return require("pyarrow.compute", "tables").utf8_trim_whitespace(cells.fill_null(""))


def _as_numbers(cells: Any, kind: str) -> Any:
    """Cast text to numbers. A missing value becomes null."""
    pc, cells = require("pyarrow.compute", "tables"), _stripped(cells)
    with suppress(ValueError):
        return cells.cast(kind)
    cells = pc.if_else(_matching(cells, BOOL), pc.if_else(_matching(cells, "true"), "1", "0"), cells)
    return pc.if_else(_matching(cells, MISSING), None, pc.utf8_ltrim(cells, "+")).cast(kind)


@dataclass
class _Survey:
    """How many of a column's cells are of each kind, the sum of its numbers, and their spellings while they are few."""

    numbers: int = 0
    bools: int = 0
    formatted: int = 0
    others: int = 0
    whole: int = 0
    long: int = 0
    ids: int = 0
    padded: int = 0
    total: float = 0.0
    spellings: set[str] = field(default_factory=set)

    def add(self, column: Any) -> None:
        pc, cells = require("pyarrow.compute", "tables"), _stripped(column)
        if _are_plain_integers(cells):
            numbers, self.whole = cells, self.whole + len(cells)
        else:
            numbers, rest = cells.filter(are := _matching(cells, NUMBER)), cells.filter(pc.invert(are))
            bools, formatted = _count(rest, BOOL), _count(rest, FORMATTED)
            self.bools, self.formatted = self.bools + bools, self.formatted + formatted
            self.others += len(rest) - _count(rest, MISSING) - bools - formatted
            undotted = numbers.filter(pc.invert(pc.match_substring(numbers, ".")))
            self.whole += _count(undotted, _WHOLE)
            self.long += _count(undotted, "[+-]?[0-9]{16,}")
            self.ids += _count(undotted, _ID)
            self.padded = self.padded or _count(numbers.filter(pc.ends_with(numbers, "0")), _PADDED)
        self.numbers += len(numbers)
        self.total += pc.sum(_as_numbers(numbers, "float64")).as_py() or 0.0
        if len(self.spellings) <= _MOST_NAMES:
            self.spellings.update(numbers.unique()[: _MOST_NAMES + 1].to_pylist())

    @property
    def is_numeric(self) -> bool:
        """Whether every cell that is not missing is a number, however it is written."""
        return not self.others and self.numbers + self.bools + self.formatted > 0

    @property
    def names_things(self) -> bool:
        """Whether numbers would lose something: 0042, a long id beside a fraction, or 3.1 beside 3.10."""
        is_id = (self.ids or self.long) and self.whole + self.ids >= self.numbers
        texts = {text.removesuffix(".0") for text in self.spellings if len(self.spellings) <= _MOST_NAMES}
        return bool(is_id) or len({repr(float(text)) for text in texts}) < len(texts)


class TextTable(StreamedTable):
    """``chunks`` has Arrow arrays of text by name, and ``texts`` the columns that the file itself marks as text.

    ``is_typed`` says that the format always tells a text from a number, and an empty text from a missing one.
    """

    def __init__(
        self, path: str, chunks: Iterable[Mapping[str, Any]], texts: Collection[str], is_typed: bool = False
    ) -> None:
        self._is_typed = is_typed
        self._pa = pa = require("pyarrow", "tables")
        self._file = tempfile.TemporaryFile(prefix="isoeval-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._surveys: dict[str, _Survey] = defaultdict(_Survey)
        self._parts: list[tuple[int, int, Any]] = []
        sizes = []
        for columns in filter(None, chunks):
            batch = pa.RecordBatch.from_pydict(columns)
            try:
                self._parts.append((self._file.tell(), self._file.write(batch.serialize()), batch.schema))
                self._file.flush()
            except OSError as cause:
                raise DataError(f"No room for a temporary copy of {path}: {cause.strerror}. Set TMPDIR.") from cause
            sizes.append(len(batch))
            for name, cells in columns.items():
                self._surveys[name].add(cells)
        self._texts = texts = {*texts, *(name for name in self._surveys if name.lower() in _TEXT_NAMES)}
        if not sizes:
            raise DataError(f"{path} has no rows. Add one for each sample.")
        self._kinds = dict.fromkeys(self._surveys, "string")
        super().__init__(pa.schema(self._kinds).empty_table(), path, sizes)
        self._convert(
            n for n, s in self._surveys.items() if self._is_plain(n) and n not in texts and (is_typed or not s.bools)
        )

    def keep_exact(self, names: Collection[str]) -> None:
        self._kinds.update({name: "string" for name in names if self._surveys[name].padded})
        self._convert(())

    def decode(self, readers: Mapping[str, Reader]) -> None:
        """Have some columns read as objects."""
        self.decoders.update(readers)
        self._kinds.update(dict.fromkeys(readers, "string"))
        self._convert(())

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        batch = self._stored(group)
        given = [batch.column(n) if n in batch.schema.names else self._pa.nulls(len(batch), "string") for n in names]
        kinds = map(self._kinds.get, names)
        columns = [c if kind == "string" else _as_numbers(c, str(kind)) for c, kind in zip(given, kinds, strict=True)]
        yield self._pa.RecordBatch.from_arrays(columns, list(names))

    def _stored(self, group: int) -> Any:
        start, size, schema = self._parts[group]
        self._file.seek(start)
        return self._pa.ipc.read_record_batch(self._pa.py_buffer(self._file.read(size)), schema)

    def _fits_int64(self, name: str) -> bool:
        survey = self._surveys[name]
        if survey.whole + survey.bools < len(self):
            return False
        return not survey.long or all(
            abs(int(str(cell))) < 2**63 for cell in self._text_of(name) if matches(_WHOLE, cell)
        )

    def _is_plain(self, name: str) -> bool:
        """Return whether a column has numbers that lose nothing as such, and perhaps missing values."""
        survey = self._surveys[name]
        is_exact = not survey.names_things or (survey.long and not survey.ids and self._fits_int64(name))
        return bool(survey.is_numeric and not survey.formatted and is_exact)

    def _convert(self, names: Iterable[str]) -> None:
        for name in names:
            is_bool = self._surveys[name].bools == len(self)
            self._kinds[name] = "bool" if is_bool else "int64" if self._fits_int64(name) else "float64"
        self.arrow = self._pa.schema(self._kinds).empty_table()
        self.forget()

    def _text_of(self, name: str) -> Iterator[str | None]:
        for batch in map(self._stored, range(len(self._parts))):
            yield from batch.column(name).to_pylist() if name in batch.schema.names else [None] * len(batch)

    def _first(self, name: str, is_wrong: Callable[[str | None], bool]) -> tuple[int, str | None] | None:
        return next(((row, cell) for row, cell in enumerate(self._text_of(name)) if is_wrong(cell)), None)

    def has_nulls(self, name: str) -> bool:
        return False  # Whole numbers with a gap are read as floats to begin with.

    def is_numeric(self, name: str) -> bool:
        survey = self._surveys[name]
        count = survey.numbers + survey.bools + survey.formatted
        return name not in self.decoders and name not in self._texts and 0 < count >= survey.others

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        super().check([name for name in names if name in self.decoders], numbers=numbers)
        plain = [name for name in names if name not in self.decoders]
        needed = [n for n in plain if numbers or (self.is_numeric(n) and not self._is_text_input(n))]
        for name in needed:
            survey = self._surveys[name]
            if survey.others or survey.formatted:
                allowed = f"{NUMBER}|{BOOL}|{MISSING}" if survey.numbers or survey.bools > survey.others else NUMBER
                row, cell = self._first(name, partial(_is_no, allowed)) or (0, None)
                raise bad_cell(self.path, row, name, cell, numeric=survey.is_numeric or self.is_numeric(name))
        self._convert(needed)

    def _is_text_input(self, name: str) -> bool:
        survey = self._surveys[name]
        return bool(survey.names_things and (survey.ids or survey.long))

    def check_labels(self, names: Collection[str], classes: Collection[str]) -> None:
        for name in names:
            survey = self._surveys[name]
            is_numeric = survey.is_numeric and not classes and not (survey.formatted and name in self._texts)
            if survey.numbers + survey.bools + survey.others + survey.formatted < len(self):
                gaps = MISSING if is_numeric else "(?!)" if self._is_typed else ""
                if found := self._first(name, lambda cell: cell is None or matches(gaps, cell)):  # noqa: B023
                    raise blank_label(self.path, found[0], name, found[1])
            if is_numeric and survey.formatted and (found := self._first(name, partial(_is_no, f"{NUMBER}|{BOOL}"))):
                raise bad_cell(self.path, found[0], name, found[1])
            are_names = name in self._texts if self._is_typed else survey.spellings <= set(classes)
            is_number = (
                name not in self.decoders
                and not are_names
                and self._is_plain(name)
                and survey.numbers + survey.bools == len(self)
            )
            self._kinds[name] = "string"
            self._convert([name] if is_number else [])

    def check_end(self) -> None:
        """Refuse a last row that holds the totals or the means of the others."""
        last = self._stored(len(self._parts) - 1)
        cells, count = last.slice(len(last) - 1).to_pylist()[0], len(self) - 1
        values = {n: float(c) for n, c in cells.items() if matches(NUMBER, c) and self._surveys[n].is_numeric}
        above = {name: self._surveys[name].total - value for name, value in values.items()}
        sums = [n for n, v in values.items() if v and math.isclose(v, above[n], rel_tol=1e-3) and count > 2]
        means = [n for n, v in values.items() if v and math.isclose(v * count, above[n], rel_tol=1e-3) and count > 2]
        is_named = any(matches(_TOTAL, cell) for cell in cells.values())
        varied = [name for name in sums if len(self._surveys[name].spellings) > 3]
        if (is_named and (sums or means)) or len(varied) == len(values) > 1:
            raise DataError(
                f"The last row of {self.path} ({list(cells.values())!r:.120}) sums up the others. Delete it, or state "
                f"the number of samples: limit={count} (--limit {count}), or {count + 1} if it is one."
            )


def _is_no(pattern: str, cell: str | None) -> bool:
    return not matches(pattern, cell)
