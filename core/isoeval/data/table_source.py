"""A table as a data source: which columns are the inputs, and whether they are stacked into one input."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.errors import DataError, IsoevalWarning
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.text import first_few
from isoeval.data import frames
from isoeval.data.classes import classes_among, object_of
from isoeval.data.collating import Uneven, stack_samples
from isoeval.data.images import ImageFolder
from isoeval.data.options import DataOptions
from isoeval.data.roles import Key, Roles, settle_layout
from isoeval.data.sources import Batch, Indexed, Plan
from isoeval.data.tables import Table
from isoeval.tensors.batches import to_index


def open_table(table: Table, options: DataOptions) -> Indexed:
    """Return the source for a table, having checked the columns that are needed."""
    spelling = _spelling(table, options.roles)
    columns = {name: column for column, name in spelling.items()}
    roles = _by_name(options.roles, list(columns))
    classes, own_names = options.classes, {}
    if len(table):
        roles = _with_inputs(table, columns, _in_fitted_order(roles, columns, options), options)
        parts = settle_layout(columns, roles).split(columns)
        table.keep_exact([column for column in parts.keep.values() if column not in parts.inputs.values()])
        # A column that is named for preprocess is the user's to read, such as texts that are often numbers.
        if options.preprocess is None or options.roles.inputs is None or roles.stacks:
            table.check(list(parts.inputs.values()), numbers=roles.stacks)
        if roles.labels is None and "y" in parts.labels and {"x", "z"} <= set(map(str.lower, columns)):
            raise DataError(
                "Beside 'x' and 'z', the column 'y' could be the labels or a coordinate. State it: labels='y' "
                "(--labels y), another column, or labels=False (--no-labels)."
            )
        own_names = {name: names for name, column in parts.labels.items() if (names := table.classes_of(column))}
        if classes is None and len(parts.labels) == 1 and (declared := options.declared_classes):
            (column,) = parts.labels.values()
            named = table.classes_of(column) or getattr(table, "classes", None) or table.read(range(1))[column]
            classes = classes_among(declared, named, any if own_names else all)
        table.check_labels(list(parts.labels.values()), classes or ())
        table.check_labels([] if parts.index is None else [parts.index], ())
        table.check([parts.index] if parts.index is not None and table.is_numeric(parts.index) else [], numbers=True)
        if options.limit is None:
            table.check_end()

    def load(plan: Plan) -> Iterator[Batch]:
        for span in plan:
            read = table.read(span)
            batch = {name: _marked(read[column]) for name, column in columns.items()}
            yield Batch(batch, to_index(span), stacked=True)

    return Indexed(
        len(table), load, roles, options.samples_per_batch, classes=classes, own_names=own_names, is_thread_safe=True
    )


def open_images(folder: ImageFolder, options: DataOptions) -> Indexed:
    """Return the source for a folder of images. Their file names are kept."""
    roles = options.roles
    keep = tuple(dict.fromkeys([*roles.keep, "file"]))
    roles = dataclasses.replace(roles, keep=keep, inputs=roles.inputs or {"image": "image"})
    source = open_table(folder, dataclasses.replace(options, roles=roles))
    return dataclasses.replace(source, classes=source.classes or folder.classes)


def open_hf_dataset(data: Any, options: DataOptions) -> Indexed:
    """Return the source for a Hugging Face ``Dataset``. Its batches equal those from stacking its samples."""
    source = open_table(frames.open_hf_dataset(data), options)
    is_plain = data.format["type"] is None
    # A module or file casts its inputs to its own dtype anyway.
    casts = options.preprocess is None and options.model.table_input("float64").shape is not None
    not_inputs = {*(source.roles.labels or LABEL_KEYS), *source.roles.keep}

    def as_samples_give(name: str, rows: Any) -> Any:
        if isinstance(rows, Uneven):
            return Uneven(as_samples_give(name, row) for row in rows)
        if isinstance(rows, list) and isinstance(rows[0], Mapping):
            with suppress(DataError):
                return stack_samples(rows, name)
        if is_plain and isinstance(rows, np.ndarray) and rows.dtype.kind in "iuf" and rows.itemsize < 8:
            if rows.dtype.kind != "f":
                return rows.astype(np.int64)
            return rows if casts and name not in not_inputs else rows.astype(np.float64)
        return rows

    def load(plan: Plan) -> Iterator[Batch]:
        for batch in source.load(plan):
            yield batch._replace(data={name: as_samples_give(name, rows) for name, rows in batch.data.items()})

    return dataclasses.replace(source, load=load, is_thread_safe=data.format["type"] != "custom")


def _marked(rows: Any) -> Any:
    return Uneven(rows) if isinstance(rows, list) and rows and isinstance(rows[0], np.ndarray) else rows


def _spelling(table: Table, roles: Roles) -> dict[str, str]:
    """Return the name to use for each column. In a file, ``Label`` matches ``label`` unless that exists too."""
    stated = [
        key for key in (*(roles.inputs or {}).values(), *(roles.labels or ()), *roles.keep) if isinstance(key, str)
    ]
    # What pandas stored as its index is a column only if something asks for it.
    unused = set(getattr(table, "row_labels", ())) - {*stated, "index", *LABEL_KEYS, *roles.parameters.names}
    spelling = {name: name for name in table.names if name not in unused}
    if table.path is None:
        return spelling
    has_labels = roles.labels is not None or any(key in table.names for key in LABEL_KEYS)
    # Y alone is as likely a coordinate, so it counts only where nothing else is called a label.
    labels = [key for key in LABEL_KEYS[:-1] if key in map(str.casefold, table.names)] or LABEL_KEYS[-1:]
    for wanted in (*stated, "index", *(() if has_labels else labels), *roles.parameters.names):
        alike = [name for name in spelling if name.casefold() == wanted.strip().casefold()]
        if len(alike) == 1 and alike[0] not in stated and spelling[alike[0]] == alike[0]:
            spelling[alike[0]] = wanted
    return spelling


def _by_name(roles: Roles, names: list[str]) -> Roles:
    """Return the roles with a name in place of each position."""

    def name(key: Key) -> Key:
        if isinstance(key, str) or str(key) in names:
            return str(key)
        return names[key] if -len(names) <= key < len(names) else key

    return dataclasses.replace(
        roles,
        inputs=None if roles.inputs is None else {parameter: name(key) for parameter, key in roles.inputs.items()},
        labels=None if roles.labels is None else tuple(map(name, roles.labels)),
        keep=tuple(map(name, roles.keep)),
    )


def _in_fitted_order(roles: Roles, columns: dict[str, str], options: DataOptions) -> Roles:
    """Return the roles with the inputs that an estimator was fitted on, in that order."""
    fitted = [str(name) for name in getattr(object_of(options.model), "feature_names_in_", ())]
    stated = None if roles.inputs is None else set(roles.inputs.values())
    if not fitted or options.preprocess is not None or (stated is not None and stated != set(fitted)):
        return roles
    if missing := [name for name in fitted if name not in columns]:
        raise DataError(
            f"The model was fitted on the columns {first_few(map(repr, missing), len(missing))}, which the data lacks. "
            "Rename its columns, or name them in the model's order with inputs= or --input."
        )
    return dataclasses.replace(roles, inputs={name: name for name in fitted}, by_keyword=True)


def _with_inputs(table: Table, columns: dict[str, str], roles: Roles, options: DataOptions) -> Roles:
    """Return the roles, with the inputs chosen where the columns are not simply the parameters."""
    layout, parameters = settle_layout(columns, roles), roles.parameters
    inputs = layout.split(columns).inputs
    texts = [name for name, column in inputs.items() if not table.is_numeric(column)]
    if len(inputs) == 1 and not (roles.by_keyword and roles.parameters.any_keyword):
        # A data frame's one column goes as it is, like any array.
        takes_rows = len(options.model.table_input("float64").shape or ()) == 2 and options.preprocess is None
        return dataclasses.replace(roles, stacks=takes_rows and not texts and table.path is not None)
    if roles.by_keyword or parameters.take(inputs):
        return roles
    takes_one = parameters.required <= 1
    if roles.inputs is None and (texts or not takes_one):
        named = [name for name in inputs if name in parameters.names]
        chosen = named if named and parameters.take(named) and (not takes_one or named[0] in texts) else []
        if options.preprocess is not None and takes_one and len(texts) == 1:
            chosen = texts
        if chosen:
            unused = [name for name in inputs if name not in chosen]
            message = (
                f"Of the data's columns, {first_few(map(repr, chosen), len(chosen))} is taken for the input, and "
                f"{first_few(map(repr, unused), len(unused))} not used. State that with inputs= or --input."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=2)
            return dataclasses.replace(roles, inputs={name: name for name in chosen}, labels=layout.labels)
    if takes_one:
        # preprocess gets a dict of columns that are not all numbers, and the model an error that names the cell.
        return dataclasses.replace(roles, stacks=not texts or options.preprocess is None)
    if roles.inputs is None and all(name.isdecimal() for name in inputs):  # A data frame without names.
        return dataclasses.replace(roles, inputs=dict(enumerate(inputs)), labels=layout.labels)
    return roles
