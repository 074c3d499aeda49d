"""Parsing class names, and converting labels that are names to class numbers."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.base.columns import TEXT_LIST, Column
from isoeval.base.errors import DataError
from isoeval.base.host import Array, as_numbers
from isoeval.base.paths import PathLike
from isoeval.base.text import first_few
from isoeval.models.callees import Callee

Classes = PathLike | Iterable[Any] | Mapping[int, str]

MAX_FILE_BYTES = 16 * 1024**2


def class_names(classes: Classes) -> tuple[str, ...]:
    """Return the names, given a list, a dict by number, a string with commas, or a file with one on each line."""
    given: Any = classes
    if isinstance(classes, (str, os.PathLike)):
        text = os.fsdecode(classes)
        is_list = isinstance(classes, str) and "," in text and not os.path.isfile(text)
        given = text.split(",") if is_list else _lines(text)
    elif isinstance(classes, Mapping):
        by_number = {str(number): name for number, name in classes.items()}
        if by_number.keys() != set(map(str, range(len(by_number)))):
            raise DataError("A dict in classes= goes from the numbers 0, 1, 2 and so on to names, as id2label does.")
        given = [by_number[str(number)] for number in range(len(by_number))]
    elif not isinstance(classes, Iterable) or isinstance(classes, (set, frozenset)):
        raise DataError(f"classes= takes a list of names, in the order of the scores, not {classes!r}.")
    names = tuple(str(name).strip() for name in given)
    if not names or not all(names):
        problem = f"The name of class {names.index('')} is blank" if names else "There is no name"
        raise DataError(f"{problem} in classes=. Give one name for each score, in their order.")
    return names


def _lines(file: str) -> list[str]:
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"The file of classes {file!r} has more than 16 MiB. Give one with a name on each line.")
        return path.read_text("utf-8-sig").strip().splitlines()
    except OSError as cause:
        problem = (
            f"cannot be read: {cause.strerror}. Give names with commas between them, or a file of one on each line"
        )
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    raise DataError(f"The file of classes {file!r} {problem}.")


def object_of(model: Callee) -> Any:
    """Return the module or the function that a model is, whose attributes may declare its columns and classes."""
    return model.module if model.module is not None else getattr(model, "source", None)


def settled_classes(given: Classes | None, model: Callee) -> tuple[str, ...] | None:
    """Return the user's classes, or else the ``classes_`` that a function declares. The two must agree."""
    names, declared = None if given is None else class_names(given), getattr(object_of(model), "classes_", None)
    own = class_names(declared) if declared is not None and getattr(declared, "ndim", None) == 1 else None
    if names and own and own not in (names, tuple(map(str, range(len(names))))):
        raise DataError(
            f"The model's scores are of the classes {first_few(map(repr, own), len(own))}. Leave classes= out."
        )
    return names or own


def id2label_of(model: Callee) -> tuple[str, ...]:
    """Return the classes that a module's config names, if any."""
    with suppress(AttributeError, DataError):
        return class_names(object_of(model).config.id2label)
    return ()


def classes_among(declared: tuple[str, ...], labels: Iterable[object], test: Any = all) -> tuple[str, ...] | None:
    """Return a model's classes if the data calls its labels by them."""
    folded = set(map(str.casefold, declared))
    return declared if test(isinstance(label, str) and label.casefold() in folded for label in labels) else None


def _renumbering(own: tuple[str, ...], names: tuple[str, ...]) -> Array:
    """Return the model's number for each of the data's classes. Where the names say nothing, the numbers stay."""
    places = {name.casefold(): number for number, name in enumerate(names)}
    found = [places.get(name.strip().casefold()) for name in own]
    if None not in found and len(places) == len(names):
        return np.array(found, np.int64)
    if len(places) == len(names) and any(place not in (None, number) for number, place in enumerate(found)):
        raise DataError(
            f"The data numbers its classes as {first_few(map(repr, own), len(own), 10)}, and the model as "
            f"{first_few(map(repr, names), len(names), 10)}. Give the data's names in the order of the scores, "
            "with classes= or --classes."
        )
    return np.arange(len(own))


class ClassNumbers:
    """Turns labels that are the names of classes into their numbers."""

    def __init__(self, names: tuple[str, ...], own: Mapping[str, tuple[str, ...]]) -> None:
        self.names = names
        self._renumbered = {field: _renumbering(theirs, names) for field, theirs in own.items()}
        counts = Counter(names)
        self._numbers = {name: number for number, name in enumerate(names) if counts[name] == 1}
        folded = Counter(map(str.casefold, names))
        self._in_any_case = {name.casefold(): name for name in names if folded[name.casefold()] == 1}
        # Classes called -1 and 1, or 1 to 5, are names too, though a table gives them as numbers.
        self._are_numerals = all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)
        self._by_value = {np.float32(name): name for name in names} if self._are_numerals else {}

    def number(self, field: str, labels: Column, indices: Array) -> Column:
        """Return a batch's labels as class numbers. Labels that are not names are returned unchanged."""
        if (numbers := self._renumbered.get(field)) is not None and "int" in labels.dtype:
            values = labels.values.astype(np.int64)
            is_class = (values >= 0) & (values < len(numbers))
            return Column("int64", np.where(is_class, numbers[values * is_class], values), labels.shapes)
        if labels.dtype == TEXT_LIST:
            rows = zip(labels.rows(), indices, strict=True)
            return Column.of_arrays("int64", [self._numbered(field, row, [index] * len(row)) for row, index in rows])
        if labels.dtype == "str":
            return Column("int64", self._numbered(field, labels.rows(), indices))
        if labels.dtype == "bool" and {"False", "True"} == set(self.names):
            return Column("int64", np.where(labels.values, self._numbers["True"], self._numbers["False"]))
        if self._are_numerals and labels.field.shape in ((), (1,)) and labels.dtype != "bytes":
            names = [self._name_of(value) for value in as_numbers(labels.values).ravel().tolist()]
            return Column("int64", self._numbered(field, names, indices).reshape(labels.values.shape))
        return labels

    def _name_of(self, value: float) -> str:
        text = str(value).removesuffix(".0")
        return text if text in self._numbers or type(value) is int else self._by_value.get(np.float32(value), text)

    def _numbered(self, field: str, labels: Iterable[str], indices: Iterable[int]) -> Array:
        numbers = []
        for label, index in zip(labels, indices, strict=True):
            if (name := self._in_any_case.get(label.strip().casefold(), label.strip())) not in self._numbers:
                known = first_few(map(repr, self.names), len(self.names), 10)
                problem = "the name of several classes" if name in self.names else f"none of the classes {known}"
                raise DataError(
                    f"Sample {index} has {label!r} in {field!r}, which is {problem}. "
                    "Correct it, or classes= or --classes."
                )
            numbers.append(self._numbers[name])
        return np.array(numbers, np.int64)
