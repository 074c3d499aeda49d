"""Any number of samples, for a model that takes a fixed number."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from isoeval.errors import ModelError
from isoeval.plugin_api import TensorSpec
from isoeval.tensors.leaves import host_array


def in_fixed_batches(
    call: Callable[[dict[str, Any]], dict[str, Any]], inputs: dict[str, Any], specs: Sequence[TensorSpec], size: int
) -> dict[str, Any]:
    """Call a model on ``size`` rows at a time, filling the last batch with its last row, and join the results."""
    batched = [spec.name for spec in specs if spec.shape and spec.shape[0] == size and spec.name in inputs]
    arrays = {name: np.asarray(inputs[name]) if (a := host_array(inputs[name])) is None else a for name in batched}
    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    if len(counts) != 1 or counts & {0, size}:
        return call(inputs)
    (count,) = counts
    parts = []
    for start in range(0, count, size):
        rows = np.arange(start, start + size).clip(max=count - 1)
        parts.append(_rows_of(call({**inputs, **{name: array[rows] for name, array in arrays.items()}}), size))
    return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}


def _rows_of(outputs: Mapping[str, Any], size: int) -> dict[str, Any]:
    arrays = {name: value if (array := host_array(value)) is None else array for name, value in outputs.items()}
    for name, array in arrays.items():
        if getattr(array, "shape", ())[:1] != (size,):
            raise ModelError(
                f"The model takes {size} samples at a time, and its output {name!r} has no row for each. "
                "Leave that output out with load_model(..., outputs=), or export with a dynamic batch axis."
            )
    return arrays
