"""llama.cpp's graph in float32: a callback computes again each node that reads a weight or rounds to float16.

So no dequantised copy of the model is ever written or held, only one tensor at a time.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any

import llama_cpp
import numpy as np

from isoeval.plugin_api import Array, OnInput, UnsupportedError
from isoeval_llama_cpp.files import GgufFile

_FLOAT32, _INT32 = 0, 26


class _Tensor(ctypes.Structure):
    """``ggml_tensor``, as far as its name."""


_Tensor._fields_ = (
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", ctypes.c_size_t * 4),
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
    ("view_src", ctypes.c_void_p),
    ("view_offs", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
)


def _ggml_function(name: str, result: Any) -> Any:
    # The handle of llama.cpp's library finds ggml's functions too.
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p)((name, ctypes.CDLL(llama_cpp.llama_cpp._lib._name)))


_operation_of = _ggml_function("ggml_op_desc", ctypes.c_char_p)
_name_of = _ggml_function("ggml_get_name", ctypes.c_char_p)
_bytes_of = _ggml_function("ggml_nbytes", ctypes.c_size_t)


class Float32Graph:
    """The callback for one context. After a run, ``raise_failure`` raises what it could not raise through C."""

    def __init__(self, file: GgufFile, weights: Mapping[str, Callable[[], Array]], on_input: OnInput | None) -> None:
        self._file, self._weights, self._on_input = file, weights, on_input
        self._result: Array | None = None
        self._failure: BaseException | None = None
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _on_node(self, address: int, is_before: bool, _: Any) -> bool:
        if self._failure is not None:
            return False
        try:
            node = _Tensor.from_address(address)
            if is_before:  # Every node is asked for, so its sources are ready, and not yet overwritten by it.
                if node.name != _name_of(address):
                    raise UnsupportedError("This release of llama.cpp lays its tensors out in a way that is not known.")
                self._result = self._computed(node, _operation_of(address).decode())
            elif self._result is not None:
                _values(node)[...] = self._result
        except BaseException as error:
            self._failure = error
        return True

    def _computed(self, node: _Tensor, operation: str) -> Array | None:
        sources = [source.contents for source in node.src if source]
        names = [source.name.decode(errors="replace") for source in sources]
        if operation == "GELU":
            return _gelu(_values(sources[0]))
        if operation == "GEGLU" and len(sources) == 2:
            return _gelu(_values(sources[0])) * _values(sources[1])
        if (name := next((name for name in names if name in self._file.tensors), None)) is None:
            return None
        read = self._weights.get(name, lambda: self._file.read(name))
        if operation == "MUL_MAT" and name == names[0]:
            given = _values(sources[1])
            rows = given.reshape(-1, given.shape[-1])
            rows = rows if self._on_input is None else self._on_input(name, names[1], rows)
            return np.asarray(rows @ read()[: node.ne[0]].T).reshape(*given.shape[:-1], -1)
        if operation == "MUL_MAT_ID" and name == names[0]:
            return _by_expert(read(), _values(sources[1])[0], _values(sources[2])[0, 0])
        if operation == "GET_ROWS" and name == names[0]:
            return np.asarray(read()[_values(sources[1]).ravel()])
        if operation in ("MUL", "ADD") and name == names[1]:
            return np.asarray((np.multiply if operation == "MUL" else np.add)(_values(sources[0]), read()))
        if sources[names.index(name)].type != _FLOAT32:
            raise UnsupportedError(f"The operation {operation} on the quantised {name} cannot be run in float32.")
        return None


def _values(tensor: _Tensor) -> Array:
    """Return a view of a tensor's memory, with four axes."""
    if tensor.type not in (_FLOAT32, _INT32):
        raise UnsupportedError(f"The node {tensor.name.decode(errors='replace')} does not compute in float32.")
    memory = (ctypes.c_char * _bytes_of(ctypes.addressof(tensor))).from_address(tensor.data)
    dtype = np.float32 if tensor.type == _FLOAT32 else np.int32
    return np.ndarray(tuple(tensor.ne)[::-1], dtype, memory, 0, tuple(tensor.nb)[::-1])


def _by_expert(weights: Array, inputs: Array, experts: Array) -> Array:
    """Multiply each token's inputs, ``[tokens, 1 or slots, in]``, by the matrix of the expert in each of its slots."""
    inputs = np.broadcast_to(inputs, (*experts.shape, inputs.shape[-1]))
    result = np.empty((*experts.shape, weights.shape[1]), np.float32)
    for expert in np.unique(experts):
        result[experts == expert] = inputs[experts == expert] @ weights[expert].T
    return result


def _gelu(x: Array) -> Array:
    """ggml looks this up in a table of float16."""
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
