import functools
import shutil
import warnings

import ml_dtypes
import nncf
import numpy as np
import onnx
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from onnxruntime import quantization

import isoeval
from tests.engines.openvino_files import CASES, converted, original, saved, sides
from tests.support import cli, run_python

MODELS = ["ResNet-18", "BERT"]
X = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")


def layers_of(found):
    return [finding.layer for finding in found.findings]


@pytest.mark.parametrize("name", MODELS)
def test_a_conversion_agrees_with_its_original(name):
    found = isoeval.locate(*sides(name))
    assert (found.findings, found.output_error < 1e-4, len(found.layers) > 20) == ((), True, True)


@pytest.mark.parametrize("name", MODELS)
def test_the_default_compression_is_recognised(name):
    reference, file, data = sides(name, compress=True)
    result = isoeval.compare(reference, file, data=data)
    assert result.passed
    assert "the candidate's weights are compressed to float16" in str(result)
    assert all(1e-4 < field.scaled_error < field.tolerance < 1e-2 for field in result.fields.values())
    # ResNet's norms are folded into its convolutions first, so that rounding cannot be repeated.
    assert (result.float32 is None) == (name == "ResNet-18")
    assert isoeval.locate(reference, file, data).findings == ()
    assert not isoeval.compare(reference, file, data=data, tolerance=1e-4)


@pytest.mark.parametrize(("name", "fault", "build", "layer"), CASES, ids=[f"{case[0]}, {case[1]}" for case in CASES])
def test_a_fault_is_named_at_its_layer(name, fault, build, layer):
    assert layers_of(isoeval.locate(*build())) == [layer]


@pytest.mark.parametrize("fault", ["a weight times 1.01", "layer norm's epsilon", "tanh GELU"])
def test_compression_hides_no_small_fault(fault):
    build, layer = next(case[2:] for case in CASES if case[1] == fault)
    assert layers_of(isoeval.locate(*build(compress=True))) == [layer]


def test_a_stored_run_of_a_compressed_file_says_so(tmp_path):
    reference, file, data = sides("BERT", compress=True)
    isoeval.evaluate(file, data, out=tmp_path)
    result = isoeval.compare(reference, tmp_path, data=data)
    assert result.passed
    assert "compressed to float16" in str(result)


def mlp():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)).eval()


def findings_beside_a_norm(faulty, mean, bias=True, compress=False):
    """Return the findings for a fault in a network with a norm that takes off a large mean."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Linear(64, 64), nn.Linear(64, 16, bias), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)]
    net, x = nn.Sequential(*layers), torch.randn(256, 64) + mean
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(100):
            net(x)
        file = saved(ov.convert_model(net.eval(), example_input=x), compress)
        assert isoeval.locate(net, file, x).findings == ()
        net[faulty].weight *= 1.02
    return layers_of(isoeval.locate(net, file, x))


@pytest.mark.parametrize("faulty", [0, 4])
def test_a_bias_that_was_moved_into_a_norm_is_not_named_beside_a_fault(faulty):
    assert findings_beside_a_norm(faulty, mean=8) == [str(faulty)]


def test_a_layer_that_only_rounds_is_not_named_beside_a_fault():
    assert findings_beside_a_norm(4, mean=20, bias=False, compress=True) == ["4"]


def test_a_gate_that_hardly_varies_does_not_vouch_for_the_layers_before_it():
    class Gated(torch.nn.Linear):
        def forward(self, x):
            return x * (0.003 * super().forward(x)).sigmoid()

    torch.manual_seed(0)
    nn = torch.nn
    net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), Gated(32, 32), nn.Linear(32, 3))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        file = saved(ov.convert_model(net.eval(), example_input=torch.from_numpy(X)), compress=True)
        net[2].weight *= 1.2
    assert layers_of(isoeval.locate(net, file, X)) == ["2"]


def in_onnx(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(mlp(), (torch.from_numpy(X),), path, **options)
    return path


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    return in_onnx(tmp_path_factory.mktemp("onnx") / "net.onnx", **options)


def test_one_file_is_checked_on_two_engines(onnx_file):
    result = isoeval.compare(onnx_file, onnx_file, data=X, backend=("onnx", "openvino"))
    assert (result.passed, result.origins["backend"]) == (True, ("onnx", "openvino"))
    found = isoeval.locate(onnx_file, onnx_file, X, backend=("onnx", "openvino"))
    assert (found.findings, found.candidate) == ((), f"{onnx_file} on openvino")
    assert [(own.layer, own.candidate_layer) for own in found.layers[:4]] == [(n, n) for n in "0123"]


def test_a_node_that_differs_between_two_engines_is_named(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> net (float[N, 4] x) => (float[N, 4] y) {
        doubled = Add(x, x)
        y = Celu <alpha = 1.0> (doubled)
    }"""
    files = []
    for name, source in (("right", text), ("other", text.replace("1.0", "1.5"))):
        files.append(tmp_path / f"{name}.onnx")
        onnx.save(onnx.parser.parse_model(source), files[-1])
    assert isoeval.locate(files[0], files[0], X, backend=("onnx", "openvino")).findings == ()
    assert layers_of(isoeval.locate(*files, X, backend=("onnx", "openvino"))) == ["y"]


def test_one_name_is_the_engine_of_the_file_beside_a_module(onnx_file):
    assert isoeval.compare(mlp(), onnx_file, data=X, backend="openvino").origins["backend"] == ("torch", "openvino")


@pytest.mark.parametrize(
    ("backend", "words"),
    [("openvino", "compared with itself"), (["onnx"] * 3, "not 3"), (("onnx", "vino"), "no backend 'vino'")],
)
def test_a_wrong_choice_of_backends_is_refused(onnx_file, backend, words):
    for check in (functools.partial(isoeval.compare, data=X), functools.partial(isoeval.locate, data=X)):
        with pytest.raises(isoeval.IsoevalError, match=words):
            check(onnx_file, onnx_file, backend=backend)


def test_a_backend_for_no_model_is_refused(onnx_file):
    with pytest.raises(isoeval.DataError, match="The reference is no model"):
        isoeval.compare(X, onnx_file, data=X, backend=("onnx", "openvino"))
    with pytest.raises(isoeval.DataError, match="Neither side"):
        isoeval.compare(mlp(), mlp(), data=X, backend="openvino")


@pytest.mark.parametrize(
    ("command", "flags"),
    [("compare", ["--backend", "onnx,openvino"]), ("locate", ["--backend", "-", "--backend", "openvino"])],
)
def test_a_command_names_each_sides_backend(onnx_file, tmp_path, command, flags):
    np.save(tmp_path / "x.npy", X)
    done = cli(command, onnx_file, onnx_file, "--data", tmp_path / "x.npy", *flags)
    assert (done.returncode, "net.onnx on openvino" in done.stdout) == (0, True), done.stderr


def test_external_data_is_part_of_an_onnx_model(onnx_file, tmp_path):
    model, path = onnx.load(onnx_file), tmp_path / "split.onnx"
    onnx.save(model, path, save_as_external_data=True, location="split.data", size_threshold=0)
    before = isoeval.evaluate(path, X, backend="openvino")
    assert np.allclose(before.read(*before.fields), mlp()(torch.from_numpy(X)).detach(), atol=1e-5)
    (tmp_path / "split.data").write_bytes(bytes((tmp_path / "split.data").stat().st_size))
    assert isoeval.evaluate(path, X, backend="openvino").provenance["file"] != before.provenance["file"]


@pytest.mark.parametrize("way", ["activations", "weights"])
def test_a_quantised_file_has_the_layer_with_an_outlier_first(way):
    net = mlp()
    with torch.no_grad():  # One input of the second layer is always 0, and has weights that take up its whole range.
        net[0].weight[0], net[0].bias[0], net[2].weight[:, 0] = 0, 0, 20
    model = ov.convert_model(net, example_input=torch.from_numpy(X))
    if way == "weights":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)
    else:
        model = nncf.quantize(model, nncf.Dataset([X]), subset_size=1, fast_bias_correction=True)
    found = isoeval.locate(net, saved(model, compress=True), X)
    assert (found.ranked, found.first, found.passed) == (True, "2", False)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("way", ["dynamic", "static"])
def test_a_quantised_onnx_file_is_ranked_as_on_its_own_engine(onnx_file, tmp_path, way):
    path = tmp_path / "int8.onnx"
    if way == "static":
        quantization.quantize_static(onnx_file, path, Calibration(), reduce_range=True)
    else:
        quantization.quantize_dynamic(onnx_file, path, reduce_range=True)
    found = [isoeval.locate(mlp(), path, X, backend=engine) for engine in ("openvino", "onnx")]
    ours, theirs = ([layer.error for layer in own.layers[:3]] for own in found)
    assert (found[0].ranked, max(ours) < 0.05, ours) == (True, True, pytest.approx(theirs, rel=0.1))


def test_a_mask_of_bytes_is_no_quantised_weight():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.mask.float() * 2

    net = Masked(4, 8)
    net.register_buffer("mask", torch.ones(8, 8, dtype=torch.uint8).tril())
    x = ops.parameter([-1, 4], np.float32, name="x")
    y = ops.matmul(x, net.weight.detach().numpy(), False, True) + net.bias.detach().numpy()
    y = ops.matmul(y, ops.convert(ops.constant(net.mask.numpy()), "f32"), False, False)
    y = ops.multiply(y, np.full(1, 2, "float32"))
    found = isoeval.locate(net, saved(ov.Model([y], [x]), compress=True), X)
    assert (found.passed, found.ranked, "compressed to float16" in str(found)) == (True, False, True)


def test_the_engine_computes_in_float32_unless_told_otherwise():
    reference, file, data = sides("BERT")
    assert "compute_dtypes" not in isoeval.evaluate(file, data).provenance
    # A CPU without bfloat16 takes the hint and ignores it.
    lowered = isoeval.load_model(file, options={"INFERENCE_PRECISION_HINT": "bf16"})
    assert isoeval.compare(reference, lowered, data=data).passed


def test_a_state_does_not_reach_the_next_batch():
    x = ops.parameter([1, 4], np.float32, name="x")
    total = ops.read_value(ops.constant(np.zeros((1, 4), "float32")), "total") + x
    model = ov.Model([ops.result(total)], [ops.assign(total, "total")], [x])
    assert np.array_equal(isoeval.evaluate(saved(model), X).read("outputs/output"), X)
    with pytest.raises(isoeval.ModelError, match="keeps a state"):
        isoeval.locate(saved(model), saved(model), X)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("bf16", X.astype(ml_dtypes.bfloat16)),
        ("f16", X.astype("float16")),
        ("boolean", X > 0),
        ("u8", (X > 0).astype("uint8")),
        ("i64", (X * 100).astype("int64")),
        ("string", np.array([["a", "é b", "", "d"]], object)),
    ],
)
def test_values_keep_their_dtype(kind, values):
    x = ops.parameter([-1, 4], getattr(ov.Type, kind), name="x")
    result = isoeval.load_model(saved(ov.Model([ops.result(x)], [x])))(values)
    assert (result.dtype, result.tolist()) == (values.dtype, values.tolist())


def test_a_large_read_only_batch_is_read_whole():
    x = ops.parameter([-1, -1], np.float32, name="x")
    values = np.random.default_rng(0).normal(size=(64, 8192)).astype("float32")
    values.flags.writeable = False
    assert np.array_equal(isoeval.load_model(saved(ov.Model([ops.negative(x)], [x])))(values), -values)


def test_a_loaded_model_outlives_its_files(tmp_path):
    path, data = saved(converted("BERT")), original("BERT")[1]
    model = isoeval.load_model(path)
    before = model(**data)["pooler_output"]
    with path.with_suffix(".bin").open("r+b") as file:
        file.write(bytes(path.with_suffix(".bin").stat().st_size))
    assert np.array_equal(model(**data)["pooler_output"], before)


def test_the_weights_file_and_the_folder_stand_for_the_model(tmp_path):
    path = saved(converted("BERT"))
    assert [spec.name for spec in isoeval.load_model(path.parent).inputs] == ["input_ids", "attention_mask"]
    with pytest.raises(isoeval.ModelError, match=r"Put 'model\.bin' beside it"):
        isoeval.load_model(shutil.copy(path, tmp_path))


def test_loading_reports_no_usage(onnx_file, tmp_path):
    code = """
        import os, sys
        for name in ("OPENVINO_TELEMETRY_OPTOUT", "CI", "TF_BUILD", "JENKINS_URL"):
            os.environ.pop(name, None)
        os.environ["HOME"] = sys.argv[2]

        def refuse(event, arguments):
            if event in ("socket.getaddrinfo", "socket.connect", "urllib.Request", "os.fork", "subprocess.Popen"):
                print(event, flush=True)
                os._exit(1)

        import isoeval
        isoeval.list_backends()
        sys.addaudithook(refuse)
        isoeval.load_model(sys.argv[1], backend="openvino")
        assert "OPENVINO_TELEMETRY_OPTOUT" not in os.environ
    """
    assert run_python(code, onnx_file, tmp_path).stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_external_data_is_read_behind_links_and_named_when_missing(onnx_file, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(onnx.load(onnx_file), blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(blobs / name)
    assert isoeval.compare(onnx_file, tmp_path / "m.onnx", data=X, backend=("onnx", "openvino")).passed
    (blobs / "m.data").unlink()
    with pytest.raises(isoeval.ModelError, match=r"m\.data"):
        isoeval.load_model(blobs / "m.onnx", backend="openvino")


def test_detections_of_a_file_for_one_sample_are_ragged_rows():
    x = ops.parameter([1, 4], np.float32, name="x")
    found = ops.gather(x, ops.gather(ops.non_zero(ops.relu(x)), 1, 0), 1)
    rows = isoeval.evaluate(saved(ov.Model([found], [x])), X).read("outputs/output")
    assert [row.tolist() for row in rows] == [row[row > 0].tolist() for row in X]


class Waves(torch.nn.Linear):
    def __init__(self, frequencies):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.frequencies = frequencies

    def forward(self, x):
        return super().forward(x) * (x[:, :3] * torch.tensor(self.frequencies)).cos()


def waves(*frequencies):
    net = Waves(frequencies)
    return net, ov.convert_model(net, example_input=torch.from_numpy(X))


def test_what_a_rounded_constant_costs_is_measured_in_the_file():
    net, model = waves(22.3515, 23.4451, 24.5703)
    exact, compressed = saved(model), saved(model, compress=True)
    for pair in ((net, compressed), (compressed, net), (exact, compressed), (compressed, exact)):
        result = isoeval.compare(*pair, data=X)
        assert (result.passed, [own.scaled_error > 3e-3 for own in result.fields.values()]) == (True, [True])
        assert isoeval.locate(*pair, X).findings == ()
    assert not isoeval.compare(waves(22.3515, 23.4451, 24.7)[0], compressed, data=X)


def test_a_constant_whose_rounding_costs_too_much_fails_and_is_blamed_on_the_compression():
    net, model = waves(123.456, 234.567, 345.678)
    result = isoeval.compare(net, saved(model, compress=True), data=X)
    assert (result.passed, "it may be all that differs" in str(result)) == (False, True)
    assert isoeval.compare(net, saved(model), data=X).passed


def test_two_files_that_are_compressed_alike_must_agree_in_float32():
    build, layer = next(case[2:] for case in CASES if case[1] == "tanh GELU")
    _, right, data = sides("BERT", compress=True)
    assert layers_of(isoeval.locate(right, build(compress=True)[1], data)) == [layer]


def test_a_compressed_file_does_not_get_all_of_float16s_limit_against_a_file():
    net, other = mlp(), mlp()
    other[4].weight.data *= 1.005
    files = [saved(ov.convert_model(own, example_input=torch.from_numpy(X)), own is other) for own in (net, other)]
    result = isoeval.compare(*files, data=X)
    assert (result.passed, [own.scaled_error < 1e-2 for own in result.fields.values()]) == (False, [True])
