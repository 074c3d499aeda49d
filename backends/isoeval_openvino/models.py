"""Reading a model, and the names and types of its values."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.plugin_api import CARRIERS, Array, ModelError, host_dtype
from isoeval_onnx.files import external_files
from isoeval_openvino.framework import core, ov, plain_errors
from isoeval_openvino.plugin import is_ir

DTYPES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "boolean": "bool",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "string": "str",
}
# On some CPUs OpenVINO would else choose bfloat16, or quantise the activations, by itself.
EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}


@plain_errors()
def read(source: Path | tuple[bytes, ...]) -> tuple[Any, list[Path]]:
    """Return the model in an IR or ONNX file, and the files that it was read from."""
    if not isinstance(source, Path):
        if not is_ir(source[0][:256]):
            return core.read_model(io.BytesIO(source[0])), []
        return core.read_model(source[0], ov.Tensor(np.frombuffer(b"".join(source[1:]), np.uint8).copy())), []
    with source.open("rb") as file:
        if not is_ir(file.read(256)):
            if source.suffix.lower() != ".onnx":
                raise ModelError(f"{str(source)!r} is neither OpenVINO's IR nor an .onnx file. Give one of those.")
            return _read_onnx(files := [source, *external_files(source)]), files
    if not (weights := source.with_suffix(".bin")).is_file():
        raise ModelError(f"The weights of {str(source)!r} are missing. Put {weights.name!r} beside it.")
    return core.read_model(source, weights), [source, weights]


def _read_onnx(files: Sequence[Path]) -> Any:
    if not any(file.is_symlink() for file in files[1:]):
        return core.read_model(files[0])
    # OpenVINO refuses external data behind a link, which is how Hugging Face's cache has it.
    with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
        for file in files:
            copy = folder / Path(os.path.abspath(file)).relative_to(os.path.abspath(files[0].parent))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return core.read_model(Path(folder, files[0].name))


def names_of(ports: Sequence[Any], unnamed: str) -> list[str]:
    """Return one name for each input or output. Converters leave several, or only a number of their own."""
    names: list[str] = []
    for place, port in enumerate(ports):
        label = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
        free = {name for name in port.get_names() - set(names) if not re.fullmatch(r"Result_\d+", name)}
        usable = (name for name in free if name == label or not name.isdigit())
        default = f"{unnamed}_{place}" if len(ports) > 1 else unnamed
        names.append(min(usable, key=lambda name: (name.isdigit(), name != label, name), default=default))
    return names


def dtype_of(value: Any) -> str:
    """Return the dtype of a port or a tensor, or else OpenVINO's name for it."""
    name = str(value.get_element_type().get_type_name())
    return DTYPES.get(name, name)


def is_quantised(nodes: Sequence[Any]) -> bool:
    """Return whether some nodes round values to a few bits, or hold weights that are stored in a few."""
    return any(node.get_type_name() in ("FakeQuantize", "FakeConvert") or _has_few_bits(node) for node in nodes)


def _has_few_bits(node: Any) -> bool:
    is_small = node.get_type_name() == "Constant" and len(node.shape) > 1 and node.get_element_type().bitwidth <= 8
    return bool(is_small and node.data.view(np.uint8).max(initial=0) > 1)  # A mask has only 0 and 1.


@plain_errors()
def infer(request: Any, arrays: Sequence[Array]) -> list[Array]:
    """Run a request, and return copies of its outputs, whose buffers it uses again."""
    held = [np.require(array, requirements=["C", "W", "A"]) for array in arrays]  # A request keeps no array alive.
    for place, array in enumerate(held):
        request.set_input_tensor(place, tensor_of(array))
    request.infer()
    return [_array_of(tensor) for tensor in request.output_tensors]


def tensor_of(array: Array) -> Any:
    if array.dtype.hasobject:
        return ov.Tensor(array.astype(str))
    if array.dtype.name not in CARRIERS:
        return ov.Tensor(array, shared_memory=bool(array.ndim and array.size))
    kind = next(own for own, name in DTYPES.items() if name == array.dtype.name)
    return ov.Tensor(array.view(CARRIERS[array.dtype.name]), ov.Shape(array.shape), getattr(ov.Type, kind))


def _array_of(tensor: Any) -> Array:
    if (dtype := dtype_of(tensor)) == "str":
        return np.array(tensor.str_data, object)
    return np.array(tensor.data).view(host_dtype(dtype))  # It gives bfloat16's bits as float16.
