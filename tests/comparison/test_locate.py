import copy
import json
from collections import OrderedDict
from importlib import import_module

import numpy as np
import paddle
import pytest
import torch

import isoeval
from isoeval import DataError, ModelError, locate
from tests.cache.nets import batch, module
from tests.comparison import ports
from tests.comparison.ports import RESNET, RESNET_FAULTS, TEXT_FAULTS, TOKENS
from tests.support import classifier, cli, nn_of, samples

X = samples()[0]


def named(found):
    return [finding.layer for finding in found.findings]


@pytest.fixture(scope="module", params=["random", pytest.param("pretrained", marks=pytest.mark.pretrained)])
def resnet(request):
    """The original, its right port, and images."""
    if request.param == "pretrained":
        return RESNET["torch_net"](), RESNET["paddle_net"](), RESNET["photos"]()["image"][::16]
    torch.manual_seed(0)
    original, port = ports.randomised(RESNET["torch_resnet"]()), paddle.vision.models.resnet18()
    isoeval.copy_weights(original, port)
    return original, port, RESNET["photos"]()["image"][::16, :, :32, :32]


def test_the_right_resnet_gives_no_finding_either_way(resnet):
    original, port, images = resnet
    for found in (locate(original, port, images), locate(port, original, images)):
        assert (found.passed, found.first, len(found.layers) > 50) == (True, None, True), str(found)


@pytest.mark.parametrize("fault", RESNET_FAULTS)
def test_a_fault_in_the_resnet_is_named_at_its_own_layer(resnet, fault):
    (original, port, images), (plant, layers, words) = resnet, RESNET_FAULTS[fault]
    plant(broken := copy.deepcopy(port))
    found = locate(original, broken, images)
    assert (named(found), words in str(found), len(str(found).splitlines()) <= 15) == (layers, True, True), str(found)


def test_a_wrong_epsilon_is_named_in_each_of_the_twenty_norms(resnet):
    original, port, images = resnet
    broken = copy.deepcopy(port)
    norms = {path: layer for path, layer in broken.named_sublayers() if isinstance(layer, paddle.nn.BatchNorm2D)}
    assert len(norms) == 20
    for path, layer in norms.items():
        layer._epsilon = 1e-3
        found = locate(original, broken, images[:1])
        assert [(finding.layer, finding.causes[0]) for finding in found.findings] == [(path, "epsilon 1e-05 vs 0.001")]
        layer._epsilon = 1e-5


def test_several_faults_are_named_in_one_pass_in_the_order_in_which_they_run(resnet):
    original, port, images = resnet
    broken = copy.deepcopy(port)
    for fault in ("no residual", "in and out", "ceil mode"):
        RESNET_FAULTS[fault][0](broken)
    ports.setting("layer3.1.bn2", _epsilon=1.0)(broken)
    assert named(locate(original, broken, images)) == ["maxpool", "layer2.1.conv1", "layer3.1.bn2", "layer3.1"]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("fault", [None, *TEXT_FAULTS])
def test_a_fault_in_a_transformer_is_named_at_its_own_layer_either_way(fault, batch_first):
    original, port = ports.text_models(batch_first)
    plant, layers, words = TEXT_FAULTS.get(fault, (id, [], "No layer differs"))
    plant(port)
    found = locate(original, port, TOKENS)
    assert (named(found), words in str(found)) == (layers, True), str(found)
    assert named(locate(port, original, TOKENS)) == layers


def test_layers_with_other_names_pair_by_order_and_kind(framework):
    nn, original = nn_of(framework), classifier("torch")
    body = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), act=nn.ReLU()))
    port = nn.Sequential(OrderedDict(body=body, idle=nn.Identity(), last=nn.Linear(4, 3)))
    isoeval.copy_weights(original, port, names={"0": "body.first", "3": "last"})
    found = locate(original, port, X)
    assert (found.passed, found.only_reference, found.only_candidate) == (True, ("2",), ("body", "idle"))
    isoeval.convert(port.last.bias, "numpy")[...] *= 2
    (finding,) = locate(original, port, X).findings
    assert (finding.title, finding.causes[0]) == ("3 = last", "bias is 2 times the reference's")


def test_the_users_own_pairs_come_first():
    def forward(self, x):
        return self.fc(x) + self.other(x)

    one, two = (module("torch", forward, other=torch.nn.Linear(4, 4)) for _ in range(2))
    isoeval.copy_weights(one, two, names={"fc": "other", "other": "fc"})
    assert locate(one, two, X)  # Each makes up for the other.
    assert named(locate(one, two, X, pairs={"fc": "fc", "other": "other"})) == ["fc", "other"]
    assert locate(one, two, X, pairs={"fc": "other", "other": "fc"})
    assert locate(one, two, X, pairs={"fc": None, "other": None})
    for pairs, message in (({"fc": "fx"}, "'fx', which the candidate lacks"), ({"fx": "fc"}, "the reference lacks")):
        with pytest.raises(DataError, match=message):
            locate(one, two, X, pairs=pairs)


def test_a_layer_that_is_called_twice_or_works_in_place(framework):
    def in_place(self, x):
        x = self.fc(x)
        self.act(x)
        return self.fc(x)

    original = module("torch", in_place, act=torch.nn.ReLU(inplace=True))
    port = module(framework, lambda self, x: self.fc(self.act(self.fc(x))), act=nn_of(framework).ReLU())
    isoeval.copy_weights(original, port)
    assert locate(original, port, X)
    assert locate(port, original, X)
    port.act = nn_of(framework).Tanh()
    assert [(f.layer, f.causes) for f in locate(original, port, X).findings] == [("act", ("relu vs tanh",))]


def test_a_fault_in_the_models_own_code_does_not_hide_one_within(framework):
    original = module("torch", lambda self, x: self.inner(x / 255), inner=classifier("torch"))
    port = module(framework, lambda self, x: self.inner(x), inner=classifier(framework))
    isoeval.copy_weights(original, port)
    isoeval.convert(port.inner[3].weight, "numpy")[0, 0] += 1
    found = locate(original, port, X)
    assert (named(found), "it gives 'inner' another input" in str(found)) == (["", "inner.3"], True), str(found)


def test_a_port_that_reaches_the_same_result_another_way_is_right():
    nn = torch.nn
    original = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 3, 3, padding=1), norm=nn.BatchNorm2d(3)))
    layers = {
        "conv": paddle.nn.Conv2D(3, 3, 3, data_format="NHWC"),
        "norm": paddle.nn.BatchNorm2D(3, data_format="NHWC"),
    }

    def forward(self, x):
        padded = paddle.nn.functional.pad(x, [1, 1, 1, 1]).transpose([0, 2, 3, 1])
        return self.norm(self.conv(padded)).transpose([0, 3, 1, 2])

    port = module("paddle", forward, **layers)
    isoeval.copy_weights(ports.randomised(original), port, names={"fc": None})
    found = locate(original, port, np.random.default_rng(0).random((2, 3, 5, 5), "float32"))
    assert found, str(found)


def test_a_layer_that_raises_is_named_and_the_rest_is_still_checked(framework):
    port = classifier(framework)
    port[0].forward = lambda x: 1 / 0
    isoeval.convert(port[3].bias, "numpy")[...] = 0
    found = locate(classifier("torch"), port, X)
    assert (named(found), "ZeroDivisionError" in str(found), "never loaded" in str(found)) == (["0", "3"], True, True)


def test_a_fault_that_only_a_late_sample_shows_and_chosen_samples():
    original = module("torch", lambda self, x: self.fc(x))
    port = module("torch", lambda self, x: self.fc(x.clamp(max=50)), fc=original.fc)
    x = np.where(np.arange(23)[:, None] == 17, 100, X)
    assert [
        (found.first, found.samples) for found in (locate(original, port, x), locate(original, port, x, samples=[17]))
    ] == [("", 23), ("", 1)]
    assert locate(original, port, x, samples=16)


def test_neither_model_is_changed_and_a_cache_hides_nothing(framework):
    nets = [classifier(framework) for _ in range(2)]
    isoeval.cache_module(nets[1])
    before = [(isoeval.fingerprint(dict(net.state_dict())), dict(vars(net)), dict(vars(net[0]))) for net in nets]
    x = batch(framework, [0, 1])
    assert all(layer.error == 0 for _ in range(2) for layer in locate(*nets, x).layers)
    assert [(isoeval.fingerprint(dict(net.state_dict())), vars(net), vars(net[0])) for net in nets] == before


def test_what_has_no_layers_is_refused():
    with pytest.raises(ModelError, match="no layers to look into"):
        locate(classifier("torch"), np.tanh, X)


MODELS = """
from tests.support import classifier
def original(): return classifier("torch")
def port():
    net = classifier("torch")
    net[0].weight.data = net[0].weight.data.T.clone()
    return net
"""


def test_compare_prints_the_command_that_finds_the_layer(tmp_path):
    (tmp_path / "m.py").write_text(MODELS)
    np.save(tmp_path / "x.npy", X)
    report = isoeval.compare(f"{tmp_path}/m.py:original", f"{tmp_path}/m.py:port", data=tmp_path / "x.npy")
    done = cli(*str(report).splitlines()[-1].split()[2:], "--json", "--html", tmp_path / "found.html")
    document = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, document["version"], document["first"]) == (1, 1, "0")
    assert document["findings"][0]["causes"] == ["weight matches if transposed"]
    assert "weight matches if transposed" in (tmp_path / "found.html").read_text()


def test_the_failure_of_assert_same_names_the_layer(framework):
    port = classifier(framework)
    isoeval.convert(port[3].bias, "numpy")[...] *= 2
    for data in (X, [X[:8], X[8:]]):
        with pytest.raises(AssertionError, match=r"(?s)Layer by layer.*\n3 .*bias is 2 times"):
            isoeval.assert_same(classifier("torch"), port, data=data)
    with pytest.raises(AssertionError, match="DIFFERENT") as failure:
        isoeval.assert_same(classifier("torch"), lambda x: x[:, :3], data=X)
    assert "Layer by layer" not in str(failure.value)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: {"q": -self.fc(x), "p": self.fc(x)}, "No layer differs"),
        (lambda self, x: (self.fc(x), -self.fc(x)), "No layer differs"),
        (lambda self, x: {"q": self.fc(x), "p": -self.fc(x)}, "in its own code"),
        (lambda self, x: {"p": self.fc(x)}, "only the reference has 'outputs/q'"),
        (lambda self, x: None, "the candidate returns no tensor"),
    ],
)
def test_outputs_pair_by_key_and_none_may_be_missing(framework, forward, words):
    original, port = module("torch", lambda self, x: {"p": self.fc(x), "q": -self.fc(x)}), module(framework, forward)
    isoeval.copy_weights(original, port)
    found = locate(original, port, X)
    assert (words in str(found), found.passed) == (True, words == "No layer differs"), str(found)


@pytest.mark.parametrize(
    ("make", "data", "cause"),
    [
        (
            lambda t, p: (t.BatchNorm1d(4), p.BatchNorm1D(4, use_global_stats=False)),
            X,
            "batch statistics False vs True",
        ),
        (lambda t, p: (t.Embedding(9, 6, max_norm=0.5), p.Embedding(9, 6)), np.arange(9), "max norm 0.5 vs 0"),
        (lambda t, p: (t.ReLU(), p.ReLU6()), X / 100, "relu vs relu6"),
        (
            lambda t, p: (
                t.TransformerEncoderLayer(4, 2, 8, batch_first=True),
                p.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
            ),
            X[:20].reshape(4, 5, 4),
            "activation relu vs gelu",
        ),
    ],
)
def test_a_setting_is_named_and_what_a_layer_writes_to_its_weights_is_undone(make, data, cause):
    nets = [nn.Sequential(layer) for nn, layer in zip((torch.nn, paddle.nn), make(torch.nn, paddle.nn), strict=True)]
    isoeval.copy_weights(*nets)
    before = isoeval.fingerprint([dict(net.state_dict()) for net in nets])
    assert [finding.causes[0] for finding in locate(*nets, data).findings] == [cause]
    assert isoeval.fingerprint([dict(net.state_dict()) for net in nets]) == before


def leaky(framework, slope, width=8):
    nn = nn_of(framework)

    class Net(nn.Module if framework == "torch" else nn.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = nn.Linear(8, width), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            return self.d(self.c(self.b(nn.functional.leaky_relu(self.a(x), slope))))

    return Net()


@pytest.mark.parametrize("slope", [0.01, 0.04, 0.09])
def test_a_fault_between_layers_is_named_where_it_starts_though_its_error_shrinks(framework, slope):
    for seed in range(4):
        torch.manual_seed(seed)
        original, port = leaky("torch", 0.1), leaky(framework, slope)
        isoeval.copy_weights(original, port)
        (finding,) = locate(original, port, np.random.default_rng(0).normal(size=(8, 8)).astype("float32")).findings
        assert finding.causes[1].startswith("it gives 'b' ")
        assert finding.error > finding.tolerance


def test_assert_same_says_where_a_port_that_crashes_goes_wrong(framework):
    with pytest.raises((RuntimeError, ValueError)) as raised:
        isoeval.assert_same(leaky("torch", 0.1), leaky(framework, 0.1, width=6), data=np.ones((4, 8), "float32"))
    assert raised.value.__notes__[-1].splitlines()[1].startswith("a  ")


def test_assert_same_finds_the_layer_on_data_with_an_index_and_with_preprocess():
    import torch

    one, other = (torch.nn.Sequential(torch.nn.Identity(), torch.nn.Hardtanh(0, top)) for top in (1e9, 900))
    data = {"index": np.arange(300)[::-1] + 1000, "text": ["a"] * 299 + ["a" * 1000], "label": ["yes"] * 300}

    def lengths(texts):
        return np.float32([[len(text)] for text in texts])

    with pytest.raises(isoeval.MismatchError, match="Layer by layer: DIFFERENT"):
        isoeval.assert_same(one, other, data=data, preprocess=lengths, classes=["no", "yes"])
    assert isoeval.locate(one, one, data, preprocess=lengths, limit=9).samples == 9


@pytest.mark.parametrize(("room", "size"), [(2**30, 8), (400, 2), (0, 1)])
def test_batches_shrink_until_their_tensors_fit(monkeypatch, room, size):
    monkeypatch.setattr(import_module("isoeval.recording.batches"), "HOST_BYTES", room)
    port = classifier("torch")
    port[3].bias.data += 1
    sizes = []
    port[3].register_forward_hook(lambda layer, args, output: sizes.append(len(output)))
    assert (named(locate(classifier("torch"), port, X)), sizes[-1]) == (["3"], size)
