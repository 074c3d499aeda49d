import pytest

from isoeval import ModelError
from isoeval_paddle.framework import paddle
from isoeval_paddle.modules import PaddleModules

nn, modules = paddle.nn, PaddleModules()
X = paddle.to_tensor([[-1.0, 2.0]])


def test_the_network_of_a_high_level_model_is_unwrapped():
    net = nn.Linear(2, 2)
    assert modules.unwrap(paddle.Model(net)) is net


def test_a_module_in_evaluation_mode_is_not_told_to_train():
    calls = []
    net = type("Noting", (nn.Layer,), {"train": lambda self: calls.append("train")})()
    net.inner = nn.Dropout()
    net.training = False
    with modules.inference(net):
        pass
    assert (calls, net.training, net.inner.training) == ([], False, True)


def test_a_layer_without_a_mode_is_not_reported():
    layer = nn.ReLU()
    object.__delattr__(layer, "training")
    with modules.watch_training_calls(pytest.fail):
        assert layer(X).tolist() == [[0, 2]]


def test_paddle_is_told_the_threads_and_then_those_from_before(monkeypatch):
    told, tell = [], paddle.base.core.set_num_threads
    monkeypatch.setattr(paddle.base.core, "set_num_threads", lambda count: told.append(count) or tell(count))
    with modules.threads(3):
        assert (told, modules.numeric_state()["threads"]) == ([3], 3)
    assert told == [3, paddle.get_flags("FLAGS_paddle_num_threads")["FLAGS_paddle_num_threads"]]


def test_the_level_and_dtype_of_mixed_precision_show_in_the_numeric_state():
    # On a CPU, auto_cast leaves these as they are.
    amp, states = paddle.base.core._get_amp_attrs(), [modules.numeric_state()["autocast"]]
    before = amp._amp_level, amp._amp_dtype
    try:
        for level, dtype in (("O1", "float16"), ("O2", "float16"), ("O2", "bfloat16")):
            amp._amp_level, amp._amp_dtype = getattr(paddle.base.core.AmpLevel, level), dtype
            states.append(modules.numeric_state()["autocast"])
    finally:
        amp._amp_level, amp._amp_dtype = before
    assert (states[0], len(set(map(str, states)))) == ({}, 4)


def test_cross_attention_has_torchs_name_as_its_alias():
    net = nn.Sequential(("block", nn.TransformerDecoderLayer(2, 1, 2)), ("cross_attn", nn.ReLU()))
    aliases = {layer.path: layer.alias for layer in modules.layers(net) if layer.alias}
    assert aliases == {
        f"block.cross_attn{inner}": f"block.multihead_attn{inner}"
        for inner in ("", ".q_proj", ".k_proj", ".v_proj", ".out_proj")
    }


def test_the_activation_of_the_older_batch_norm_runs_outside_an_interception():
    norm, seen = nn.BatchNorm(2, act="relu"), []
    norm.eval()
    expected = norm(X).tolist()
    undo = modules.intercept(norm, lambda call, args, kwargs: seen.append(call(*args, **kwargs)) or seen[-1])
    assert norm(X).tolist() == expected
    undo()
    assert norm(X).tolist() == expected
    assert [result[0, 0].item() < 0 for result in seen] == [True]


def test_an_activation_that_is_none_or_of_another_class_stays_where_it_is():
    other, plain = nn.Identity(), nn.BatchNorm(2)
    other._act = "relu"
    plain.eval()
    for layer in (other, plain):
        modules.intercept(layer, lambda call, args, kwargs: call(*args, **kwargs))
        assert layer(X)[0, 0] < 0


def negated(x):
    return -x


@pytest.mark.parametrize("make", [lambda: negated, nn.ReLU])
def test_graphs_and_their_operations_are_counted(make):
    compiled = modules.compile(make(), {"backend": None})
    assert compiled.counts() == {"graphs": 0, "operations": 0}
    for x in (X, X[0]):
        assert compiled.function(x).tolist() == make()(x).tolist()
    assert compiled.counts()["graphs"] == 2
    assert compiled.counts()["operations"] >= 4


def test_options_reach_the_compiler_or_are_refused():
    options = {"full_graph": False, "backend": None, "build_strategy": paddle.static.BuildStrategy()}
    compiled = modules.compile(lambda x: x * x.numpy().max(), options)
    assert (compiled.function(X).tolist(), compiled.counts()) == ([[-2, 4]], {})
    with pytest.raises(ModelError, match="no option 'x'"):
        modules.compile(negated, {"x": 1})


def test_a_compiled_module_is_a_part_of_itself_and_stays_as_it_is():
    net = paddle.jit.to_static(nn.Sequential(inner := nn.ReLU()), full_graph=True, backend=None)
    assert [modules.compile_part(net, part)(X).tolist() for part in (net, inner)] == [[[0, 2]]] * 2
    assert "forward" not in vars(inner)


def test_an_export_with_one_result_runs_and_leaves_the_layers_code_alone(tmp_path):
    net = nn.Sequential(nn.Linear(2, 3))
    reproducer = modules.export(net, lambda x: [net(x)], {"x": X.numpy()}, False)
    for name, data in reproducer.files.items():
        (tmp_path / name).write_bytes(data)
    exec(reproducer.code, variables := {"folder": tmp_path, "inputs": reproducer.inputs})
    assert variables["outputs"][0].tolist() == net(X).tolist()
    assert not any("forward" in vars(layer) for layer in net.sublayers(True))
