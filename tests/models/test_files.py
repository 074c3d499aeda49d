import json
import pickle
import threading

import numpy as np
import onnx
import pytest
import torch

import isoeval
from isoeval import DataError, IsoevalWarning, ModelError, UnsupportedError, load_model
from tests.cache.nets import module
from tests.support import add_plugin, classifier, cli, run_python, samples

X, SCALE = samples(3)[0], np.float32([[1], [2], [3]])
KINDS = ["pt2", "script", "onnx", "paddle"]


@pytest.fixture(params=KINDS)
def path(request, files):
    return files[request.param]


def host(result):
    return isoeval.convert(result, "numpy")


def test_inputs_come_by_name_position_or_dict_from_any_framework(path, backend):
    model, (x, scale) = load_model(path), isoeval.convert((X, SCALE), backend)
    for result in (
        (model(x, scale), model(x, scale=scale), model({"scale": [[1], [2], [3]], "x": x}))
        if path.suffix != ".pt"
        else [model(x, scale=scale)]
    ):
        assert list(result) == [spec.name for spec in model.outputs] == ["output_0", "output_1"]
        np.testing.assert_allclose(host(result["output_0"]), X * SCALE)


def test_an_output_is_chosen_by_name(path):
    np.testing.assert_allclose(host(load_model(path, outputs="output_1")(X, SCALE)), (X * SCALE).sum(1), rtol=1e-5)
    with pytest.raises(ModelError, match=r"no output 'logits'. It has: 'output_0', 'output_1'"):
        load_model(path, outputs=["logits"])


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_fixed_batch_evaluates_any_number_of_samples_and_equals_the_function(path, count):
    data = {"scale": np.arange(count, dtype="float32")[:, None], "x": samples(count)[0]}
    isoeval.assert_same(lambda x, scale: (x * scale, (x * scale).sum(1)), path, data=data)


@pytest.mark.parametrize("kind", ["pt2", "onnx", "paddle"])
def test_inputs_are_checked_against_what_the_file_states(files, kind):
    model = load_model(files[kind])
    for args, kwargs, message in (
        ((X,), {}, r"takes 'x' \(float32 \[3, 4\]\), 'scale' .* was not given 'scale'"),
        ((X, SCALE, X), {}, "3 inputs by position"),
        ((X, SCALE), {"mask": X}, "no further input 'mask'"),
        ((X.astype("int64"), SCALE), {}, "'x' .* was given int64"),
        ((X[:2], SCALE), {}, r"was given the shape \(2, 4\)"),
    ):
        with pytest.raises(DataError, match=message):
            model(*args, **kwargs)
    with pytest.warns(IsoevalWarning, match="float64 inputs were cast to float32"):
        model(X.astype("float64"), SCALE)


def test_show_lists_inputs_and_outputs_with_their_dynamic_axes(tmp_path):
    x, batch = torch.ones(2, 4), torch.export.Dim("batch")
    program = torch.export.export(classifier("torch").eval(), (x,), dynamic_shapes=[{0: batch}])
    torch.onnx.export(program, (x,), tmp_path / "m.onnx", input_names=["x"], output_names=["y"], verbose=False)
    shown = json.loads(cli("show", tmp_path / "m.onnx", "--json").stdout)
    (x_spec,), (y_spec,) = shown["inputs"], shown["outputs"]
    assert (shown["backend"], x_spec["dtype"], x_spec["shape"][1], y_spec["name"]) == ("onnx", "float32", 4, "y")
    assert isinstance(x_spec["shape"][0], str)


def test_a_paddle_model_by_any_of_its_names_and_in_the_older_format(files, tmp_path, monkeypatch):
    for name in ("m", "m.json", "m.pdiparams"):
        assert [spec.name for spec in load_model(files["paddle"] / name).inputs] == ["x", "scale"]
    with monkeypatch.context() as patch:
        patch.setenv("FLAGS_enable_pir_api", "0")
        code = """
            import sys, paddle
            layer = paddle.nn.Linear(4, 4)
            layer.weight.set_value(2 * paddle.eye(4))
            paddle.jit.save(layer, sys.argv[1], [paddle.static.InputSpec([None, 4], "float32", "x")])
        """
        run_python(code, tmp_path / "old")
    for source in (tmp_path, tuple((tmp_path / f"old.{end}").read_bytes() for end in ("pdmodel", "pdiparams"))):
        model = load_model(source)
        assert (str(model.inputs[0]), host(model(X)).tolist()) == ("float32 [*, 4]", (2 * X).tolist())
    (tmp_path / "old.pdiparams").write_bytes((files["paddle"] / "m.pdiparams").read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"old\.pdiparams"):
        load_model(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("name", ["weights.pt", "old.pth", "weights.pdparams", "model.safetensors"])
def test_a_state_dict_is_not_unpickled(name, tmp_path):
    torch.save(Trap(), tmp_path / name) if name.endswith(".pt") else (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ModelError, match=r"not unpickled.* file.py:name"):
        load_model(tmp_path / name)


def test_what_is_no_model_file(files, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    for source, message in (
        (tmp_path / "notes.txt", "is no model file"),
        (b"hello", "is no model file"),
        (tmp_path, "holds no model file"),
        (files["onnx"].parent, "could mean any of 'm.onnx', 'm.pt2', 'script.pt'"),
    ):
        with pytest.raises(ModelError, match=message):
            load_model(source)
    with pytest.raises(UnsupportedError, match="numpy backend has no 'runners'"):
        load_model(files["onnx"], backend="numpy")


def test_an_engine_that_is_not_installed_gives_its_install_command(tmp_path):
    plugin = """
        from isoeval.plugin_api import BackendSpec, hookimpl
        @hookimpl
        def isoeval_backend():
            needs = {"requires": ("beads",), "install": "pip install beads"}
            return BackendSpec(name="abacus", api_version=1, suffixes=(".abc",), **needs)
    """
    add_plugin(tmp_path, "abacus", plugin)
    (tmp_path / "m.abc").touch()
    code = "import sys, isoeval; isoeval.load_model(sys.argv[1])"
    assert "pip install beads" in run_python(code, tmp_path / "m.abc", path=tmp_path, check=False).stderr


def test_an_engines_own_options_take_effect_or_are_refused(files):
    options = {"execution_mode": "ORT_PARALLEL", "config": {"session.disable_prepacking": True}}
    settings = load_model(
        files["onnx"], threads=1, optimization=1, options=options
    )._callee._runner._session.get_session_options()
    found = settings.execution_mode.name, settings.intra_op_num_threads, settings.graph_optimization_level.name
    assert found == ("ORT_PARALLEL", 1, "ORT_ENABLE_BASIC")
    load_model(files["paddle"], options={"disable_onednn": True, "set_onednn_cache_capacity": 4})(X, SCALE)
    for kind, given, message in (
        ("onnx", {"options": {"execution_mode": "fast"}}, "one of ORT_SEQUENTIAL"),
        ("paddle", {"options": {"enable_tensorrt_engine": True}}, "does nothing on the CPU"),
        ("paddle", {"options": {"disable_onednn": False}}, "takes True"),
        ("pt2", {"optimization": 2}, "as it is"),
        ("onnx", {"profile": files["onnx"]}, "exists already"),
        ("onnx", {"mode": "auto"}, "only its one way"),
        ("onnx", {"device": "cuda"}, "not available"),
    ):
        with pytest.raises(isoeval.IsoevalError, match=message):
            load_model(files[kind], **given)
    with pytest.raises(ModelError, match="profile= is for model files"):
        load_model(abs, profile="unwritten.json")


def test_outputs_can_stay_in_the_engines_own_type(files):
    result = load_model(files["onnx"], keep_on_device=True)(X, SCALE)["output_0"]
    assert (type(result).__name__, result.numpy().tolist()) == ("OrtValue", (X * SCALE).tolist())


def test_the_profile_has_the_engines_operations_from_every_thread(path, tmp_path):
    with load_model(path, profile=tmp_path / "profile.json") as model:
        model.submit(X, SCALE).result()
    assert "mul" in (tmp_path / "profile.json").read_text().lower()


@pytest.mark.parametrize("kind", [*KINDS, "function"])
def test_callbacks_submit_dump_and_close(kind, files, tmp_path):
    seen, go = [], threading.Event()
    source = files.get(kind, lambda x, scale: (x * scale, (x * scale).sum(1)))
    callbacks = {
        "on_start": lambda inputs: (go.wait(60), seen.append(list(inputs))),
        "on_finish": lambda o: seen.append(list(o)),
    }
    with load_model(source, dump=tmp_path, **callbacks) as model:
        x = X.copy()
        good, bad = model.submit(x, scale=SCALE), model.submit(x, mask=SCALE)
        x[...] = 0
        go.set()
        np.testing.assert_allclose(next(iter(isoeval.plugin_api.named_leaves(host(good.result())).values())), X * SCALE)
        assert isinstance(bad.exception(), (DataError, TypeError))
        model(X + 1, SCALE)
    assert seen[:2] == [["x", "scale"], ["output_0", "output_1"]]
    run = isoeval.open_run(tmp_path)
    assert (run.complete, run.read("inputs/x").tolist()) == (True, [*X.tolist(), *(X + 1).tolist()])
    np.testing.assert_allclose(run.read("outputs/output_0")[:3], X * SCALE)
    with pytest.raises(ModelError, match="is closed"):
        model(X, SCALE)


def test_a_modules_clone_has_the_same_weights_and_modes_of_its_own(framework):
    net = classifier(framework)
    model = load_model(net)
    twin = model.clone()
    host(net[3].bias)[...] += 1
    assert host(twin.submit(X).result()).tolist() == host(model(X)).tolist()
    assert net.training


def test_a_file_runs_on_two_ranks_and_resumes_only_as_itself(files, tmp_path):
    data = {"x": samples(10)[0], "scale": np.ones((10, 1), "float32")}
    np.savez(tmp_path / "d.npz", **data)
    run = ["--data", "d.npz", "--out", "out", "--resume", "--batch-size", 3]
    done = cli("run", files["onnx"], *run, "--nproc", 2, "--option", "enable_mem_pattern=false", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert cli("compare", "out", files["onnx"], "--data", "d.npz", cwd=tmp_path).returncode == 0
    other = files["onnx"].read_bytes().replace(np.eye(4, dtype="float32").tobytes(), bytes(64))
    with pytest.raises(isoeval.RunError, match="model file has changed"):
        isoeval.evaluate(other, data, out=tmp_path / "out", resume=True)


def onnx_of(operation, kind, *names):
    inputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name in names]
    node, result = (
        onnx.helper.make_node(operation, names, ["out"]),
        onnx.helper.make_tensor_value_info("out", kind, None),
    )
    graph, opsets = onnx.helper.make_graph([node], "g", inputs, [result]), [onnx.helper.make_opsetid("", 17)]
    return load_model(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def test_the_other_byte_order_gives_the_same_result(path):
    np.testing.assert_allclose(host(load_model(path)(X.astype(">f4"), SCALE)["output_0"]), X * SCALE)


def test_bytes_are_decoded_for_an_input_of_strings():
    model, words = onnx_of("Identity", onnx.TensorProto.STRING, "s"), np.array([b"cat", "né".encode()])
    assert model(words).tolist() == list(isoeval.evaluate(model, {"s": words}).read("out")) == ["cat", "né"]
    for wrong in (np.array([b"\xff"]), np.ones(2)):
        with pytest.raises(DataError, match="Give it strings"):
            model(wrong)


def test_a_numpy_scalar_and_an_input_that_is_called_like_labels():
    model = onnx_of("Sub", onnx.TensorProto.FLOAT, "x", "y")
    np.testing.assert_array_equal(model(X, np.float32(2)), X - 2)
    np.testing.assert_array_equal(isoeval.evaluate(model, {"y": X * 2, "x": X}).read("out"), -X)


def test_torchscript_gives_the_reason_of_a_failure(files):
    with pytest.raises(ModelError, match="must match the size"):
        load_model(files["script"])(X, np.ones((7, 7), "float32"))


def paddle_file(forward, folder):
    import paddle

    layer = module("paddle", forward)
    paddle.jit.save(layer, str(folder / "m"), [paddle.static.InputSpec([None, 4], "float32", "x")])
    return layer, folder / "m.json"


def test_paddle_outputs_are_never_dropped(tmp_path):
    def forward(self, x):
        return x, self.fc(x)

    def doubled(self, x):
        return [x + number for number in range(3)]

    assert list(load_model(paddle_file(forward, tmp_path / "a")[1])(samples()[0])) == ["output_0", "output_1"]
    with pytest.raises(ModelError, match="have one name"):
        load_model(paddle_file(doubled, tmp_path / "b")[1])


def test_outputs_that_an_export_has_sorted_get_a_note(tmp_path):
    def forward(self, x):
        return {"z": self.fc(x), "a": -self.fc(x)}

    layer, file = paddle_file(forward, tmp_path)
    assert "an export may have sorted them" in str(isoeval.compare(layer, file, data=samples()[0]))
    assert isoeval.compare(layer, file, data=samples()[0], fields={"a": "output_0", "z": "output_1"})


def test_a_program_that_returns_a_class_of_another_package_loads_in_a_new_process(tmp_path):
    from transformers.modeling_outputs import SequenceClassifierOutput

    net = module("torch", lambda self, x: SequenceClassifierOutput(logits=self.fc(x)))
    torch.export.save(torch.export.export(net, (torch.ones(2, 4),)), tmp_path / "m.pt2")
    assert "logits" in cli("show", tmp_path / "m.pt2").stdout


def test_a_model_closes_from_its_own_thread(files):
    model = load_model(files["onnx"], on_finish=lambda _: model.close())
    assert list(model.submit(X, SCALE).result()) == ["output_0", "output_1"]
    with pytest.raises(ModelError, match="is closed"):
        model(X, SCALE)
