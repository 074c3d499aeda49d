"""The kit's tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, host_dtype
from isoeval_torch.framework import torch

nn = torch.nn


class TensorsKit:
    mutable = True

    def tensor(self, array: Array) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
        return tensor

    def values(self, tensor: torch.Tensor) -> Array:
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        data = bytearray(ctypes.string_at(plain.data_ptr(), plain.nbytes))
        return np.frombuffer(data, host_dtype(str(plain.dtype).removeprefix("torch."))).reshape(plain.shape)

    def view(self, tensor: torch.Tensor, index: tuple[Any, ...]) -> torch.Tensor:
        return tensor[index]

    def transpose(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(tuple(reversed(range(tensor.ndim))))

    def address(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()

    def state(self, tensor: Any) -> Any:
        flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.untyped_storage().resizable()
        # With NumPy 1, whose DLPack arrays are read-only, sharing memory does cost a storage its resizing.
        return tensor.stride(), flags[: 3 if np.__version__ < "2.1" else 4]

    def overwrite(self, tensor: torch.Tensor, array: Array) -> None:
        tensor.copy_(torch.tensor(array))

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        values, complex_values = np.arange(24, dtype="float32").reshape(1, 2, 3, 4), np.array([1 + 2j, 3 - 4j], "c8")
        with torch.inference_mode():
            inferred = torch.tensor(values)
        return {
            "a parameter": (nn.Parameter(torch.tensor(values)), values),
            "a result that needs a gradient": (torch.tensor(values, requires_grad=True) * 2, values * 2),
            "a tensor made in inference mode": (inferred, values),
            "a conjugate view": (torch.tensor(complex_values).conj(), complex_values.conj()),
            "a negative view": (torch.tensor(complex_values).conj().imag, -complex_values.imag),
            "an expanded tensor": (torch.tensor(values).expand(2, 2, 3, 4), values[[0, 0]]),
            "a channels-last tensor": (torch.tensor(values).to(memory_format=torch.channels_last), values),
        }

    def unreadables(self) -> dict[str, Any]:
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        return {
            "a sparse COO tensor": torch.eye(2).to_sparse(),
            "a sparse CSR tensor": torch.eye(2).to_sparse_csr(),
            "a quantised tensor": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "a meta tensor": torch.ones(2, device="meta"),
            "a nested tensor": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
            "a lazy parameter": nn.UninitializedParameter(),
            "a tensor of packed bits": torch.empty(2, dtype=torch.bits8),
            "a tensor whose storage was freed": freed,
        }
