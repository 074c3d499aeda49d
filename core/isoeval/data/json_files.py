"""JSON Lines, JSON and plain text files, as tables."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.data.tables import Table, example_of, from_objects, require
from isoeval.data.text_tables import TextTable, in_chunks, lines_of

MAX_KEYS = 10_000
_FORM = 'Write one JSON object a line, such as {"text": "a"}, or in a .json file a list of them (orient="records").'
# Before the JSON of a list or dict, among cells that are otherwise plain text.
_NESTED = "\0\uffff"


def open_txt(path: str) -> Table:
    """Read a file with a sample on each line, into the column ``text``."""
    pa, texts = require("pyarrow", "text files"), (line.rstrip("\r\n") for line in lines_of(path) if line.strip())
    return TextTable(path, ({"text": pa.array(chunk)} for chunk in in_chunks(texts, len)), {"text"})


def open_jsonl(path: str) -> Table:
    """Read a file with one JSON object on each line."""
    lines = ((number, line) for number, line in enumerate(lines_of(path), 1) if line.strip())
    return _table(path, ((_parsed(path, line, number), len(line)) for number, line in lines))


def open_json(path: str) -> Table:
    """Read a list of JSON objects, which is held in memory, or else one object on each line."""
    if not next((line for line in lines_of(path, None) if line.strip()), "").lstrip().startswith("["):
        table = open_jsonl(path)
        if len(table) == 1 and any(isinstance(cell, (dict, list, np.ndarray)) for (cell,) in table.read([0]).values()):
            raise DataError(f"{path} holds one object, which may be a sample or all of them. {_FORM}")
        return table
    rows = _parsed(path, text := "".join(lines_of(path, None)), 1)
    return _table(path, zip(rows, itertools.repeat(len(text) // max(len(rows), 1))))


def json_rows(path: str) -> Iterable[Any]:
    """Return the values on the lines of a JSON Lines file, or those in the list that a .json file holds."""
    if not path.lower().removesuffix(".gz").endswith(".json"):
        return (_parsed(path, line, number) for number, line in enumerate(lines_of(path), 1) if line.strip())
    rows = _parsed(path, "".join(lines_of(path, None)), 1)
    return rows if isinstance(rows, list) else [rows]


def _parsed(path: str, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        where = line + text.rstrip().count("\n", 0, getattr(error, "pos", 0))
        raise DataError(f"{path}, line {where:,} is not JSON: {getattr(error, 'msg', error)}. {_FORM}") from None


def _table(path: str, rows: Iterable[tuple[Any, int]]) -> Table:
    pa = require("pyarrow", "JSON files")
    kinds: dict[str, set[type]] = defaultdict(set)
    examples: dict[str, Any] = {}
    texts: set[str] = set()

    def chunks() -> Iterator[dict[str, Any]]:
        for chunk in in_chunks(rows, lambda row: 200 + 10 * row[1]):
            if others := [row for row, _ in chunk if not isinstance(row, dict)]:
                raise DataError(f"{path} has a row that is no object: {others[0]!r:.80}. {_FORM}")
            keys = dict.fromkeys(itertools.chain(kinds, *(row for row, _ in chunk)))
            if len(keys) > MAX_KEYS:
                raise DataError(f"{path} has more than {MAX_KEYS:,} keys. Put those that vary into one nested object.")
            columns = {key: [row.get(key) for row, _ in chunk] for key in keys}
            for key, cells in columns.items():
                kinds[key].update(map(type, cells))
                if list in kinds[key] and _has_float(cells):
                    kinds[key].add(float)
                if kinds[key] & {list, dict}:
                    examples[key] = example_of(c for c in [examples.get(key), *cells] if isinstance(c, (list, dict)))
            texts.update(key for key, own in kinds.items() if str in own)
            try:
                yield {key: pa.array(list(map(_as_text, cells)), pa.string()) for key, cells in columns.items()}
            except UnicodeError as error:
                raise DataError(f"{path} has half of a surrogate pair in a text ({error}). Correct it.") from None

    table = TextTable(path, chunks(), texts, is_typed=True)
    table.decode({key: partial(_decoded, example, float in kinds[key]) for key, example in examples.items()})
    return table


def _has_float(cells: list[Any]) -> bool:
    kinds = set(map(type, cells))
    return float in kinds or (list in kinds and any(_has_float(cell) for cell in cells if type(cell) is list))


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return _NESTED + json.dumps(value) if isinstance(value, (list, dict)) else str(value)


def _decoded(example: Any, has_float: bool, array: Any) -> Any:
    cells = [
        json.loads(cell[len(_NESTED) :]) if cell and cell.startswith(_NESTED) else cell for cell in array.to_pylist()
    ]
    # Where some rows have a list of texts, a single text is a list of one.
    rows = from_objects([[c] if isinstance(example, list) and isinstance(c, str) else c for c in cells], example)
    if not has_float or isinstance(rows, np.ndarray):
        return rows.astype(np.float64) if has_float else rows
    return [row.astype(np.float64) if isinstance(row, np.ndarray) else row for row in rows]
