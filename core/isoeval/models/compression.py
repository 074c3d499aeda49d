"""What compressing a model file's weights to 16 bits does: repeating it on a module, and varying it in the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoeval.base.closeness import MASK_CEILING
from isoeval.base.host import Array, dtype_name, host_dtype, is_float
from isoeval.models.deployed import FileCallee
from isoeval.models.live import LiveCallee
from isoeval.models.precision import FULL, with_replaced_weights

# A constant such as 0.125 or 3 needs no more, while the rounding of any other number seldom does.
_EXACT_DIGITS = 5
_DRAWS = 3


def with_rounded_weights(module: LiveCallee, dtype: str, only: set[int] | None = None) -> LiveCallee:
    """Return a float32 module whose tensors, or those with some ids, are rounded to a dtype."""
    backend = module.backend

    def rounded(tensor: Any) -> Any:
        if is_float(backend.tensors.describe(tensor).dtype) and (only is None or id(tensor) in only):
            return backend.precision.cast(backend.precision.cast(tensor, dtype), FULL)
        return None

    return with_replaced_weights(module, [], rounded)


def compressed_alike(module: LiveCallee, compressed: Sequence[Array]) -> LiveCallee | None:
    """Return a module with the tensors rounded that a file has compressed, so that the two must agree in float32.

    None if the file has others, as after a norm was folded into a convolution, whose rounding cannot be repeated.
    """
    backend, dtype = module.backend, dtype_name(compressed[0].dtype)
    theirs = {_values_in(array): array for array in compressed}
    tensors = [
        own for own in backend.precision.tensors_of(module.module) if is_float(backend.tensors.describe(own).dtype)
    ]
    with np.errstate(over="ignore"):
        ours = {id(own): _values_in(backend.tensors.to_host(own).astype(host_dtype(dtype))) for own in tensors}
    if not all(_is_exact(theirs[values]).all() for values in theirs.keys() - ours.values()):
        return None
    return with_rounded_weights(module, dtype, {key for key, values in ours.items() if values in theirs})


def are_compressed_alike(one: FileCallee, other: FileCallee) -> bool:
    """Return whether two files have the same constants of 16 bits, so that they must agree in float32."""
    return set(map(_values_in, one.compressed)) == set(map(_values_in, other.compressed))


def rounded_otherwise(file: FileCallee) -> Iterator[FileCallee]:
    """Yield a file several times, with each value that it has rounded moved up or down by one step, at random.

    Equal values move alike, since a constant that many nodes use was rounded alike for all.
    """
    random, bits = np.random.default_rng(0), np.arange(2**16, dtype=np.uint16)
    for _ in range(_DRAWS):
        moved = np.where(random.random(bits.size) < 0.5, bits + 1, bits - 1)
        tables = {
            dtype: np.where(_is_exact(bits.view(dtype)) | ~np.isfinite(moved.view(dtype)), bits, moved).view(dtype)
            for dtype in {own.dtype for own in file.compressed}
        }
        yield file.with_compressed([np.asarray(tables[own.dtype][own.view(np.uint16)]) for own in file.compressed])


def _values_in(array: Array) -> int:
    """Return a hash of how often each 16-bit value is in an array, which no layout changes. Zeros have no sign."""
    counts = np.bincount(np.ascontiguousarray(array).reshape(-1).view(np.uint16), minlength=2**16)
    counts[0], counts[2**15] = counts[0] + counts[2**15], 0
    return hash(counts.tobytes())


def _is_exact(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        values = array.astype(np.float32)
        # The size of a mask does not matter.
        return np.asarray(~(np.frexp(values)[0] * 2**_EXACT_DIGITS % 1 > 0) | (values <= MASK_CEILING))
