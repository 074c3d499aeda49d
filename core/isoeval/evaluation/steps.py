"""One step of an evaluation: from a batch of the data to the rows that are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from isoeval.errors import DataError
from isoeval.evaluation import digests
from isoeval.evaluation.collating import Uneven, length_of
from isoeval.evaluation.outputs import OutputNamer
from isoeval.evaluation.roles import Parts, Roles
from isoeval.evaluation.sources import Batch
from isoeval.host import Array
from isoeval.models.deployed import FileCallee
from isoeval.models.model import BatchCall, Model
from isoeval.runs.run import OWN_SECTION
from isoeval.tensors.batches import to_columns, to_index
from isoeval.tensors.columns import Column
from isoeval.tensors.leaves import tensor_backend
from isoeval.text import quoted

Sections = dict[str, dict[str, Column]]


class Step(NamedTuple):
    """A batch that is ready for the model, with the sections that do not depend on the model."""

    data: Any
    indices: Array
    parts: Parts
    sections: Sections


class Stepper:
    """Prepares batches, and runs the model on them."""

    def __init__(
        self, model: Model, roles: Roles, namer: OutputNamer, postprocess: Callable[[Any, Any], Any] | None
    ) -> None:
        self._model = model
        self._roles = roles
        self._namer = namer
        self._postprocess = postprocess
        self._numbered = 0
        self._checked = False
        self.carries_index: bool | None = None
        self.needs_index = False
        # The first batch of all, which settles what the outputs are called, and its size.
        self.first_batch: Callable[[], Iterable[Batch]] = tuple
        self.first_rows = 0

    def prepare(self, batch: Batch) -> Step | None:
        """Split a batch and number its samples. An empty batch gives None."""
        parts = self._roles.split(batch.data)
        indices = self._indices(batch, parts)
        rows = len(indices)
        if not rows:
            return None
        taken = digests.digest_batch(parts.inputs.values(), rows) if batch.digests is None else batch.digests
        if len(taken) != rows:
            taken = np.full((rows, 2), digests.UNKNOWN, np.int64)
        sections = {
            name: to_columns(fields, rows, f"{name}/")
            for name, fields in (("labels", parts.labels), ("keep", parts.keep))
            if fields
        }
        return Step(batch.data, indices, parts, {**sections, OWN_SECTION: {digests.FIELD: Column("int64", taken)}})

    def compute(self, step: Step, call: BatchCall, batches_left: int | None = None) -> Sections:
        """Return all the sections of a batch, the model's outputs first."""
        inputs, (args, kwargs) = step.parts.inputs, self.check_inputs(step)
        try:
            result = call(args, kwargs, batches_left)
        except (TypeError, AttributeError) as cause:
            if uneven := [key for key, value in inputs.items() if isinstance(value, Uneven)]:
                raise DataError(
                    f"The samples of input {uneven[0]!r} differ in shape, so they cannot be stacked, and the model "
                    "does not take a list. Give a loader whose collate function pads them, or batch_size=1."
                ) from cause
            if "modules" not in self._model.backend.capabilities and hasattr(cause, "add_note"):
                cause.add_note(f"The function got {self._model.backend.name} arrays. For others, give backend=.")
            raise
        if self._postprocess is not None:
            result = self._postprocess(result, step.data)
        if len(step.indices) < self.first_rows and self._namer.must_guess(result, len(step.indices)):
            self.first_rows = 0
            for first in filter(None, map(self.prepare, self.first_batch())):
                self.compute(first, call)
        return {"outputs": self._namer.columns(result, len(step.indices)), **step.sections}

    def check_inputs(self, step: Step) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a batch's inputs as arguments. The first batch's are checked against the model's parameters."""
        inputs = step.parts.inputs
        args, kwargs = ((), inputs) if step.parts.by_keyword else (tuple(inputs.values()), {})
        if not self._checked:
            self._check_inputs(args, kwargs)
            self._checked = True
        return args, kwargs

    def _indices(self, batch: Batch, parts: Parts) -> Array:
        if self.carries_index not in (None, parts.indices is not None):
            raise DataError("Some batches have an 'index' and others have none. Give it every time, or never.")
        self.carries_index = parts.indices is not None
        if parts.indices is not None:
            return to_index(parts.indices)
        if batch.positions is not None:
            return batch.positions
        if self.needs_index:
            raise DataError(
                "On several ranks, and to resume, the batches of an iterable need an 'index' with each sample's place "
                "in the whole data set. Add it to each batch's dict, or give a data set or a loader."
            )
        # Tensors first, then labels: a list among the inputs may hold rows, or several tensors.
        columns = [
            *filter(tensor_backend, parts.inputs.values()),
            *parts.labels.values(),
            *parts.inputs.values(),
        ]
        rows = next((length for length in map(length_of, columns) if length is not None), None)
        if rows is None:
            raise DataError("A batch of the data has no batch axis. Give tensors or lists with a row for each sample.")
        self._numbered += rows
        return np.arange(self._numbered - rows, self._numbered)

    def _check_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = None if isinstance(self._model._callee, FileCallee) else self._model._callee.signature
        try:
            if signature is not None:
                signature.bind(*args, **kwargs)
        except TypeError as problem:
            given = f"the inputs {quoted(kwargs)}" if kwargs else f"{len(args)} by position"
            raise DataError(
                f"The data does not fit the model ({problem}). The model takes {quoted(self._roles.parameters)}, "
                f"and the data gives {given}. Name the inputs with inputs= or --input, the labels with labels= "
                "or --labels, and other columns with keep= or --keep."
            ) from None
