"""Converting whatever a model returns to named fields. The first batch determines the schema for all."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import Column, Field
from isoeval.base.errors import DataError, IsoevalWarning, ModelError
from isoeval.base.text import counted, first_line, quoted
from isoeval.base.trees import MAX_DEPTH, UNNAMED, child_names, is_unnamed, items_of, kind_of
from isoeval.data.roles import columns_of_rows
from isoeval.data.shapes import holds_rows, is_flat_list
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.batches import as_column, to_column
from isoeval.tensors.leaves import host_array, is_listlike_array, shape_of, tensor_backend

Choice = str | int | Iterable[str | int] | Mapping[str, str | int]

# An encoder-decoder's cache has a cache, which has a list of layers, which have lists of states.
_OBJECT_DEPTH = 5


def chosen_outputs(choice: Choice | bool | None) -> dict[str, str | int] | None:
    """Return ``outputs=`` as a dict from the names to store to the model's outputs."""
    if choice is None or isinstance(choice, bool):
        return None
    if isinstance(choice, Mapping):
        return dict(choice)
    return {_name(key): key for key in ([choice] if isinstance(choice, (str, int)) else choice)}


class _NoRows(NamedTuple):
    """In place of an output that has no row for each sample."""

    reason: str


@dataclass(frozen=True)
class OutputSchema:
    """How a model's results become fields: ``output``, ``output_0``, ``logits``, ``hidden_states.2``.

    Attributes:
        with_extras: Whether what has no rows is made into rows, and not left out.
        lists: For each list in the result, whether it holds the rows of one output, and not several outputs.
        names: All the outputs, whether chosen or not.
        left_out: The outputs that are skipped because they cannot be stored.
        rowless: The outputs whose shapes would pass, with the reason that their rows are not the samples'.
        extras: The outputs that ``with_extras`` has added.
    """

    choice: Mapping[str, str | int] | None
    axes: BatchAxes
    with_extras: bool = False
    lists: Mapping[str, bool] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    left_out: frozenset[str] = frozenset()
    rowless: Mapping[str, str] = field(default_factory=dict)
    extras: frozenset[str] = frozenset()

    def fields(self, result: Any, rows: int) -> dict[str, Any]:
        """Return the chosen outputs of a batch of ``rows`` samples by name, with the batch axis first."""
        fields: dict[str, Any] = {}
        for name, value in _walk(result, "", 0, lambda path, items: self._is_rows(path, items, rows)):
            if name in fields:
                raise ModelError(f"Two of the model's outputs are both called {name!r}. Rename one.")
            if name in self.left_out:
                fields.update(extras_of(name, value, rows) if self.with_extras else {})
                continue
            if name in self.rowless:
                value = _NoRows(self.rowless[name])
            fields[name] = self.axes.to_first(value, rows, name) if self.axes and shape_of(value) else value
        if self.choice is not None:
            fields = _chosen(fields, self.choice)
        if not fields:
            raise ModelError("The model returned no output. Return a tensor, or a dict or tuple of tensors.")
        return fields

    def columns(self, fields: Mapping[str, Any], rows: int, but: Container[str] = ()) -> dict[str, Column]:
        """Return the fields as host columns, except those named in ``but``."""
        return {name: self._column(name, v, rows, len(fields) > 1) for name, v in fields.items() if name not in but}

    def _is_rows(self, path: str, items: Any, rows: int) -> bool:
        return self.lists[path] if path in self.lists else _holds_rows(items, rows) is True

    def _column(self, name: str, value: Any, rows: int, several: bool) -> Column:
        more = " Or leave it out, by naming the others with outputs= or --output." if several else ""
        if isinstance(value, _NoRows):
            fix = "Return what belongs to each sample alone, such as its embedding."
            raise ModelError(f"The output {name!r} {value.reason}. {fix}{more}")
        shape = () if isinstance(value, (int, float)) else shape_of(value)
        if shape is not None and shape[:1] != (rows,):
            fix = "Return a row for each: look for a mean() or squeeze(), also in preprocess=, or use postprocess=."
            if rows in shape:
                axis = shape.index(rows)
                fix = f"If axis {axis} counts the samples, give batch_axis={{{name!r}: {axis}}}."
            raise ModelError(
                f"The output {name!r} has shape {shape} for a batch of {counted(rows, 'sample')}, so it has no batch "
                f"axis first. {fix}{more}"
            )
        try:
            column = to_column(f"outputs/{name}", value)
        except DataError as error:
            raise ModelError(f"{error}{more}") from None
        if len(column) != rows:
            raise ModelError(f"The output {name!r} has {counted(len(column), 'row')} for a batch of {rows:,}.{more}")
        return column


def is_ambiguous(result: Any, rows: int, axes: BatchAxes, postprocessed: bool) -> str | None:
    """Say what leaves open where a result's samples are, so that only a batch of another size can tell; or None."""
    unsure: list[str] = []

    def is_rows(path: str, items: Any) -> bool:
        if (are_rows := _holds_rows(items, rows)) is None and not postprocessed:
            fix = "Return several outputs in a tuple, and one output's rows from postprocess="
            unsure.append(f"The model's list of {rows} tensors could be outputs, or the rows of one. {fix}")
        return are_rows is not False

    for name, value in _walk(result, "", 0, is_rows):
        if (shape := shape_of(value) or ()).count(rows) > 1 and axes.default != 0 and not axes.stated_name(name):
            fix = f"State it, such as with batch_axis={{{name!r}: 0}}"
            unsure.append(
                f"More than one axis of the output {name!r}, of shape {shape}, could count the samples. {fix}"
            )
    return next(iter(unsure), None) if rows > 1 else None


def unclear_rows(reason: str, rows: int, cause: Exception) -> ModelError:
    """Return the error for an ambiguous result that a batch of another size could not settle."""
    return ModelError(f"{reason}. A batch of {rows} would have told, but failed with {first_line(cause)}")


def settle_outputs(
    result: Any,
    rows: int,
    start: OutputSchema,
    postprocessed: bool,
    stored: Mapping[str, Field],
    other: tuple[Any, int] | None,
) -> OutputSchema:
    """Return the output schema for the model's first result.

    ``stored`` has the output fields of earlier rows. ``other`` is the result for a batch of another size, with that
    size, if the first is ambiguous.
    """
    again, size = other or (None, 0)
    resized = dict(_walk(again, "", 0, lambda path, items: _holds_rows(items, size) is not False))
    lists: dict[str, bool] = {}

    def decide(path: str, items: Any) -> bool:
        are_rows, name = _holds_rows(items, rows), path or UNNAMED
        if are_rows is None and other is not None:
            are_rows = isinstance(resized.get(name), list)
        elif are_rows is None and name in stored:
            are_rows = len(stored[name].shape) == len(shape_of(items[0]) or ())
        lists[path] = postprocessed if are_rows is None else are_rows
        return lists[path]

    outputs, axes = dict(_walk(result, "", 0, decide)), start.axes
    found, rowless = {}, {}
    for name in outputs.keys() & resized.keys():
        shape, now = _shape(outputs[name]), _shape(resized[name])
        if rows in shape and axes.default != 0 and not axes.stated_name(name):
            moved = [axis for axis, pair in enumerate(zip(shape, now, strict=False)) if pair == (rows, size)]
            if len(moved) == 1:
                found[name] = moved[0]
            else:
                rowless[name] = (
                    f"has the shape {shape} for {rows} samples and {now} for {size}, so no row is one sample's own"
                )
    reasons = {
        name: reason
        for name, value in outputs.items()
        if (reason := rowless.get(name) or _cannot_be_stored(value, rows))
    }
    if start.choice is not None or len(reasons) == len(outputs):
        reasons = {}
    extras = {name: extras_of(name, outputs[name], rows) for name in reasons if start.with_extras}
    if lost := [name for name in reasons if not extras.get(name)]:
        said = "; ".join(f"{name!r} {reasons[name]}" for name in lost)
        message = f"Outputs that cannot be stored are left out: {said}. Name the others with outputs= or --output."
        warnings.warn(message, IsoevalWarning, stacklevel=2)
    axes = BatchAxes(axes.default, {**axes.named, **found})
    axes = axes.settled(outputs, rows) if axes else axes
    added = frozenset(name for own in extras.values() for name in own)
    return OutputSchema(
        start.choice, axes, start.with_extras, lists, tuple(outputs), frozenset(reasons), rowless, added
    )


def extras_of(name: str, value: Any, rows: int) -> dict[str, Any]:
    """Return the rows of an output that has none: a batch's one value for each sample, or the tensors in a cache."""
    if isinstance(value, str):
        return {name: [value] * rows}
    # Python's float is no more exact than the model that made it.
    array = (
        np.asarray(value, "float32" if type(value) is float else None)
        if isinstance(value, (int, float))
        else host_array(value)
    )
    if array is not None:
        return {name: np.repeat(array.reshape(1), rows)} if array.size == 1 else {}
    return {path: tensor for path, tensor in tensors_within(name, value) if (shape_of(tensor) or ())[:1] == (rows,)}


def tensors_within(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in an object's public attributes, such as the keys and values of a language model's cache."""
    if tensor_backend(value) is not None:
        yield path, value
    elif depth < _OBJECT_DEPTH and not callable(value):
        kind = kind_of(value)
        keys, items = items_of(value, kind) if kind else items_of(getattr(value, "__dict__", {}), "dict")
        for key, item in zip(keys or range(len(items)), items, strict=True):
            if not str(key).startswith("_"):
                yield from tensors_within(f"{path}.{key}", item, depth + 1)


def _shape(output: Any) -> tuple[int, ...]:
    """Return the shape of a tensor, or of a list of rows as far as they have one."""
    if not isinstance(output, list):
        return shape_of(output) or ()
    shapes = {shape_of(row) or () for row in output}
    return len(output), *(shapes.pop() if len(shapes) == 1 else ())


def _cannot_be_stored(value: Any, rows: int) -> str | None:
    shape = () if isinstance(value, (int, float)) else shape_of(value)
    if shape is not None:
        is_one_number = not shape or (math.prod(shape) == 1 and rows > 1)
        return "is one number for the whole batch" if is_one_number else None
    has_rows = isinstance(value, (list, tuple, range)) or is_listlike_array(value) or as_column(value) is not value
    return None if has_rows else f"is a {type(value).__qualname__}"


def _holds_rows(items: Any, rows: int) -> bool | None:
    """Return whether items are one output's rows; None if unsure. A tuple is not, unless of strings or numbers."""
    return holds_rows(items, rows) if isinstance(items, list) or is_flat_list(items) else False


def _walk(value: Any, path: str, depth: int, is_rows: Callable[[str, Any], bool]) -> Iterator[tuple[str, Any]]:
    kind = kind_of(value)
    if depth > MAX_DEPTH:
        raise ModelError(f"The model's output contains itself, or is nested more than {MAX_DEPTH} deep.")
    if kind in ("list", "tuple") and is_rows(path, value):
        if value and all(isinstance(row, Mapping) for row in value):
            yield from _walk(columns_of_rows(value), path, depth + 1, lambda *_: True)
        else:
            yield path or UNNAMED, value
    elif kind is not None:
        keys, values = items_of(value, kind)
        for name, item in zip(child_names(path, keys, len(values)), values, strict=True):
            yield from _walk(item, name, depth + 1, is_rows)
    elif value is not None:
        yield path or UNNAMED, value


def _name(key: str | int) -> str:
    return key if isinstance(key, str) else f"{UNNAMED}_{key}"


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
