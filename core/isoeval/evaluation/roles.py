"""Which parts of a batch are the model's inputs, the labels, the index, and columns to keep."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from isoeval.errors import DataError
from isoeval.tensors.indices import LABEL_KEYS
from isoeval.text import quoted
from isoeval.trees import items_of, kind_of

Key = str | int
Keys = Key | Iterable[Key]


class Parts(NamedTuple):
    """A batch, or one sample, split by role. ``inputs`` go to the model by keyword or by position."""

    indices: Any
    inputs: dict[Any, Any]
    by_keyword: bool
    labels: dict[str, Any]
    keep: dict[str, Any]


@dataclass(frozen=True)
class Roles:
    """The user's naming of the columns, and the model's parameters, which settle what that leaves open."""

    inputs: dict[Any, Key] | None
    labels: tuple[Key, ...] | None
    keep: tuple[Key, ...]
    parameters: tuple[str, ...]
    required: int | None

    @classmethod
    def of(
        cls,
        inputs: Keys | Mapping[str, Key] | None,
        labels: Keys | bool | None,
        keep: Keys,
        signature: inspect.Signature | None,
    ) -> Roles:
        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = {key: key for key in _keys(inputs, "inputs")}
        named = [p for p in signature.parameters.values() if "VAR" not in p.kind.name] if signature else []
        return cls(
            inputs=None if inputs is None else dict(inputs),
            labels=None if labels is None or labels is True else () if labels is False else _keys(labels, "labels"),
            keep=_keys(keep, "keep"),
            parameters=tuple(p.name for p in named),
            required=sum(p.default is p.empty for p in named) or None,
        )

    def split(self, batch: Any) -> Parts:
        """Return the parts of a batch or sample."""
        columns, named = _columns_of(batch)
        if not named and len(columns) <= 2 and self._names_inner_columns(columns):
            inner = _columns_of(columns[0])[0]
            columns, named = {**inner, "labels": columns[1]} if len(columns) == 2 else inner, True
        labels = self._label_keys(columns, named)
        if self.inputs is not None:
            inputs = {name: _column(columns, key, "inputs") for name, key in self.inputs.items()}
        else:
            # A kept column that the model names as a parameter is still an input: a mask, for example.
            skipped = {"index", *labels, *(key for key in self.keep if key not in self.parameters)}
            inputs = {key: value for key, value in columns.items() if key not in skipped}
            needed = self.parameters[: self.required or 0]
            if inputs and len(inputs) < len(needed):  # So are labels that the model cannot do without.
                inputs.update({key: columns[key] for key in labels if key in needed and key in columns})
            inputs = inputs or {key: columns[key] for key in self.keep if key in columns}
        if not inputs:
            raise DataError(f"The data has no inputs: its columns are {quoted(columns)}. Name one with inputs=.")
        if self.inputs is None and not named and len(inputs) == 1 and len(columns) > 1:
            inputs = _spread(next(iter(inputs.values())), self.required)
        elif not named and self._holds_arguments(inputs):
            inputs = dict(next(iter(inputs.values())))
        return Parts(
            indices=columns.get("index"),
            inputs=inputs,
            by_keyword=len(inputs) > 1 and all(isinstance(key, str) for key in inputs),
            labels=_label_fields({key: _column(columns, key, "labels") for key in labels}),
            keep={str(key): _column(columns, key, "keep") for key in self.keep},
        )

    def _holds_arguments(self, inputs: dict[Any, Any]) -> bool:
        """Say whether the one part that was chosen by position is a dict of the model's arguments, as tokens are."""
        (key, value), *others = inputs.items()
        is_lone_dict = not others and isinstance(key, int) and isinstance(value, Mapping)
        return self.inputs is not None and is_lone_dict and bool(self.parameters) and self.parameters[0] in value

    def _names_inner_columns(self, columns: dict[Any, Any]) -> bool:
        stated = (*(self.inputs or {}).values(), *(self.labels or ()), *self.keep)
        unnumbered = not any(isinstance(key, int) for key in stated)
        return unnumbered and isinstance(columns.get(0), Mapping) and self.labels != ()

    def _label_keys(self, columns: dict[Any, Any], named: bool) -> tuple[Key, ...]:
        if self.labels is not None:
            return self.labels
        taken = {*(self.inputs or {}).values(), *(() if named else self.keep)}
        free = [key for key in columns if key not in taken]
        if named:
            found = tuple(key for key in LABEL_KEYS if key in free)
            if len(found) > 1:
                raise DataError(
                    f"The data has both {found[0]!r} and {found[1]!r}, and either could be the labels. "
                    "Choose with labels= or --labels."
                )
            return found
        if self.inputs is not None:
            return tuple(free) if len(free) == 1 else ()
        if len(free) == 1 or (len(free) > 2 and len(free) == self.required):
            return ()
        if len(free) == 2 or len(free) - 1 == self.required:
            return tuple(free[-1:])
        raise DataError(
            f"A batch has {len(columns)} parts, so it is not a pair (inputs, labels). "
            "Say which is which, by position: inputs=[0, 1], labels=2."
        )


def is_rows(value: Any) -> bool:
    """Say whether a list holds strings or numbers, so that it is one column and not several."""
    return isinstance(value, (list, tuple)) and all(isinstance(item, (str, bytes, int, float)) for item in value)


def _keys(keys: Any, option: str) -> tuple[Key, ...]:
    listed = (keys,) if isinstance(keys, str) or not isinstance(keys, Iterable) else tuple(keys)
    if not all(isinstance(key, (str, int)) for key in listed):
        raise DataError(
            f"{option}= takes the names or positions of columns, not a value of type {type(keys).__qualname__}."
        )
    return listed


def _columns_of(batch: Any) -> tuple[dict[Any, Any], bool]:
    kind = kind_of(batch)
    if kind is None or is_rows(batch):
        return {0: batch}, False
    keys, values = items_of(batch, kind)
    if kind in ("dict", "dataclass") or (kind == "namedtuple" and any(key in LABEL_KEYS for key in keys)):
        return dict(zip(keys, values, strict=True)), True
    return dict(enumerate(values)), False


def _column(columns: dict[Any, Any], key: Key, option: str) -> Any:
    if key not in columns:
        raise DataError(f"{option} names {key!r}, which the data does not have. It has: {quoted(columns)}.")
    return columns[key]


def _spread(inputs: Any, required: int | None) -> dict[Any, Any]:
    """Return the first part of a pair as the model's inputs."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    # Collating turns a tuple of inputs into a list, but a detector takes one list of images.
    several = isinstance(inputs, tuple) or (isinstance(inputs, list) and required != 1)
    return dict(enumerate(inputs)) if several and not is_rows(inputs) else {0: inputs}


def _label_fields(labels: dict[Key, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in labels.items():
        name = key if isinstance(key, str) else "labels" if len(labels) == 1 else f"labels_{key}"
        if isinstance(value, (list, tuple)) and value and all(isinstance(row, Mapping) for row in value):
            value = {inner: [row[inner] for row in value] for inner in value[0]}
        if isinstance(value, Mapping):
            fields.update({str(k) if len(labels) == 1 else f"{name}.{k}": v for k, v in value.items()})
        else:
            fields[name] = value
    return fields
