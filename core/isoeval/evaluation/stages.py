"""The second half of the pipeline: to the device, through the model, and back to the host.

Each stage takes an iterator of batches and yields another, and shares no mutable state with its neighbours. None
waits for a device: a copy is started in one stage, and waited for in a later one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from isoeval.data.collating import Uneven
from isoeval.data.schema import Columns, Schema, Step, check_arguments
from isoeval.errors import DataError, IsoevalWarning
from isoeval.evaluation.metrics import by_full_name
from isoeval.evaluation.outputs import OutputSchema, output_names, settle_outputs
from isoeval.evaluation.speed import SpeedMeter
from isoeval.host import Array
from isoeval.metrics.fields import SHARES, short_name
from isoeval.metrics.scores import DeviceScores, Scores
from isoeval.metrics.states import Scorers
from isoeval.models.callees import Args, Kwargs
from isoeval.models.live import LiveCallee
from isoeval.models.loaded import LoadedModel
from isoeval.tensors.batches import to_column
from isoeval.tensors.columns import Column, Field
from isoeval.tensors.leaves import shape_of, tensor_backend
from isoeval.tensors.on_device import reducing_backend
from isoeval.text import quoted

Postprocess = Callable[[Any, Any], Any]


class Uploaded(NamedTuple):
    """A batch, with a function that returns the model's private copy of the inputs."""

    step: Step
    arguments: Callable[[], tuple[Args, Kwargs]]


class Computed(NamedTuple):
    """A batch, with the model's outputs by name, still on the device where the model put them."""

    step: Step
    outputs: dict[str, Any]
    schema: OutputSchema


class Rows(NamedTuple):
    """The input of a consumer: some samples' columns on the host, by section, the outputs first."""

    indices: Array
    sections: Columns


def to_device(steps: Iterable[Step], model: LoadedModel) -> Iterator[Uploaded]:
    """Cast and copy each batch's inputs for the model. The first batch's are checked against its parameters."""
    callee = model.callee
    for number, step in enumerate(steps):
        if not number and isinstance(callee, LiveCallee) and callee.signature is not None:
            check_arguments(step, callee.signature)
        yield Uploaded(step, model.upload(step.args, step.kwargs))


def run_model(
    batches: Iterable[Uploaded],
    model: LoadedModel,
    schema: Schema,
    postprocess: Postprocess | None,
    samples: int | None,
    meter: SpeedMeter,
) -> Iterator[tuple[Step, Any]]:
    """Yield each batch with the model's result. ``samples`` is this rank's sample count, if known."""
    for step, arguments in batches:
        samples = None if samples is None else samples - len(step.indices)
        args, kwargs = arguments()
        try:
            with meter:
                result = model.run_batch(
                    args, kwargs, schema.options.axes, None if samples is None else samples // len(step.indices)
                )
        except Exception as cause:
            if isinstance(cause, (TypeError, AttributeError)):
                _explain(cause, step, model)
            if schema.layout.roles.stacks and hasattr(cause, "add_note"):
                cause.add_note(f"isoeval took these columns: {schema.describe(None)}. See inputs=, labels= and keep=.")
            raise
        yield step, result if postprocess is None else postprocess(result, step.data)
        del result  # Or two batches' outputs would be held during the next call.


def name_outputs(
    results: Iterable[tuple[Step, Any]],
    schema: Schema,
    start: OutputSchema,
    postprocessed: bool,
    stored: Mapping[str, Field],
) -> Iterator[Computed]:
    """Name the outputs by the first batch's schema, and warn at the end if a guess in it was never confirmed."""
    outputs, sizes = start, set[int]()
    for step, result in results:
        rows = len(step.indices)
        if not sizes:
            outputs = settle_outputs(result, rows, start, postprocessed, stored)
            _check_axis_names(schema, step, output_names(result, outputs))
        sizes.add(rows)
        yield Computed(step, outputs.fields(result, rows), outputs)
        del result
    if outputs.guess is not None and len(sizes) == 1:
        warnings.warn(outputs.guess, IsoevalWarning, stacklevel=2)


def to_host(
    batches: Iterable[Computed], scorers: Scorers, with_outputs: bool, lags: bool
) -> Iterator[Callable[[], Rows]]:
    """Start copying each batch's metric contributions to the host, and its outputs if they are needed.

    ``lags`` means that the next batch is loaded and computed before this one is waited for.
    """
    return map(partial(_start_rows, scorers=scorers, with_outputs=with_outputs, lags=lags), batches)


def _start_rows(batch: Computed, scorers: Scorers, with_outputs: bool, lags: bool) -> Callable[[], Rows]:
    step, outputs, schema = batch
    rows, wanted = len(step.indices), step.wanted
    on_device = {}
    if lags and wanted is None:
        on_device = {n: v for n, v in outputs.items() if reducing_backend(v) and (shape_of(v) or ())[:1] == (rows,)}
    sections = {"outputs": schema.columns(outputs, rows, on_device), **step.sections}
    if wanted is not None or lags:  # Copies, since the model or the data may refill a buffer.
        sections = {
            section: {name: c.copy() if wanted is None else c.take(wanted) for name, c in columns.items()}
            for section, columns in sections.items()
        }
    indices, names = step.indices if wanted is None else step.indices[wanted], list(outputs)
    fields: dict[str, Column | Scores] = dict(by_full_name(sections))
    downloads = {}
    for name, tensor in on_device.items():
        backend = tensor_backend(tensor)
        assert backend is not None
        if with_outputs:
            downloads[name] = backend.transfers.download(tensor)
        fields[f"outputs/{name}"] = DeviceScores(backend, tensor, downloads.get(name))
    shares = scorers.start(fields)

    def finished() -> Rows:
        if downloads:
            columns = {**sections["outputs"], **{name: to_column(name, array()) for name, array in downloads.items()}}
            sections["outputs"] = {name: columns[name] for name in names}
        own = {short_name(field): column for field, column in shares().items()}
        return Rows(indices, {SHARES: own, **sections} if own else sections)

    return finished


def _check_axis_names(schema: Schema, step: Step, outputs: list[str]) -> None:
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
        if is_raw and isinstance(callee, LiveCallee) and callee.module is not None:
            raise DataError(
                f"The model failed on input {key!r}, a list of {'texts' if isinstance(value[0], str) else 'images'}. "
                "Turn them into tensors with preprocess= or --preprocess."
            ) from cause
    if "modules" not in callee.backend.capabilities and hasattr(cause, "add_note"):
        cause.add_note(f"The function got {callee.backend.name} arrays. For others, give backend=.")
