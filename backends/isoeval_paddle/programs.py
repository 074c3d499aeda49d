"""Reading a Paddle inference model's two files, before the predictor does.

The predictor reports no shapes, and silently accepts a truncated weights file.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from isoeval.plugin_api import ModelError, TensorSpec
from isoeval_paddle.framework import paddle

_WIDTHS = {"bool": 1, "int8": 1, "uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "int64": 8, "float64": 8}
_WIDTHS |= {"complex64": 8, "complex128": 16, "float8_e4m3fn": 1, "float8_e5m2": 1}
_OLD_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}


class Program(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    weights: list[TensorSpec]


def read_program(path: Path) -> Program:
    """Parse a ``.json`` or ``.pdmodel`` file."""
    data = path.read_bytes()
    program = _read_json(path, data) if path.suffix == ".json" else _read_protobuf(data)
    if not program.outputs:
        raise ValueError("it has no outputs")
    return program


def check_weights(path: Path, weights: list[TensorSpec]) -> None:
    """Raise unless a file holds exactly these weights, untruncated. They are stored sorted by name."""
    if not path.is_file():
        raise ModelError(f"The weights {str(path)!r} are missing. Keep both files of paddle.jit.save together.")
    with path.open("rb") as file:
        for weight in sorted(weights, key=lambda weight: weight.name):
            try:
                shape = _skip_header(file)
            except (struct.error, ValueError):
                shape = None
            if shape is None or (None not in (weight.shape or ()) and math.prod(shape) != _size_of(weight)):
                raise ModelError(f"{str(path)!r} is damaged or of another model: it does not hold {weight.name!r}.")
            file.seek(math.prod(shape) * _WIDTHS.get(str(weight.dtype), 4), 1)
        if file.tell() != path.stat().st_size:
            raise ModelError(
                f"{str(path)!r} is cut short or of another model: it has {path.stat().st_size:,} bytes, "
                f"and the model needs {file.tell():,}. Copy or export it again."
            )


def _size_of(weight: TensorSpec) -> int:
    return math.prod(length for length in weight.shape or () if isinstance(length, int))


def _read_json(path: Path, data: bytes) -> Program:
    document = json.loads(data)
    if not isinstance(document, dict) or "base_code" not in document:
        raise ValueError("it is not a program that paddle.jit.save wrote")
    program = paddle.base.libpaddle.pir.Program()
    paddle.base.core.deserialize_pir_program(str(path), program)

    def specs(key: str, *kinds: str) -> list[TensorSpec]:
        ops = [op for op in program.global_block().ops if op.name() in kinds]
        return [_spec_of(op.attrs()[key], op.result(0).dtype, op.result(0).shape) for op in ops]

    inputs = specs("name", "pd_op.data", "pd_op.feed")
    # paddle.jit.save leaves these out of the weights' file, as it does a recurrent layer's dropout state.
    weights = [s for s in specs("parameter_name", "builtin.parameter") if not s.name.endswith("__non_persistable")]
    return Program(inputs, specs("name", "pd_op.fetch"), weights)


def _read_protobuf(data: bytes) -> Program:
    program = paddle.base.core.ProgramDesc(data)
    if not program.num_blocks():
        raise ValueError("it holds no program")
    block = program.block(0)
    ops = [block.op(number) for number in range(block.op_size())]
    dense = [var for var in block.all_vars() if var.type().name in ("DENSE_TENSOR", "LOD_TENSOR")]
    specs = {var.name(): _spec_of(var.name(), var.dtype(), var.shape()) for var in dense}
    return Program(
        [specs[op.output_arg_names()[0]] for op in ops if op.type() == "feed"],
        [specs[op.input_arg_names()[0]] for op in ops if op.type() == "fetch"],
        [specs[var.name()] for var in dense if var.persistable()],
    )


def _spec_of(name: str, dtype: Any, shape: Any) -> TensorSpec:
    lowered = dtype.name.lower()
    return TensorSpec(name, _OLD_NAMES.get(lowered, lowered), tuple(None if n < 0 else int(n) for n in shape))


def _skip_header(file: BinaryIO) -> list[int]:
    """Read up to a tensor's values: a version, levels of offsets, a version, and a protocol buffer with its shape."""
    version, levels = struct.unpack("<IQ", file.read(12))
    if version or levels > 64:
        raise ValueError
    for _ in range(levels):
        file.seek(min(struct.unpack("<Q", file.read(8))[0], 2**40), 1)
    version, length = struct.unpack("<Ii", file.read(8))
    if version or not 0 < length < 1024:
        raise ValueError
    numbers = list(_varints(file.read(length)))
    return [value for tag, value in zip(numbers[::2], numbers[1::2], strict=True) if tag == 0x10]


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0
