"""Choosing which of a run's fields a metric reads. Fields are named in full, as ``section/field``."""

from __future__ import annotations

from collections.abc import Collection

from isoeval.base.errors import MetricError
from isoeval.base.indices import LABEL_KEYS
from isoeval.base.text import quoted


def short_name(field: str) -> str:
    """Return a field's name without its section."""
    return field.partition("/")[2]


def labels_among(fields: Collection[str]) -> list[str]:
    """Return the fields of the section ``labels``, else label-named fields, as a user's own loop may write them."""
    labels = [field for field in fields if field.startswith("labels/")]
    named = [field for field in fields if short_name(field) in LABEL_KEYS and not field.startswith("keep/")]
    # The labels of a detector's own boxes are outputs.
    return labels or ([] if "outputs/boxes" in fields or len(fields) == 1 else named)


def outputs_among(fields: Collection[str]) -> list[str]:
    """Return the fields of the section ``outputs``, or if there is none, all fields that are not data."""
    labels = labels_among(fields)
    rest = [f for f in fields if f not in labels and not f.startswith(("keep/", "inputs/", "_isoeval"))]
    return [field for field in rest if field.startswith("outputs/")] or rest


def choose(option: str, chosen: str | None, fields: Collection[str]) -> str:
    """Return the field that ``output=`` or ``label=`` means."""
    usual = outputs_among(fields) if option == "output" else labels_among(fields)
    if chosen is None and not usual:
        if option == "output":
            raise MetricError("the run has no outputs. Evaluate again with this metric, or without outputs=False")
        raise MetricError(
            "it needs labels, and the data has none. Put them under the key 'labels', give (inputs, labels) pairs, "
            "or name their column with labels= or --labels"
        )
    if chosen is None and len(usual) == 1:
        return usual[0]
    wanted = "logits" if chosen is None else str(chosen)
    others = [] if chosen is None else [field for field in fields if not field.startswith("_isoeval")]
    for among in (usual, others):
        if len(found := [field for field in among if wanted in (field, short_name(field))]) == 1:
            return found[0]
    problem = f"it cannot tell which {option} to use" if chosen is None else f"it finds no {option} {chosen!r}"
    known = [*map(short_name, usual), *(field for field in others if field.startswith("keep/"))]
    raise MetricError(
        f"{problem}. There are: {quoted(known)}. "
        f"Choose with Metric(..., {option}=NAME), or --metric METRIC,{option}=NAME"
    )


class naming:
    """A context manager that adds the metric's name to a ``MetricError``. A class, since it runs on every batch."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MetricError):
            raise MetricError(f"The metric {self._name!r} cannot be computed: {error}.") from error.__cause__
