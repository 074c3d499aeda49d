"""Running batches of any size on a model that accepts only certain batch sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.base.errors import ModelError
from isoeval.plugin_api import TensorSpec
from isoeval.tensors.axes import BatchAxes
from isoeval.tensors.leaves import host_array


def in_fixed_batches(
    call: Callable[[dict[str, Any]], dict[str, Any]],
    inputs: dict[str, Any],
    specs: Sequence[TensorSpec],
    sizes: range,
    axes: BatchAxes,
) -> dict[str, Any]:
    """Run a model in batch sizes that it accepts, padding a short batch with its last row, and join the results."""
    stated = {
        spec.name: (axis, spec.shape[axis])
        for spec in specs
        if spec.shape and spec.name in inputs
        for axis in [axes.axis_of(spec.shape, None, spec.name)]
    }
    batch_length = next((length for _, length in stated.values()), None)
    batched = {name: axis for name, (axis, length) in stated.items() if length == batch_length}
    arrays = {name: np.asarray(inputs[name]) if (a := host_array(inputs[name])) is None else a for name in batched}
    counts = {array.shape[batched[name]] if array.ndim > batched[name] else 0 for name, array in arrays.items()}
    if len(counts) != 1 or (count := counts.pop()) == 0 or count in sizes:
        return call(inputs)
    parts = []
    for start in range(0, count, sizes[-1]):
        wanted = min(sizes[-1], count - start)
        rows = np.arange(start, start + max(wanted, sizes[0])).clip(max=count - 1)
        outputs = call({**inputs, **{name: array.take(rows, batched[name]) for name, array in arrays.items()}})
        parts.append(_first_rows(outputs, len(rows), wanted, axes))
    return {name: _joined([part[name][0] for part in parts], axis) for name, (_, axis) in parts[0].items()}


def _joined(parts: Sequence[Any], axis: int) -> Any:
    """Return the calls' results as one array, or as a list of rows if their shapes differ, as detections do."""
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) == 1:
        return np.concatenate(parts, axis)
    return [row for part in parts for row in np.moveaxis(part, axis, 0)]


def _first_rows(outputs: Mapping[str, Any], size: int, wanted: int, axes: BatchAxes) -> dict[str, tuple[Any, int]]:
    """Return each output without the padding rows, together with its batch axis."""
    found = {}
    for name, value in outputs.items():
        array = np.asarray(value) if (host := host_array(value)) is None else host
        axis = axes.axis_of(array.shape, size, name)
        if array.shape[axis : axis + 1] != (size,):
            raise ModelError(
                f"The model takes {size} samples at a time, and its output {name!r} has no row for each. "
                "Leave that output out with load_model(..., outputs=), or export with a dynamic batch axis."
            )
        found[name] = array.take(np.arange(wanted), axis), axis
    return found
