import json
from importlib import import_module

import numpy as np
import pytest

from isoeval import ModelError, UnsupportedError
from isoeval.plugin_api import RunnerOptions
from isoeval_paddle.framework import paddle
from isoeval_paddle.runners import PaddleRunners

X = {"x": paddle.ones([1, 300])}


def load(source, **options):
    return PaddleRunners().load(source, RunnerOptions(**options))


def result_of(runner):
    return {name: tensor.tolist() for name, tensor in runner.run(X, None).items()}


def bytes_of(path):
    return path.read_bytes(), path.with_suffix(".pdiparams").read_bytes()


class BothSigns(paddle.nn.Layer):
    def forward(self, x):
        return x, -x


def saved(folder):
    paddle.jit.save(BothSigns(), str(folder / "m"), [paddle.static.InputSpec([1, 300], "float32", "x")])
    return folder / "m.json"


@pytest.fixture
def configured(files, monkeypatch):
    """Return a function that loads a file with options, and returns the settings that its predictor was made of."""
    inference, found = import_module("paddle.inference"), []
    create = inference.create_predictor
    monkeypatch.setattr(inference, "create_predictor", lambda own: found.append(inference.Config(own)) or create(own))
    return lambda **options: load(files["json"], **options) and found[-1]


@pytest.mark.parametrize("kind", ["json", "pdmodel"])
def test_each_format_runs_from_its_path_and_from_its_bytes(kind, files):
    runner = load(files[kind])
    assert runner.files == [files[kind], files[kind].with_suffix(".pdiparams")]
    assert (runner.framework, runner.resizes, runner.ordered) == ("paddle", False, True)
    assert result_of(runner) == result_of(load(bytes_of(files[kind]))) == {"output": [[301, 301]]}


def test_a_model_with_weights_is_a_pair_of_bytes(files):
    program, weights = bytes_of(files["json"])
    for source in ((program,), (program, weights, weights)):
        with pytest.raises(ModelError, match="pair of bytes"):
            load(source)


def test_a_model_without_weights_is_one_file_and_an_input_that_it_returns_is_an_output(tmp_path):
    path = saved(tmp_path)
    path.with_suffix(".pdiparams").unlink(missing_ok=True)
    assert load(path).files == [path]
    assert result_of(load((path.read_bytes(),))) == {"output_0": [[1] * 300], "output_1": [[-1] * 300]}


def test_outputs_keep_the_names_that_they_were_given_unless_two_have_one(tmp_path):
    path = saved(tmp_path)
    text = path.read_text()
    path.write_text(text.replace("fetch_name_1", "negated"))
    assert [spec.name for spec in load(path).outputs] == ["x", "negated"]
    path.write_text(text.replace("fetch_name_1", "x"))
    with pytest.raises(ModelError, match="one name"):
        load(path)


def test_a_strided_input_is_read_right_and_stays_as_it_is(files):
    rows = paddle.to_tensor(np.arange(600, dtype="float32").reshape(300, 2) % 2).T
    assert load(files["json"]).run({"x": rows}, None)["output"].tolist() == [[1, 1], [301, 301]]
    assert not rows.is_contiguous()


@pytest.mark.parametrize("level", [0, 1, 3])
def test_the_level_of_optimisation_reaches_a_quiet_predictor(level, configured, monkeypatch):
    config, levels = import_module("paddle.inference").Config, []
    tell = config.set_optimization_level
    monkeypatch.setattr(config, "set_optimization_level", lambda own, level: levels.append(level) or tell(own, level))
    found = configured(optimization=level)
    assert (found.ir_optim(), levels, found.glog_info_disabled(), found.use_gpu()) == (level > 0, [level], True, False)


@pytest.mark.parametrize(
    ("engine", "check"),
    [
        ({"disable_onednn": True}, lambda config: not config.onednn_enabled()),
        ({"disable_onednn": (), "enable_onednn": True}, lambda config: config.onednn_enabled()),
        ({"set_bfloat16_op": ({"relu"},)}, lambda config: config.ir_optim()),
        ({"enable_new_executor": {"x": True}}, lambda config: config.ir_optim()),
        (
            {"switch_ir_debug": False, "delete_pass": "x", "set_onednn_cache_capacity": 1},
            lambda config: config.ir_optim(),
        ),
        ({"exp_disable_mixed_precision_ops": {"relu"}}, lambda config: config.ir_optim()),
    ],
)
def test_an_option_calls_the_method_of_its_name(engine, check, configured):
    assert check(configured(engine=engine))


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"disable_onednn": False}, "takes True, not False"),
        ({"delete_pass": True}, r"takes the arguments of delete_pass\(self"),
        ({"enable_new_executor": {"y": True}}, "takes the arguments of"),
        ({"enable_use_gpu": True}, "has no option"),
        ({"use_gpu": True}, "has no option"),
        ({"enable_tensorrt_engine": True}, "nothing on the CPU"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(engine, message, files):
    with pytest.raises(ModelError, match=message):
        load(files["json"], engine=engine)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino_engine"])
def test_an_engine_that_the_build_lacks_is_refused(engine, files, monkeypatch):
    # Such a build only logs the request.
    monkeypatch.setattr(import_module("paddle.inference").Config, f"enable_{engine}", lambda *_: None)
    with pytest.raises(ModelError, match="build of Paddle lacks"):
        load(files["json"], engine={f"enable_{engine}": True})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.pdmodel", {}, "has to end in .json"),
        ("taken.json", {}, "no .pdiparams file beside it"),
        ("m.json", {"engine": {"enable_onednn": True}}, "oneDNN's operations"),
    ],
)
def test_a_model_that_cannot_be_saved_says_why(name, options, message, files, tmp_path):
    (tmp_path / "taken.pdiparams").touch()
    with pytest.raises(ModelError, match=message):
        load(files["json"], save_optimized=tmp_path / name, **options)


def test_a_saved_model_has_none_of_onednns_operations(configured, tmp_path):
    assert not configured(save_optimized=tmp_path / "m.json").onednn_enabled()
    assert result_of(load(tmp_path / "m.json")) == {"output": [[301, 301]]}


def test_the_older_format_is_not_saved_without_optimising(files, tmp_path):
    with pytest.raises(ModelError, match="saved no optimised model"):
        load(files["pdmodel"], save_optimized=tmp_path / "m.pdmodel", optimization=0)


def test_a_profile_is_the_only_file_written_and_closing_frees_the_predictor(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = load(files["json"], profile=tmp_path / "profile.json")
    twin = runner.clone()
    result_of(runner)
    runner.close()
    assert json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert [path.name for path in tmp_path.iterdir()] == ["profile.json"]
    assert (hasattr(runner, "_predictor"), result_of(twin)) == (False, {"output": [[301, 301]]})


def test_a_file_is_not_compiled(files):
    with pytest.raises(UnsupportedError, match="static already"):
        load(files["json"]).compile({})
