"""From whatever a model returns to named fields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from isoeval.errors import DataError, ModelError
from isoeval.evaluation.roles import is_rows
from isoeval.tensors.batches import to_column
from isoeval.tensors.columns import Column
from isoeval.tensors.leaves import shape_of
from isoeval.text import counted, quoted
from isoeval.trees import MAX_DEPTH, UNNAMED, items_of, kind_of

Choice = str | int | Iterable[str | int] | Mapping[str, str | int]

# A list of n tensors of n rows each, for a batch of n, is n outputs up to this n, and n rows above it.
_MOST_OUTPUTS = 8


class OutputNamer:
    """Names a model's outputs: ``output``, ``output_0``, ``logits``, ``hidden_states.2``."""

    def __init__(self, choice: Choice | None, postprocessed: bool) -> None:
        if isinstance(choice, (str, int)):
            choice = [choice]
        if choice is not None and not isinstance(choice, Mapping):
            choice = {_name(key): key for key in choice}
        self._choice = choice
        self._postprocessed = postprocessed
        # A list is either the rows of one output or several outputs. The first batch settles which.
        self._holds_rows: dict[str, bool] = {}
        self._guessed = False

    def columns(self, result: Any, rows: int) -> dict[str, Column]:
        """Return the chosen outputs of one batch of ``rows`` samples."""
        fields: dict[str, Any] = {}
        for name, value in self._walk(result, "", rows, 0):
            if name in fields:
                raise ModelError(f"Two of the model's outputs are both called {name!r}. Rename one.")
            fields[name] = value
        if self._choice is not None:
            fields = _chosen(fields, self._choice)
        if not fields:
            raise ModelError("The model returned no output. Return a tensor, or a dict or tuple of tensors.")
        return {name: _column(name, value, rows, len(fields) > 1) for name, value in fields.items()}

    def must_guess(self, result: Any, rows: int) -> bool:
        """Say whether this first result has a list that may be rows or several outputs."""
        if self._holds_rows:
            return False
        trial = OutputNamer(None, self._postprocessed)
        list(trial._walk(result, "", rows, 0))
        return trial._guessed

    def _walk(self, value: Any, path: str, rows: int, depth: int) -> Iterator[tuple[str, Any]]:
        kind = kind_of(value)
        if depth > MAX_DEPTH:
            raise ModelError(f"The model's output contains itself, or is nested more than {MAX_DEPTH} deep.")
        if kind in ("list", "tuple"):
            if path not in self._holds_rows:
                self._holds_rows[path] = self._are_rows(value, rows)
            if self._holds_rows[path]:
                kind = "dict" if value and all(isinstance(row, Mapping) for row in value) else None
                value = {key: [row.get(key) for row in value] for key in value[0]} if kind else value
                self._holds_rows.update({_child(path, key): True for key in value} if kind else {})
        if kind is None:
            if value is not None:
                yield path or UNNAMED, value
            return
        keys, values = items_of(value, kind)
        if not keys and not path:
            keys = (UNNAMED,) if len(values) == 1 else tuple(map(_name, range(len(values))))
        for key, item in zip(keys or range(len(values)), values, strict=True):
            yield from self._walk(item, _child(path, key), rows, depth + 1)

    def _are_rows(self, values: Any, rows: int) -> bool:
        if len(values) != rows or not (isinstance(values, list) or is_rows(values)):
            return False
        batched = all((shape_of(value) or ())[:1] == (rows,) for value in values)
        self._guessed |= batched and not self._postprocessed
        return self._postprocessed or not batched or rows > _MOST_OUTPUTS


def _name(key: str | int) -> str:
    return key if isinstance(key, str) else f"{UNNAMED}_{key}"


def _child(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def is_unnamed(name: str) -> bool:
    """Say whether a field's name is one that stands for a position."""
    return name == UNNAMED or (name.startswith(f"{UNNAMED}_") and name[len(UNNAMED) + 1 :].isdigit())


def _chosen(fields: dict[str, Any], choice: Mapping[str, str | int]) -> dict[str, Any]:
    fresh = all(isinstance(key, str) and not is_unnamed(key) for key in choice.values())
    if fresh and len(choice) == len(fields) and all(map(is_unnamed, fields)):
        return dict(zip(choice, fields.values(), strict=True))
    chosen = {}
    for name, key in choice.items():
        old = UNNAMED if key == 0 and UNNAMED in fields else _name(key)
        found = {name + k[len(old) :]: v for k, v in fields.items() if k == old or k.startswith(f"{old}.")}
        if not found:
            raise ModelError(f"The model has no output {key!r}. It has: {quoted(fields)}.")
        chosen.update(found)
    return chosen


def _column(name: str, value: Any, rows: int, several: bool) -> Column:
    leave_out = " Or leave it out, by naming the others with outputs= or --output." if several else ""
    shape = () if isinstance(value, (int, float)) else shape_of(value)
    if shape is not None and shape[:1] != (rows,):
        raise ModelError(
            f"The output {name!r} has shape {shape} for a batch of {counted(rows, 'sample')}, so it has no batch "
            f"axis. Return one row for each sample: look for a mean() or squeeze(), or use postprocess=.{leave_out}"
        )
    try:
        column = to_column(f"outputs/{name}", value)
    except DataError as error:
        raise ModelError(f"{error}{leave_out}") from None
    if len(column) != rows:
        raise ModelError(f"The output {name!r} has {counted(len(column), 'row')} for a batch of {rows:,}.{leave_out}")
    return column
