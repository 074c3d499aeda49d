"""The model's part of the pipeline: to the device, through the model, and back to the host.

Each copy is a function that gives its result, so that with ``overlap=True`` nothing here waits for a device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.columns import Column, Field
from isoeval.base.errors import DataError
from isoeval.base.host import Array, as_numbers, is_float
from isoeval.base.text import quoted
from isoeval.data.collating import Uneven
from isoeval.data.schema import Columns, Schema, Step, check_arguments
from isoeval.data.steps import rows_of
from isoeval.evaluation.metrics import by_full_name
from isoeval.evaluation.outputs import OutputSchema, is_ambiguous, settle_outputs, unclear_rows
from isoeval.evaluation.speed import SpeedMeter
from isoeval.metrics.fields import short_name
from isoeval.metrics.scores import DeviceScores, Scores
from isoeval.metrics.states import Scorers
from isoeval.models.callees import Args, Kwargs
from isoeval.models.loaded import LoadedModel
from isoeval.models.modes import call_in_evaluation_mode
from isoeval.models.spreading import CollectiveGuard
from isoeval.store.sections import OWN_SECTION, SHARES
from isoeval.tensors.batches import to_column
from isoeval.tensors.copies import Copies
from isoeval.tensors.leaves import copy_tensors, shape_of, tensor_backend
from isoeval.tensors.on_device import is_accelerator, reducing_backend

# In a run without outputs, each sample's highest score. Right or wrong alone would say little of the model.
TOP_SCORE = "top_score"

# In a run's provenance, the outputs that were stored only for a comparison.
EXTRAS = "extra_outputs"

Postprocess = Callable[[Any, Any], Any]


class Uploaded(NamedTuple):
    """A batch, with a function that returns the model's private copy of the inputs."""

    step: Step
    arguments: Callable[[], tuple[Args, Kwargs]]


class Rows(NamedTuple):
    """Some samples' columns on the host, by section, the outputs first."""

    indices: Array
    sections: Columns


def to_device(steps: Iterable[Step], model: LoadedModel, copies: Copies) -> Iterator[Uploaded]:
    """Cast and copy each batch's inputs for the model. The first batch's are checked against its parameters."""
    callee = model.callee
    for number, step in enumerate(steps):
        if not number and callee.is_live and callee.signature is not None:
            check_arguments(step, callee.signature)
        yield Uploaded(step, callee.upload(step.args, step.kwargs, copies))


class Forward:
    """Turns batches into rows. The first result settles what the outputs are called.

    Attributes:
        stored: The output fields of earlier rows of the same model, which new ones must match.
        samples_left: How many samples this rank has yet to compute, if that is known.
        needs_outputs: Whether the outputs have to reach the host, or only each sample's share of the metrics.
        notes_top_score: Whether the rows get the field ``TOP_SCORE``.
        output_device: The accelerator that the first outputs were on, if the model was given its inputs on the host.
    """

    def __init__(
        self,
        model: LoadedModel,
        schema: Schema,
        choice: Mapping[str, str | int] | None,
        postprocess: Postprocess | None,
        scorers: Scorers,
        with_extras: bool = False,
    ) -> None:
        self.stored: Mapping[str, Field] = {}
        self.samples_left: int | None = None
        self.needs_outputs, self.notes_top_score = True, False
        self.meter = SpeedMeter(model.callee.backend, model.callee.device)
        self.guard, self.copies = CollectiveGuard(), Copies()
        self.output_device: str | None = None
        self.is_on_device = is_accelerator(model.callee.backend, model.callee.device)
        self._model, self._schema, self._postprocess, self._scorers = model, schema, postprocess, scorers
        self._outputs, self._is_settled = OutputSchema(choice, schema.options.axes, with_extras), False

    @property
    def extras(self) -> list[str]:
        """The outputs that are stored only because of ``with_extras``."""
        return sorted(self._outputs.extras)

    def rows(self, step: Step) -> Rows:
        """Return a batch's rows, which may be views of what the model or the data reuses."""
        return self.with_shares(self.start(next(to_device([step], self._model, self.copies)))())

    def with_shares(self, rows: Rows) -> Rows:
        """Return rows with each sample's share of the built-in metrics. From a device they come with it."""
        if SHARES in rows.sections:
            return rows
        return _with_shares(*rows, self._scorers.shares(by_full_name(rows.sections)))

    def start(self, batch: Uploaded) -> Callable[[], Rows]:
        """Run the model on a batch, and start copying to the host what is needed of its outputs."""
        step, rows = batch.step, len(batch.step.indices)
        if self.samples_left is not None:
            self.samples_left = max(self.samples_left - rows, 0)
        # Before postprocess, which may take the batch apart.
        data = step.data if self._is_settled or not isinstance(step.data, dict) else dict(step.data)
        result = self._result(self._model, batch)
        if not self._is_settled:
            result = self._settle(step._replace(data=data), result)
            self._note_device(self._outputs.fields(result, rows).values())
        return self._to_host(step, self._outputs.fields(result, rows))

    def _result(self, model: LoadedModel, batch: Uploaded) -> Any:
        step, schema, (args, kwargs) = batch.step, self._schema, batch.arguments()
        calls_left = None if self.samples_left is None else self.samples_left // len(step.indices)
        try:
            with self.meter, self.guard:
                result = model.callee.run_batch(
                    partial(model.run, calls_left=calls_left), args, kwargs, schema.options.axes
                )
        except Exception as cause:
            if isinstance(cause, (TypeError, AttributeError)):
                _explain(cause, step, model)
            if schema.layout.roles.stacks and hasattr(cause, "add_note"):
                cause.add_note(f"isoeval took these columns: {schema.describe(None)}. See inputs=, labels= and keep=.")
            raise
        if self._postprocess is None:
            return result
        with self.guard:
            return call_in_evaluation_mode(self._postprocess, result, step.data)

    def _settle(self, step: Step, result: Any) -> Any:
        rows, postprocessed, other = len(step.indices), self._postprocess is not None, None
        if reason := is_ambiguous(result, rows, self._outputs.axes, postprocessed):
            result = copy_tensors(result)  # The model may refill its buffers.
            # One sample would meet a squeeze().
            picks = np.arange(rows - 1) if rows > 2 else np.array([0, 1, 0])
            try:
                other = self._result_for(step, picks), len(picks)
            except Exception as cause:
                raise unclear_rows(reason, len(picks), cause) from cause
        self._outputs = settle_outputs(result, rows, self._outputs, postprocessed, self.stored, other)
        self._is_settled = True
        _check_axis_names(self._schema, step, self._outputs.names)
        return result

    def _note_device(self, outputs: Iterable[Any]) -> None:
        devices = (backend.device_of(value) for value in outputs if (backend := tensor_backend(value)))
        if self._model.callee.device == "cpu":
            self.output_device = next((device for device in devices if device != "cpu"), None)

    def _result_for(self, step: Step, picks: Array) -> Any:
        """Return the result for some of a batch's rows, without the model's callbacks, dump or compiler."""
        step = rows_of(step, picks, self._schema.options, with_data=self._postprocess is not None)
        bare = LoadedModel(self._model.name, self._model.callee)
        return self._result(bare, Uploaded(step, bare.callee.upload(step.args, step.kwargs, self.copies)))

    def _to_host(self, step: Step, outputs: dict[str, Any]) -> Callable[[], Rows]:
        rows, wanted, names = len(step.indices), step.wanted, list(outputs)
        on_device = {}
        if self.is_on_device and wanted is None:
            found = ((name, reducing_backend(value)) for name, value in outputs.items())
            on_device = {n: b for n, b in found if b and (shape_of(outputs[n]) or ())[:1] == (rows,)}
        sections = {"outputs": self._outputs.columns(outputs, rows, on_device), **step.sections}
        if self.notes_top_score:
            sections[OWN_SECTION] = {**sections[OWN_SECTION], TOP_SCORE: _top_scores(sections["outputs"], rows)}
        if wanted is not None or self.is_on_device:  # Copies, since the model or the data may refill a buffer.
            sections = {
                section: {name: c.copy() if wanted is None else c.take(wanted) for name, c in columns.items()}
                for section, columns in sections.items()
            }
        indices = step.indices if wanted is None else step.indices[wanted]
        if not on_device:
            return partial(Rows, indices, sections)
        fields: dict[str, Column | Scores] = dict(by_full_name(sections))
        downloads = {}
        for name, backend in on_device.items():
            if self.needs_outputs:
                downloads[name] = self.copies.download(backend, outputs[name])
            fields[f"outputs/{name}"] = DeviceScores(backend, outputs[name], downloads.get(name), self.copies)
        shares = self._scorers.start(fields)

        def finished() -> Rows:
            if downloads:
                columns = {**sections["outputs"], **{name: to_column(name, get()) for name, get in downloads.items()}}
                sections["outputs"] = {name: columns[name] for name in names}
            return _with_shares(indices, sections, shares())

        return finished


def _with_shares(indices: Array, sections: Columns, shares: Mapping[str, Column]) -> Rows:
    own = {short_name(field): column for field, column in shares.items()}
    return Rows(indices, {SHARES: own, **sections} if own else sections)


def _top_scores(outputs: Mapping[str, Column], rows: int) -> Column:
    """Return each row's maximum in the first output on the host with a vector or a float for a sample, else NaN."""
    for column in outputs.values():
        if column.shapes is None and column.values.ndim <= 2 and column.values.size and is_float(column.dtype):
            return Column("float64", as_numbers(column.values).reshape(rows, -1).max(axis=1).astype(np.float64))
    return Column("float64", np.full(rows, np.nan))


def _check_axis_names(schema: Schema, step: Step, outputs: Iterable[str]) -> None:
    options = schema.options
    keys = [*step.kwargs, *(name.partition("=")[0] for name in schema.inputs)]
    inputs = [name for place, key in enumerate(keys) for name in options.names_of(key, place)]
    known = list(dict.fromkeys([*inputs, *schema.labels, *schema.keep, *outputs]))
    for name in options.stated_axes.named:
        if not any(other == name or other.startswith(f"{name}.") for other in known):
            raise DataError(f"batch_axis= names {name!r}, which is no input or output. There are: {quoted(known)}.")


def _explain(cause: Exception, step: Step, model: LoadedModel) -> None:
    """Raise a clearer error if the model failed on an input that is a list."""
    callee = model.callee
    for key, value in [*enumerate(step.args), *step.kwargs.items()]:
        if isinstance(value, Uneven):
            raise DataError(
                f"The samples of input {key!r} differ in shape, so they cannot be stacked, and the model "
                "does not take a list. Give a loader whose collate function pads them, or batch_size=1."
            ) from cause
        is_raw = isinstance(value, list) and value and (isinstance(value[0], str) or hasattr(value[0], "getbands"))
        if is_raw and callee.module is not None:
            raise DataError(
                f"The model failed on input {key!r}, a list of {'texts' if isinstance(value[0], str) else 'images'}. "
                "Turn them into tensors with preprocess= or --preprocess."
            ) from cause
    if "modules" not in callee.backend.capabilities and hasattr(cause, "add_note"):
        cause.add_note(f"The function got {callee.backend.name} arrays. For others, give backend=.")
