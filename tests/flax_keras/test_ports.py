import runpy

import jax
import keras
import numpy as np
import pytest
import torch
from flax import nnx

import isoeval
from tests.flax_keras.ports import IMAGES, TOKENS, KerasTransformer, cnn, transformer
from tests.support import ROOT

MODELS = pytest.mark.parametrize(("build", "data"), [(transformer, TOKENS), (cnn, IMAGES)], ids=["transformer", "cnn"])


def weights_of(model):
    layers = isoeval.backend_of(model).modules.layers(model)
    return {f"{layer.path}.{role}": weight for layer in layers for role, weight in layer.weights.items()}


def randomised(model):
    """Give every weight and statistic a value that is not its initial one."""
    random = np.random.default_rng(0)
    for name, weight in weights_of(model).items():
        values = random.normal(0, 0.4, weight.shape).astype("float32")
        weight.write(np.abs(values) + 0.5 if name.endswith("var") else values)
    return model


def found_in_both_orders(original, port, data):
    findings = [isoeval.locate(*pair, data).findings for pair in ((original, port), (port, original))]
    assert [finding.layer for finding in findings[0]] == [finding.layer for finding in findings[1]]
    return {finding.layer: " ".join(finding.causes) for finding in findings[0]}


@MODELS
def test_weights_cross_in_both_directions(build, data, framework, ported):
    original, port, back = randomised(build(framework)), build(ported), build(framework)
    isoeval.copy_weights(original, port)
    assert isoeval.compare(original, port, data=data).passed
    assert found_in_both_orders(original, port, data) == {}
    isoeval.copy_weights(port, back)
    for name, weight in weights_of(back).items():
        np.testing.assert_array_equal(weight.read(), weights_of(original)[name].read())


def test_a_wrong_epsilon_and_a_transposed_weight_are_named(framework, ported):
    original, port = randomised(transformer(framework)), transformer(ported, epsilon=1e-3)
    isoeval.copy_weights(original, port)
    weights_of(port)["mix.weight"].write(weights_of(original)["mix.weight"].read().T)
    found = found_in_both_orders(original, port, TOKENS)
    assert list(found) == ["norm", "mix"]
    assert "epsilon 1e-05 vs 0.001" in found["norm"]
    assert "weight matches if transposed" in found["mix"]


def test_same_padding_at_stride_2_is_named(framework, ported):
    original, port = randomised(cnn(framework)), cnn(ported, same=True)
    isoeval.copy_weights(original, port)
    assert not isoeval.compare(original, port, data=IMAGES).passed
    found = found_in_both_orders(original, port, IMAGES)
    assert list(found) == ["conv"]
    assert "padding 1 vs same" in found["conv"]


def test_the_digits_cnn_is_ported_with_channels_last(ported):
    example = runpy.run_path(str(ROOT / "examples" / "digits" / "flax_keras.py"))
    original, data = example["ORIGINAL"]["torch_net"](), example["ORIGINAL"]["digits"]()
    port = example[f"{ported}_cnn"]()
    pairs = isoeval.copy_weights(original, port, names="auto", data=data)
    result = isoeval.compare(original, port, data=data, metrics="accuracy")
    assert result.passed, result
    assert not isoeval.locate(original, port, data, pairs=pairs, samples=8).findings
    assert not isoeval.locate(original, port, data, samples=8).findings


@MODELS
def test_evaluating_is_inference_and_changes_nothing(build, data, ported):
    model = randomised(build(ported))
    before = {name: weight.read().copy() for name, weight in weights_of(model).items()}
    first, second = (isoeval.evaluate(model, data, batch_size=size).read("outputs/output") for size in (8, 3))
    np.testing.assert_allclose(first, second, atol=1e-5)
    for name, weight in weights_of(model).items():
        np.testing.assert_array_equal(weight.read(), before[name])
    if ported == "flax":
        assert (model.drop.deterministic if build is transformer else model.norm.use_running_average) is False


def test_a_run_resumes_with_the_same_model_and_no_other(ported, tmp_path):
    isoeval.evaluate(randomised(cnn(ported)), IMAGES, out=tmp_path / "run", resume=True)
    isoeval.evaluate(randomised(cnn(ported)), IMAGES, out=tmp_path / "run", resume=True)
    with pytest.raises(isoeval.RunError):
        isoeval.evaluate(cnn(ported), IMAGES, out=tmp_path / "run", resume=True)


def test_an_unbuilt_keras_model_is_refused():
    with pytest.raises(isoeval.ModelError, match="Call it once"):
        isoeval.copy_weights(transformer("torch"), KerasTransformer())


def test_a_keras_file_equals_its_model(tmp_path):
    model = randomised(cnn("keras"))
    model.save(tmp_path / "model.keras")
    assert isoeval.compare(model, tmp_path / "model.keras", data=IMAGES).passed


def test_a_keras_file_with_code_is_not_run(tmp_path):
    mark = str(tmp_path / "ran")
    layer = keras.layers.Lambda(lambda x, mark=mark: open(mark, "w").close() or x, output_shape=(3,))
    keras.Sequential([keras.Input((3,)), layer]).save(tmp_path / "code.keras")
    (tmp_path / "ran").unlink(missing_ok=True)
    with pytest.raises(isoeval.ModelError, match="safe mode"):
        isoeval.evaluate(tmp_path / "code.keras", np.ones((2, 3), "float32"))
    assert not (tmp_path / "ran").exists()


def test_a_fault_between_channels_last_layers_is_blamed_on_neither():
    nn, layers = torch.nn, keras.layers
    original = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 6, 3, padding=1))
    padded = [layers.ZeroPadding2D(1), layers.Conv2D(4, 3, 2, activation="tanh", name="a")]
    inner = [layers.Permute((2, 3, 1)), *padded, layers.Conv2D(6, 3, padding="same", name="b")]
    port = keras.Sequential([keras.Input((3, 10, 10)), *inner, layers.Permute((3, 1, 2))])
    isoeval.copy_weights(original, port, names={"0": "a", "2": "b"})
    (finding,) = isoeval.locate(original, port, np.random.default_rng(0).random((4, 3, 10, 10), "float32")).findings
    assert finding.layer == ""
    assert "it gives '2' another input than the reference does" in finding.causes


def test_a_keras_mask_stays_with_the_tensors_that_locate_hands_on():
    def masked(epsilon):
        tokens = keras.Input((6,), dtype="int32")
        x = keras.layers.Embedding(20, 8, mask_zero=True, name="embed")(tokens)
        x = keras.layers.LayerNormalization(epsilon=epsilon, name="norm")(x)
        return keras.Model(tokens, keras.layers.MultiHeadAttention(2, 4, name="attn")(x, x))

    original, port = masked(1e-3), masked(1e-5)
    isoeval.copy_weights(original, port)
    found = isoeval.locate(original, port, np.int32([[1, 2, 3, 4, 0, 0], [5, 6, 7, 0, 0, 0]]))
    assert [finding.layer for finding in found.findings] == ["norm"]


def test_prelu_crosses_to_keras():
    original = randomised(torch.nn.Sequential(torch.nn.PReLU(4)))
    port = keras.Sequential([keras.Input((4,)), keras.layers.PReLU()])
    isoeval.copy_weights(original, port)
    assert isoeval.compare(original, port, data=-np.ones((2, 4), "float32")).passed


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x)


def test_a_flax_model_that_insists_on_training_or_sows_is_left_as_it_was():
    class Insisting(Normed):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return self.norm(x, use_running_average=False)

    model = Insisting()
    isoeval.evaluate(model, np.ones((8, 4), "float32"), batch_size=4)
    assert (model.norm.mean[...].tolist(), hasattr(model, "seen")) == ([0, 0, 0, 0], False)


def test_layers_within_vmap_are_not_said_to_agree():
    class Mapped(Normed):
        def __call__(self, x):
            return jax.vmap(lambda row: 2 * self.norm(row))(x)

    (finding,) = isoeval.locate(Normed(), Mapped(), np.ones((8, 4), "float32")).findings
    assert finding.causes[0] == "the fault is within it, and none of its layers was seen to run"


@MODELS
def test_gradients_are_the_same_and_a_stopped_one_is_named(build, data, ported):
    original, port = randomised(build("torch")), build(ported)
    isoeval.copy_weights(original, port)
    for pair in ((original, port), (port, original)):
        found = isoeval.locate(*pair, data, backward=True)
        assert [f for f in found.findings if "gradient" in str(f.causes) or "frozen" in str(f.causes)] == []
        assert ("the gradients were compared" in str(found), "no partner" in str(found)) == (True, False)
    layer = [layer for layer in original.children() if hasattr(layer, "weight")][-1]
    layer.register_forward_pre_hook(lambda _, given: given[0].detach())
    found = isoeval.locate(original, port, data, backward=True)
    assert [f.layer for f in found.findings if "is 0 in the reference, as after a detach" in str(f.causes)] == [""]


def test_a_flax_module_behind_a_function_runs_in_evaluation_mode():
    from flax import nnx

    net = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    x, norm = np.arange(24, dtype="float32").reshape(8, 3), net.layers[0]
    np.testing.assert_allclose(isoeval.evaluate(lambda x: net(x), x, backend="jax").read("output"), x, rtol=1e-4)
    assert (np.asarray(norm.mean[...]).tolist(), norm.use_running_average) == ([0, 0, 0], False)
