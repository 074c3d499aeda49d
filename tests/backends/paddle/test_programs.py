import struct

import numpy as np
import pytest

from isoeval import ModelError
from isoeval.plugin_api import TensorSpec, host_dtype
from isoeval_paddle.framework import paddle
from isoeval_paddle.programs import check_weights, read_program
from isoeval_paddle.tensors import PaddleTensors

DTYPES = sorted(PaddleTensors.dtypes - {"uint16", "uint32", "uint64"})  # Paddle saves none of these.


@pytest.mark.parametrize("kind", ["json", "pdmodel"])
def test_a_program_states_its_inputs_outputs_and_weights(kind, files):
    inputs, outputs, weights = read_program(files[kind])
    assert inputs == [TensorSpec("x", "float32", (None, 300))]
    assert [(spec.dtype, spec.shape) for spec in outputs] == [("float32", (None, 2))]
    assert sorted(spec.shape for spec in weights) == [(2,), (300, 2)]
    check_weights(files[kind].with_suffix(".pdiparams"), weights[::-1])
    check_weights(files[kind].with_suffix(".pdiparams"), weights)


@pytest.mark.parametrize("dtype", ["float16", "float64", "bfloat16", "int64"])
def test_the_older_format_gives_its_dtypes_and_an_empty_axis_by_their_usual_names(dtype, tmp_path):
    with paddle.pir_utils.OldIrGuard():
        block = (program := paddle.base.Program()).global_block()
        x = block.create_var(name="x", shape=[0, -1], dtype="uint16" if dtype == "bfloat16" else dtype)
        paddle.static.io.append_fetch_ops(program, [x.name])
    (tmp_path / "m.pdmodel").write_bytes(program.desc.serialize_to_string())
    assert read_program(tmp_path / "m.pdmodel").outputs == [TensorSpec("x", dtype, (0, None))]


def test_a_recurrent_layers_dropout_state_is_no_weight(tmp_path):
    paddle.jit.save(paddle.nn.GRU(2, 3), str(tmp_path / "m"), [paddle.static.InputSpec([1, 4, 2])])
    weights = read_program(tmp_path / "m.json").weights
    check_weights(tmp_path / "m.pdiparams", weights)
    assert len(weights) == 4


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.json", b'["base_code"]', "not a program"),
        ("m.json", b"{}", "not a program"),
        ("m.pdmodel", b"", "no program"),
        ("m.pdmodel", paddle.base.core.ProgramDesc().serialize_to_string(), "no outputs"),
    ],
)
def test_what_is_no_program_is_refused(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_program(tmp_path / name)


def saved(path, array, levels=()):
    """Write a tensor as Paddle does."""
    tensor = PaddleTensors().from_host(array)
    tensor.get_tensor().set_lod(list(levels))
    paddle.base.core.save_dense_tensor(tensor.get_tensor(), str(path))
    return path


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_of_each_dtype_has_its_size(dtype, tmp_path):
    path, specs = saved(tmp_path / "w", np.ones((2, 3), host_dtype(dtype))), [TensorSpec("w", dtype, (2, 3))]
    check_weights(path, specs)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ModelError, match="cut short or of another model"):
        check_weights(path, specs)


@pytest.mark.parametrize("shape", [(), (127, 1), (128, 2), (16385,), (1,) * 9])
def test_a_weight_is_checked_against_each_stated_size(shape, tmp_path):
    path = saved(tmp_path / "w", np.ones(shape, "float32"), [[0, shape[0]]] if shape else [])
    for stated in (shape, (None, 5)):
        check_weights(path, [TensorSpec("w", "float32", stated)])
    with pytest.raises(ModelError, match="does not hold 'w'"):
        check_weights(path, [TensorSpec("w", "float32", (*shape, 2))])


@pytest.mark.parametrize(
    "header",
    [
        b"",
        struct.pack("<IQIi", 1, 0, 0, 2) + b"\x08\x05",
        struct.pack("<IQIi", 0, 0, 1, 2) + b"\x08\x05",
        struct.pack("<IQIi", 0, 0, 0, 0),
        struct.pack("<IQIi", 0, 0, 0, 1024) + b"\x08\x05" * 512,
        struct.pack("<IQIi", 0, 0, 0, 3) + b"\x08\x05\x10",
        struct.pack("<IQ", 0, 65) + bytes(8 * 65) + struct.pack("<Ii", 0, 2) + b"\x08\x05",
        struct.pack("<IQQ", 0, 1, 2**64 - 1),
    ],
    ids=["none", "version", "second version", "no description", "long", "odd", "levels", "far offset"],
)
def test_a_damaged_header_is_named(header, tmp_path):
    (tmp_path / "w").write_bytes(header + bytes(4))
    with pytest.raises(ModelError, match="damaged"):
        check_weights(tmp_path / "w", [TensorSpec("w", "float32", ())])


def test_missing_weights_are_named(tmp_path):
    with pytest.raises(ModelError, match="are missing"):
        check_weights(tmp_path / "w", [])
