"""The validated data options, from the user's arguments and from the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isoeval.base.errors import DataError
from isoeval.base.references import is_factory, is_reference, referenced
from isoeval.base.signatures import signature_of
from isoeval.base.sizes import whole_number
from isoeval.data.classes import Classes, id2label_of, settled_classes
from isoeval.data.roles import Key, Keys, Parameters, Roles
from isoeval.models.callees import Callee
from isoeval.tensors.axes import BatchAxes, BatchAxis

BATCH_SIZE = 32

Preprocess = Callable[..., Any] | str


@dataclass(frozen=True)
class DataOptions:
    """The validated data options. ``batch_size`` is the user's, if any, and ``model`` receives the batches."""

    model: Callee
    roles: Roles
    batch_size: int | None
    limit: int | None
    axes: BatchAxes
    stated_axes: BatchAxes
    preprocess: Callable[..., Any] | None
    preprocess_name: str | None
    classes: tuple[str, ...] | None
    declared_classes: tuple[str, ...]
    is_pretrained: bool
    allow_gaps: bool
    default_batch_size: int = BATCH_SIZE

    @classmethod
    def of(
        cls,
        model: Callee,
        *,
        inputs: Keys | Mapping[str, Key] | None = None,
        labels: Keys | bool | None = None,
        keep: Keys = (),
        batch_size: int | None = None,
        limit: int | None = None,
        batch_axis: BatchAxis | None = None,
        preprocess: Preprocess | None = None,
        classes: Classes | None = None,
        allow_gaps: bool = False,
        needs_labels: bool = False,
        peers: Sequence[Callee] = (),
    ) -> DataOptions:
        """Validate the options. A model that brings no ``preprocess`` or classes takes those of one of its peers."""
        lender = next((callee for callee in (model, *peers) if callee.pretrained), model)
        function = None if preprocess is None else _function(preprocess)
        if function is None and lender.pretrained is not None and lender.pretrained.preprocessor is not None:
            function = lender.pretrained.preprocessor(inputs is not None, needs_labels)
        parameters = Parameters.of(model.signature if function is None else _signature(function))
        stated_axes = BatchAxes.of(batch_axis)
        return cls(
            model=model,
            roles=Roles.of(inputs, labels, keep, parameters, needs_labels),
            batch_size=None if batch_size is None else whole_number(batch_size, "batch_size"),
            limit=None if limit is None else whole_number(limit, "limit"),
            axes=model.batch_axes(stated_axes),
            stated_axes=stated_axes,
            preprocess=function,
            preprocess_name=preprocess if isinstance(preprocess, str) else None,
            classes=settled_classes(classes, model),
            declared_classes=id2label_of(lender),
            is_pretrained=lender.pretrained is not None,
            allow_gaps=allow_gaps,
        )

    @property
    def samples_per_batch(self) -> int:
        """The user's batch size, or else the default, rounded to a multiple of what a model file accepts."""
        sizes = self.model.batch_sizes(self.axes)
        multiple = sizes[0] if sizes else 1
        return self.batch_size or max(self.default_batch_size // multiple, 1) * multiple

    def flags(self) -> list[str]:
        """Return the command-line flags that reproduce the options for getting the model's inputs."""
        roles, axes = self.roles, self.stated_axes
        named = {
            "--input": [f"{name}={key}" if roles.by_keyword else key for name, key in (roles.inputs or {}).items()],
            "--labels": roles.labels or (),
            "--keep": roles.keep,
            "--preprocess": [self.preprocess_name] if self.preprocess_name else [],
            "--batch-axis": [axes.default] if axes.default else [f"{name}={axis}" for name, axis in axes.named.items()],
        }
        flags = [word for flag, values in named.items() for value in values for word in (flag, str(value))]
        return [*flags, "--no-labels"] if roles.labels == () else flags

    def names_of(self, key: Any, place: int) -> tuple[str, ...]:
        """Return the names that ``batch_axis=`` accepts for an input: its key, its column and its parameter."""
        parameters = [spec.name for spec in self.model.inputs]
        column = (self.roles.inputs or {}).get(key, key)
        return str(key), str(column), *([] if key in parameters else parameters[place : place + 1])


def _function(preprocess: Any) -> Callable[..., Any]:
    found = preprocess
    if isinstance(preprocess, str) and is_reference(preprocess):
        with referenced(preprocess, DataError) as found:
            found = found() if is_factory(found) and not signature_of(found).parameters else found
    if not callable(found):
        raise DataError(f"preprocess= takes a function, or file.py:name of one, not {preprocess!r}.")
    return found  # type: ignore[no-any-return]


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):  # Compiled code often has none.
        return signature_of(function)
    return None
