"""The text that language models are compared on: reading it piece by piece, and cutting its tokens into windows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path
from isoeval.data.json_files import json_rows
from isoeval.data.text_tables import lines_of
from isoeval.plugin_api import Messages, Tokenizer
from isoeval.tensors.leaves import host_array

# A text, a chat, or tokens.
Document = str | Messages | tuple[int, ...]

SAMPLE = Path(__file__).with_name("sample.txt")
_PIECE_CHARACTERS = 65_536
_FILE_NAME = re.compile(r"\S*\.(txt|raw|md|jsonl?|ndjson)(\.gz)?", re.IGNORECASE)
_FORMS = "Give a text or a list of messages, or an object with one of the keys 'text', 'prompt' and 'messages'."


class Text:
    """The user's text, which can be read several times. A file is never held whole."""

    def __init__(self, source: Any) -> None:
        source = SAMPLE if source is None else source
        if isinstance(source, os.PathLike) or (
            isinstance(source, str) and (os.path.isfile(source) or _FILE_NAME.fullmatch(source))
        ):
            self._source: Path | list[Any] = as_path(source, "text", DataError)
            if not self._source.is_file():
                raise DataError(f"The text {os.fsdecode(source)!r} is no file. Give a text file, or JSON Lines.")
        else:
            self._source = _rows_of(source)
        if next(iter(self), None) is None:
            raise DataError("The text is empty. Give one, or leave it out for isoeval's own.")

    def __iter__(self) -> Iterator[Document]:
        for number, row in enumerate(self._rows(), 1):
            document = _document(row, number)
            yield from filter(str.strip, _pieces([document])) if isinstance(document, str) else [document]

    def _rows(self) -> Iterable[Any]:
        if isinstance(self._source, list):
            return self._source
        path = str(self._source)
        if path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
            return json_rows(path)
        return _pieces(re.sub(r"\r\n?$", "\n", line) for line in lines_of(path, None))


def is_tokens(document: Document) -> bool:
    return isinstance(document, tuple)


def tokens_of(document: Document, tokenizer: Tokenizer | None) -> list[int]:
    """Return a document's tokens."""
    if isinstance(document, tuple):
        return list(document)
    if tokenizer is None:
        raise DataError("Neither model has a tokenizer. Give tokenizer=, or token ids in place of the text.")
    if (tokens := tokenizer.encode(document) if isinstance(document, str) else tokenizer.encode_chat(document)) is None:
        raise DataError("The text has chat messages, and the reference has no chat template. Give plain text.")
    return tokens


def windows_of(text: Iterable[Document], tokenizer: Tokenizer | None, length: int) -> Iterator[list[int]]:
    """Yield each document's tokens in windows of at most ``length``, each with the tokenizer's BOS if it adds one."""
    for document in text:
        tokens, start = tokens_of(document, tokenizer), []
        if len(tokens) > length and tokenizer is not None and not is_tokens(document):
            start = [token for token in tokenizer.encode("")[:1] if token == tokens[0]]
        room = length - len(start)
        for first in range(len(start), len(tokens), room):
            if len(window := start + tokens[first : first + room]) > 1:
                yield window


def _rows_of(source: Any) -> list[Any]:
    if isinstance(source, Mapping) and "input_ids" in source:
        rows, masks = _rows_of(source["input_ids"]), source.get("attention_mask")
        return rows if masks is None else list(map(np.compress, _rows_of(masks), rows))
    if isinstance(source, (str, Mapping)):
        return [source]
    if (array := host_array(source)) is not None and array.dtype.kind in "iub":
        return list(np.atleast_2d(array))
    if isinstance(source, (bytes, set)) or not isinstance(source, Iterable):
        raise DataError(f"The text is a {type(source).__qualname__}. Give a string, a list of them, or a file.")
    rows = list(source)
    return [rows] if rows and (_is_message(rows[0]) or isinstance(rows[0], (int, np.integer))) else rows


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and "content" in value


def _document(row: Any, number: int) -> Document:
    if isinstance(row, Mapping) and len(keys := [key for key in ("text", "prompt", "messages") if key in row]) == 1:
        row = row[keys[0]]
    if isinstance(row, str):
        if re.search("[\ud800-\udfff]", row):
            raise DataError(f"Entry {number:,} of the text has half of a surrogate pair. Correct it.")
        return row
    if (array := host_array(row)) is not None:
        row = array.tolist()
    if isinstance(row, (list, tuple)) and row:
        if all(map(_is_message, row)):
            return list(row)
        if all(isinstance(token, (int, np.integer)) and token >= 0 for token in row):
            return tuple(map(int, row))
    raise DataError(f"Entry {number:,} of the text is {row!r:.80}. {_FORMS}")


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Join or cut strings into pieces of a bounded length, which end before white space where there is any."""
    rest = ""
    for part in parts:
        rest, start = rest + part, 0
        while len(rest) - start > _PIECE_CHARACTERS:
            stop = start + _PIECE_CHARACTERS
            cut = max(rest.rfind(space, start + 1, stop) for space in " \n")
            yield rest[start : (start := cut if cut > 0 else stop)]
        rest = rest[start:]
    yield rest
