"""Running an MLX module in float32, and reading its quantised weights.

There is no run in float64, since MLX computes a float64 convolution in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from isoeval.plugin_api import Array, Format, StoredWeight, UnsupportedError, intercept_call, own_class
from isoeval_mlx.substituting import substituting
from isoeval_mlx.switches import NO_COMPILER
from isoeval_mlx.tensors import MLX_DTYPES, to_host
from isoeval_mlx.walking import arrays_in, members_of, modules_in

# The steps of a float format widen with the value. At their widest they are those of so many bits.
_EVEN_BITS = {"mxfp4": 3, "nvfp4": 3, "mxfp8": 4}


class MlxPrecision:
    def tensors_of(self, module: Any) -> list[Any]:
        # Scales are a part of a packed weight. As tables in 16 bits, they would have the other side's tables rounded.
        packed = filter(is_quantised, modules_in(module))
        scales = {id(dict.get(inner, name)) for inner in packed for name in ("scales", "biases")}
        return [array for array in arrays_in(module) if id(array) not in scales]

    def cast(self, tensor: Any, dtype: str) -> Any:
        # A GPU has no float64.
        is_wide = mx.float64 in (tensor.dtype, MLX_DTYPES[dtype])
        return tensor.astype(MLX_DTYPES[dtype], stream=mx.cpu if is_wide else None)

    @contextmanager
    def in_float32(self, module: Any, stand_in: Callable[[Any], Any]) -> Iterator[None]:
        # A compiled function would keep the arrays that it was traced with.
        with NO_COMPILER.on(), substituting(module, stand_in), ExitStack() as undo:
            for inner in modules_in(module):
                undo.callback(intercept_call(inner, _computed_at_once))
            yield

    def packed_weights(self, module: Any) -> list[tuple[Any, StoredWeight]]:
        if not isinstance(module, (nn.QuantizedLinear, nn.QuantizedEmbedding)):
            raise UnsupportedError(f"isoeval cannot read the quantised weights of a {own_class(module).__name__}.")
        own = dict(members_of(module))
        mode, bits, block = module.mode, module.bits, module.group_size

        def read() -> Array:
            # In the scales' own 16 bits, each value would be rounded once more.
            scales, biases = own["scales"], own.get("biases")
            factors = (scales, None) if biases is None else (scales.astype(mx.float32), biases.astype(mx.float32))
            return to_host(mx.dequantize(own["weight"], *factors, block, bits, mode, dtype=mx.float32))

        form = Format(f"{bits}-bit" if mode == "affine" else mode, _EVEN_BITS.get(mode, bits), block)
        return [(own["weight"], StoredWeight("weight", form, read))]


def is_quantised(module: Any) -> bool:
    """Return whether a layer's weight is packed, as ``mx.quantize`` returns it."""
    return "scales" in module and getattr(dict.get(module, "weight"), "dtype", mx.float32) == mx.uint32


def _computed_at_once(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute a layer's result, since the lazy graph would keep the stand-ins of all layers in memory."""
    result = call(*args, **kwargs)
    try:
        mx.eval(result)
    except ValueError as error:
        if "function transformations" not in str(error):  # Within mx.vmap it has to stay lazy.
            raise
    return result
