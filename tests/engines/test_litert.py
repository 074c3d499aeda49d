import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import isoeval
from isoeval_litert.files import unpacked
from tests.engines.litert_files import CASES, IMAGES, PAIRS, TOKENS, file_of, originals, saved


@pytest.mark.parametrize(
    ("name", "data"), [("CNN", IMAGES), ("transformer", TOKENS), ("LSTM", TOKENS[:5]), ("two inputs", PAIRS)]
)
def test_a_conversion_agrees_with_its_original(name, data):
    found = isoeval.locate(originals()[name], file_of(name), data)
    assert (found.findings, found.output_error < 1e-5, bool(found.layers)) == ((), True, True)


def test_float16_weights_are_recognised():
    result = isoeval.compare(originals()["CNN"], file_of("CNN", "float16"), data=IMAGES)
    assert (result.passed, "compressed to float16" in str(result)) == (True, True)
    assert isoeval.locate(originals()["CNN"], file_of("CNN", "float16"), IMAGES).findings == ()


@pytest.mark.parametrize(("name", "fault", "build", "layer"), CASES, ids=[case[1] for case in CASES])
def test_a_fault_is_named_at_its_layer(name, fault, build, layer):
    assert [finding.layer for finding in isoeval.locate(*build()).findings] == [layer]


@pytest.mark.parametrize("head", "abc")
def test_a_wrong_activation_is_named_at_its_own_head(head, monkeypatch):
    model = originals()["CNN with heads"]
    monkeypatch.setitem(vars(model.get_layer(head)), "activation", keras.activations.softsign)
    assert [own.layer for own in isoeval.locate(model, file_of("CNN with heads"), IMAGES).findings] == [head]


def test_a_layers_loss_is_not_put_on_a_node_that_only_moves_values():
    found = isoeval.locate(originals()["CNN with heads"], file_of("CNN with heads", "int8"), IMAGES)
    assert [own.candidate_operation.name for own in found.findings if own.layer == "causal"] == ["CONV_2D"]


def by_hand(file, images):
    """Return the integers that a quantised file takes, and its real outputs, from the interpreter's own details."""
    interpreter = Interpreter(str(file))
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(given["index"], images.shape)
    interpreter.allocate_tensors()
    (scale, zero), limits = given["quantization"], np.iinfo(given["dtype"])
    integers = np.clip(np.round(images / scale) + zero, limits.min, limits.max).astype(given["dtype"])
    interpreter.set_tensor(given["index"], integers)
    interpreter.invoke()
    scale, zero = taken["quantization"]
    return integers, (interpreter.get_tensor(taken["index"]).astype("float32") - zero) * scale


@pytest.mark.parametrize("way", ["int8", "uint8"])
def test_quantised_inputs_and_outputs_are_scaled_as_the_file_says(way):
    file, images = file_of("CNN", way), IMAGES * np.float32(1.5)  # Some values are beyond the file's range.
    integers, expected = by_hand(file, images)
    assert np.array_equal(isoeval.evaluate(file, images).read("outputs/output_0"), expected)
    assert np.array_equal(isoeval.load_model(file)(integers), expected)
    assert np.abs(isoeval.load_model(file)(IMAGES) - originals()["CNN"](IMAGES)).max() < 0.03


def test_a_quantised_input_refuses_what_it_cannot_scale():
    model = isoeval.load_model(file_of("CNN", "int8"))
    with pytest.raises(isoeval.DataError, match="quantised to int8, and was given uint8"):
        model(IMAGES.astype("uint8"))
    with pytest.raises(isoeval.DataError, match="NaN"):
        model(IMAGES * np.nan)


@pytest.mark.parametrize("way", ["int8", "uint8"])
def test_a_quantised_file_has_the_layer_with_an_outlier_first(way):
    found = isoeval.locate(originals()["CNN with an outlier"], file_of("CNN with an outlier", way), IMAGES)
    assert (found.ranked, found.first, found.findings[0].candidate_operation.name) == (True, "head", "FULLY_CONNECTED")


def test_a_quantised_file_is_ranked_against_the_float_file():
    found = isoeval.locate(file_of("CNN with an outlier"), file_of("CNN with an outlier", "int8"), IMAGES)
    assert (found.ranked, found.first.endswith("/head/MatMul")) == (True, True)


def test_quantised_weights_are_ranked_and_get_no_advice_on_floats():
    found = isoeval.locate(originals()["CNN"], file_of("CNN", "int8 weights"), IMAGES)
    assert (found.ranked, {finding.layer for finding in found.findings}) == (True, {"inner", "down", "head"})
    assert "bfloat16" not in str(isoeval.compare(originals()["CNN"], file_of("CNN", "int8"), data=IMAGES))


def test_inputs_that_the_converter_has_sorted_go_only_by_name():
    model = isoeval.load_model(file_of("two inputs"))
    assert np.allclose(list(model(**PAIRS).values()), [PAIRS["z"] - n * PAIRS["a"] for n in range(1, 13)], atol=1e-5)
    with pytest.raises(isoeval.DataError, match="cannot go by position"):
        model(PAIRS["z"], PAIRS["a"])


def test_one_of_several_signatures_is_chosen_by_name():
    model = unpacked(file_of("two inputs").read_bytes())
    (whole,) = model.signatureDefs
    model.signatureDefs = [
        schema.SignatureDefT(whole.inputs, [output], key) for key, output in zip("pq", whole.outputs, strict=False)
    ]
    with pytest.raises(isoeval.ModelError, match=r"signatures are \['p', 'q'\]"):
        isoeval.load_model(saved(model))
    chosen = isoeval.load_model(saved(model), options={"signature": "q"})
    assert np.allclose(chosen(**PAIRS), PAIRS["z"] - 2 * PAIRS["a"])
    with pytest.raises(isoeval.ModelError, match="several signatures"):
        isoeval.locate(chosen, chosen, PAIRS)


def recurrent_file():
    """Return a file with the fused node that keeps its state in a variable tensor, and computes tanh(x + state)."""
    shapes = {"x": [1, 3], "weight": [3, 3], "bias": [3], "state": [1, 3], "y": [1, 3]}
    tensors = [
        schema.TensorT(shape, buffer={"weight": 1, "bias": 2}.get(name, 0), name=name, isVariable=name == "state")
        for name, shape in shapes.items()
    ]
    buffers = [schema.BufferT(own.astype("float32").view("uint8").ravel()) for own in (np.eye(3), np.zeros(3))]
    options = schema.RNNOptionsT(schema.ActivationFunctionType.TANH)
    node = schema.OperatorT(0, [0, 1, 1, 2, 3], [4], schema.BuiltinOptions.RNNOptions, options)
    code = schema.OperatorCodeT(schema.BuiltinOperator.RNN, builtinCode=schema.BuiltinOperator.RNN)
    graph = schema.SubGraphT(tensors, [0], [4], [node])
    return saved(schema.ModelT(3, [code], [graph], buffers=[schema.BufferT(), *buffers]))


def test_a_state_does_not_reach_the_next_batch():
    file, x = recurrent_file(), PAIRS["z"]
    assert np.allclose(isoeval.evaluate(file, x).read("outputs/y"), np.tanh(x), atol=1e-6)
    stepper = isoeval.get_backend("litert").operations.stepper(file, "cpu")
    for row in x[:2, None]:
        assert np.allclose(stepper({"x": row}, lambda operation, read, made: made)["y"], np.tanh(row), atol=1e-6)


def test_a_recording_of_a_file_names_a_fault_and_a_reproducer_is_written(tmp_path):
    recording = isoeval.record(file_of("CNN"), IMAGES, out=tmp_path / "recording")
    found = isoeval.locate(recording, CASES[0][2]()[1], extract=tmp_path / "fault")
    assert [finding.candidate_operation.name for finding in found.findings] == ["AVERAGE_POOL_2D"]
    assert "AVERAGE_POOL_2D" in (tmp_path / "fault" / "finding.txt").read_text()
