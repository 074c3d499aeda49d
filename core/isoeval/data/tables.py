"""The ``Table`` protocol: named columns that are read in batches. Also helpers that validate cells."""

from __future__ import annotations

import datetime
import importlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from numbers import Number
from typing import Any, Protocol, runtime_checkable

import numpy as np

from isoeval.base.errors import DataError, UnsupportedError
from isoeval.base.text import quoted

# Both Python and Arrow match these patterns, against stripped cells and in any case.
NUMBER = r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
BOOL = "true|false"
MISSING = r"|-+|\?|\.|nan|#?n/?a|null|none"
# A number as a spreadsheet shows it: 1,5 or 1 234.50 or (12) or $3 or 4%.
FORMATTED = (
    "[-+\u2212(]?[$€£]? ?[-\u2212]?[0-9]+([.,'\u2019 \xa0\u202f][0-9]{3})*([.,][0-9]+)?(e[+-]?[0-9]+)?[ \xa0]?[%$€£)]?"
)
_NOT_AN_INPUT = "If it is no input, keep it with keep= (--keep), or name the inputs with inputs= (--input)."


@runtime_checkable
class Table(Protocol):
    """Rows under named columns. ``path`` is the file or folder as the user gave it, or None for a table in memory."""

    names: tuple[str, ...]
    path: str | None

    def __len__(self) -> int: ...

    def read(self, positions: Sequence[int]) -> dict[str, Any]:
        """Return all columns of some rows, in the order asked: numbers as arrays, and the rest as lists."""

    def check(self, names: Collection[str], *, numbers: bool) -> None:
        """Raise DataError unless these columns can be inputs. A missing number becomes NaN."""

    def check_labels(self, names: Collection[str], classes: Collection[str]) -> None:
        """Raise DataError unless every row has these labels. Cells that are among ``classes`` stay text."""

    def keep_exact(self, names: Collection[str]) -> None:
        """Read these columns as text if their numbers would be written otherwise, as 3.10 would."""

    def check_end(self) -> None:
        """Raise DataError if the last row is no sample."""

    def classes_of(self, name: str) -> tuple[str, ...]:
        """Return the names that the table itself gives to a column's numbers, if any."""

    def is_numeric(self, name: str) -> bool:
        """Return whether a column holds one number (or bool) per row, apart from any invalid cells."""


def require(module: str, purpose: str) -> Any:
    """Import a library of the ``data`` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f'Reading {purpose} needs {module}: pip install "isoeval[data]"') from error


def unique_names(names: Iterable[object], path: str | None) -> tuple[str, ...]:
    """Return the column names as strings, and raise for a duplicate."""
    counts = Counter(str(name) for name in names)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise DataError(f"{path or 'The table'} has more than one column named {quoted(twice)}. Rename or delete one.")
    return tuple(counts)


def bad_cell(path: str | None, row: int, name: str, cell: object, *, numeric: bool = True) -> DataError:
    """Return the error for a cell that is not a number. ``row`` counts from 0."""
    where = _cell_at(path, row, name, cell)
    if not numeric:
        return DataError(f"{where}, but the model needs numbers. {_NOT_AN_INPUT}")
    return DataError(
        f"{where} where a number is needed. Write a plain number, such as 1234.5 with a "
        f"decimal point, or delete the row. {_NOT_AN_INPUT}"
    )


def blank_label(path: str | None, row: int, name: str, cell: object) -> DataError:
    """Return the error for a row without its label or index."""
    return DataError(
        f"{_cell_at(path, row, name, cell)}, and every sample needs one. Fill in or delete such rows, or pass "
        f'labels=False and keep={name!r} (--no-labels --keep). JSON Lines and Parquet can state an empty text: "".'
    )


def _cell_at(path: str | None, row: int, name: str, cell: object) -> str:
    where = f"The table's row {row:,} (by position, counting from 0)"
    where = where if path is None else f"{path}, row {row + 1:,} (counting the rows of data from 1)"
    return f"{where}: column {name!r} has {'a blank' if cell is None or not str(cell).strip() else f'{cell!r:.80}'}"


def runs_of(positions: Sequence[int]) -> list[range]:
    """Split positions into runs of consecutive ones."""
    if isinstance(positions, range) and positions.step == 1:
        return [positions] if positions else []
    runs: list[range] = []
    for position in positions:
        start = runs.pop().start if runs and runs[-1].stop == position else position
        runs.append(range(start, position + 1))
    return runs


def matches(pattern: str, cell: object) -> bool:
    """Return whether a stripped cell matches, in any case. None is a blank."""
    text = "" if cell is None else cell
    return isinstance(text, str) and re.fullmatch(pattern, text.strip(), re.IGNORECASE) is not None


def is_spoilt_numbers(cells: Callable[[], Iterable[Any]]) -> bool:
    """Return whether a text column starts mostly with numbers, but has a cell that is not a number."""
    filled = [cell for cell in islice(cells(), 1000) if not matches(MISSING, cell)]
    count = sum(matches(f"{NUMBER}|{FORMATTED}", cell) for cell in filled)
    return count > 0 and 2 * count >= len(filled) and not all(matches(NUMBER, cell) for cell in cells())


def refuse_text(path: str | None, name: str, cells: Callable[[], Iterable[Any]]) -> None:
    for row, cell in enumerate(cells()):
        if not matches(NUMBER, cell):
            raise bad_cell(path, row, name, cell, numeric=is_spoilt_numbers(cells))
    raise DataError(f"Column {name!r} of {path or 'the table'} is typed as text. Cast it to numbers. {_NOT_AN_INPUT}")


def example_of(cells: Iterable[Any]) -> Any:
    """Return the first non-empty cell, as an example of what a column holds."""
    empty = None
    for cell in cells:
        if (isinstance(cell, list) and not cell) or (isinstance(cell, np.ndarray) and cell.size == 0):
            empty = cell
        elif cell is not None:
            return cell
    return empty


def cell_as_array(cell: Any) -> Any:
    """Return a list or array of numbers as an array, and None for any other cell."""
    if not isinstance(cell, (list, tuple, np.ndarray)):
        return None
    try:
        array = np.array(cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype == object else cell)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind not in "OUSMm" else None


def stack_if_even(rows: list[Any]) -> Any:
    same = rows and all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows)
    return np.stack(rows) if same else rows


def from_objects(cells: Any, example: Any) -> Any:
    """Return a batch of Python objects in the form of a column whose cells are like ``example``."""
    if example is None or isinstance(example, (str, datetime.date, datetime.time, datetime.timedelta, np.datetime64)):
        return ["" if cell is None else str(cell) for cell in cells]
    if isinstance(example, (Number, np.bool_)):
        numbers = cell_as_array([np.nan if cell is None else cell for cell in cells])
        return list(cells) if numbers is None else numbers
    if not isinstance(example, (list, tuple, np.ndarray)):
        return list(cells)
    rows: list[Any] = [[] if cell is None else cell for cell in cells]
    if (like := cell_as_array(example)) is None:
        return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
    arrays = [cell_as_array(row) for row in rows]
    if any(array is None for array in arrays):
        return rows
    return stack_if_even([array if array.size else array.astype(like.dtype) for array in arrays])
