"""Inferring which parts of a batch are the model's inputs, the labels, the index, and columns to keep."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from isoeval.base.errors import DataError
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.text import first_few, quoted
from isoeval.base.trees import items_of, kind_of
from isoeval.data.collating import RowList
from isoeval.data.shapes import holds_rows, is_flat_list, length_of
from isoeval.tensors.leaves import shape_of

Key = str | int
Keys = Key | Iterable[Key]


@dataclass(frozen=True)
class Parameters:
    """A summary of a function's signature, as plain values that can be sent to a loader's workers."""

    names: tuple[str, ...] = ()
    required: int = 0
    any_keyword: bool = False

    @classmethod
    def of(cls, signature: inspect.Signature | None) -> Parameters:
        every = signature.parameters.values() if signature else ()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = sum(p.default is p.empty for p in named)
        return cls(tuple(p.name for p in named), required, any(p.kind is p.VAR_KEYWORD for p in every))

    def take(self, keywords: Collection[Any]) -> bool:
        """Return whether the function accepts just these keywords, and declares one of them if it declares any."""
        known = [keyword in self.names for keyword in keywords]
        fits = all(known) or (self.any_keyword and (any(known) or not self.names))
        return fits and all(name in keywords for name in self.names[: self.required])


@dataclass(frozen=True)
class Roles:
    """The column roles that the user gave, and the parameters of the receiving function, which determine the rest.

    Attributes:
        inputs: Maps parameters to columns.
        by_keyword: Whether the user has named the parameters, and not only the columns.
        needs_labels: Whether a metric will read labels.
        stacks: Whether the input columns are a table's numeric columns, which are stacked into one input.
    """

    inputs: dict[Any, Key] | None
    labels: tuple[Key, ...] | None
    keep: tuple[Key, ...]
    parameters: Parameters
    by_keyword: bool = False
    needs_labels: bool = False
    stacks: bool = False

    @classmethod
    def of(
        cls,
        inputs: Keys | Mapping[str, Key] | None,
        labels: Keys | bool | None,
        keep: Keys,
        parameters: Parameters,
        needs_labels: bool = False,
    ) -> Roles:
        by_keyword = isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)
        if inputs is not None and not isinstance(inputs, Mapping):
            inputs = {key: key for key in _keys(inputs, "inputs")}
        if isinstance(labels, bool):
            labels = None if labels else ()
        label_keys = None if labels is None else _keys(labels, "labels")
        named = None if inputs is None else dict(inputs)
        return cls(named, label_keys, _keys(keep, "keep"), parameters, by_keyword, needs_labels)


class Parts(NamedTuple):
    """A batch, or one sample, split by role. The keys of ``inputs`` are names or positions."""

    index: Any
    inputs: dict[Any, Any]
    labels: dict[str, Any]
    keep: dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """Where each role is in a batch. It is inferred from one batch, and then applied to all.

    Attributes:
        opens_first: Whether a batch is a pair of a dict and labels, whose columns are the dict's.
        skipped: The columns that are not inputs, unless the user has named the inputs.
        unpacks: Whether the one input column is a tuple or dict of the model's arguments.
        doubt: What the user has to state, where the batch could be read in another way too.
    """

    roles: Roles
    opens_first: bool
    labels: tuple[Key, ...]
    skipped: frozenset[Key]
    unpacks: bool = False
    doubt: str | None = None

    def split(self, batch: Any) -> Parts:
        """Return the parts of a batch or sample."""
        columns = _columns_of(batch, self.opens_first)[0]
        if self.roles.inputs is not None:
            inputs = {name: _column(columns, key, "inputs") for name, key in self.roles.inputs.items()}
        else:
            inputs = {key: value for key, value in columns.items() if key not in self.skipped}
        if not inputs:
            raise DataError(f"The data has no inputs: its columns are {quoted(columns)}. Name one with inputs=.")
        if self.unpacks:
            (packed,) = inputs.values()
            inputs = dict(packed if isinstance(packed, Mapping) else enumerate(packed))
        return Parts(
            index=columns.get("index"),
            inputs=inputs,
            labels=_label_fields({key: _column(columns, key, "labels") for key in self.labels}),
            keep={str(key): _column(columns, key, "keep") for key in self.roles.keep},
        )


def settle_layout(batch: Any, roles: Roles, rows: int | None = None) -> Layout:
    """Return the layout of a batch or sample. ``rows`` is the batch's number of samples, if that is known."""
    columns, named = _columns_of(batch, False)
    stated = (*(roles.inputs or {}).values(), *(roles.labels or ()), *roles.keep)
    opens_first = (
        not named
        and len(columns) <= 2
        and isinstance(columns.get(0), Mapping)
        and roles.labels != ()
        and not any(isinstance(key, int) for key in stated)
    )
    columns, named = _columns_of(batch, opens_first)
    labels = _label_keys(columns, named, roles)
    layout = Layout(roles, opens_first, labels, _skipped(columns, labels, roles))
    parts = layout.split(batch)
    if named or len(parts.inputs) > 1:
        return layout
    (packed,) = parts.inputs.values()
    parameters = roles.parameters
    if roles.inputs is not None:  # The one part that was chosen by position may be a dict of tokens.
        unpacks = (
            isinstance(packed, Mapping) and not roles.by_keyword and any(n in packed for n in parameters.names[:1])
        )
        return Layout(roles, False, labels, layout.skipped, unpacks)
    if len(columns) == 1:
        return layout
    label = next(iter(parts.labels.values()), None)
    unpacks = _holds_arguments(packed, length_of(label) if rows is None else rows, label, parameters)
    may_be_input = len(columns) == 2 and len(parameters.names) > 1 and roles.labels is None and not roles.needs_labels
    doubt = None
    if may_be_input and len(shape_of(packed) or ()) > 1 and shape_of(packed) == shape_of(label):
        doubt = (
            f"The second part of each batch could be the labels, or the model's "
            f"{parameters.names[1]!r}. State which it is: labels=1, or inputs=[0, 1]."
        )
    return Layout(roles, False, labels, layout.skipped, unpacks, doubt)


def _skipped(columns: dict[Any, Any], labels: tuple[Key, ...], roles: Roles) -> frozenset[Key]:
    # A kept column that the model names as a parameter is still an input: a mask, for example.
    skipped = {"index", *labels, *(key for key in roles.keep if key not in roles.parameters.names)}
    # So are labels that the model cannot do without, as a language model's own tokens.
    skipped -= set(roles.parameters.names[:1]).intersection(roles.labels or ())
    count, needed = len(columns.keys() - skipped), roles.parameters.names[: roles.parameters.required]
    if not count:
        return frozenset(skipped - set(roles.keep))
    return frozenset(skipped - set(needed).intersection(labels) if count < len(needed) else skipped)


def _label_keys(columns: dict[Any, Any], named: bool, roles: Roles) -> tuple[Key, ...]:
    if roles.labels is not None:
        return roles.labels
    taken = {*(roles.inputs or {}).values(), *(() if named else roles.keep)}
    free = [key for key in columns if key not in taken]
    if named:
        found = tuple(key for key in LABEL_KEYS if key in free)
        if len(found) > 1:
            raise DataError(
                f"The data has both {found[0]!r} and {found[1]!r}, and either could be the labels. "
                "Choose with labels= or --labels."
            )
        return found
    if roles.inputs is not None:
        return tuple(free) if len(free) == 1 else ()
    required = roles.parameters.required
    is_packed = len(free) == 2 and kind_of(columns[free[0]]) and not is_flat_list(columns[free[0]])
    if len(free) == 1 or (len(free) == required and not is_packed):
        return ()
    if len(free) == 2 or len(free) - 1 == required:
        return tuple(free[-1:])
    raise DataError(
        f"A batch has {len(columns)} parts, so it is not a pair (inputs, labels). "
        "Say which is which, by position: inputs=[0, 1], labels=2."
    )


def _holds_arguments(packed: Any, rows: int | None, label: Any, parameters: Parameters) -> bool:
    """Return whether the first part of a pair holds several inputs, rather than one such as a detector's images."""
    if not isinstance(packed, (list, tuple)) or is_flat_list(packed):
        return isinstance(packed, Mapping)
    # Collating turns a tuple of inputs into a list, so only the model can say that a list is one input.
    if isinstance(packed, list) and parameters.required == 1:
        return False
    are_rows = False if rows is None else holds_rows(packed, rows)
    if are_rows is None:  # zip(*samples) makes a tuple of the labels too.
        too_many = 0 < len(parameters.names) < len(packed)
        are_rows = too_many or (parameters.required <= 1 and isinstance(label, (list, tuple)))
    return not are_rows or (rows == parameters.required > 1)


def _keys(keys: Any, option: str) -> tuple[Key, ...]:
    listed = (keys,) if isinstance(keys, str) or not isinstance(keys, Iterable) else tuple(keys)
    if not all(isinstance(key, (str, int)) for key in listed):
        raise DataError(
            f"{option}= takes the names or positions of columns, not a value of type {type(keys).__qualname__}."
        )
    return listed


def _columns_of(batch: Any, opens_first: bool) -> tuple[dict[Any, Any], bool]:
    """Return a batch's columns, and whether they have names."""
    kind = kind_of(batch)
    if kind is None or isinstance(batch, RowList) or is_flat_list(batch):
        return {0: batch}, False
    keys, values = items_of(batch, kind)
    if opens_first:
        return {**values[0], **dict(zip(["labels"], values[1:], strict=False))}, True
    if kind in ("dict", "dataclass") or (kind == "namedtuple" and any(key in LABEL_KEYS for key in keys)):
        return dict(zip(keys, values, strict=True)), True
    return dict(enumerate(values)), False


def _column(columns: dict[Any, Any], key: Key, option: str) -> Any:
    if key not in columns:
        known = first_few(map(repr, columns), len(columns), 20)
        raise DataError(f"{option} names {key!r}, which the data does not have. It has: {known}.")
    return columns[key]


def _label_fields(labels: dict[Key, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in labels.items():
        name = key if isinstance(key, str) else "labels" if len(labels) == 1 else f"labels_{key}"
        if isinstance(value, (list, tuple)) and value and all(isinstance(row, Mapping) for row in value):
            value = columns_of_rows(value)
        if isinstance(value, Mapping):
            fields.update({str(k) if len(labels) == 1 else f"{name}.{k}": v for k, v in value.items()})
        else:
            fields[name] = value
    return fields


def columns_of_rows(rows: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Return a list of dicts as a dict of lists, with None where a row lacks a key."""
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
