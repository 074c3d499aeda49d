"""The models as they really run decide whether `locate` passes."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import isoeval
from isoeval import compare, locate

X = np.random.default_rng(0).standard_normal((40, 8), "float32")
IDS = np.random.default_rng(0).integers(40, size=(3, 7))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def named(found):
    return [finding.layer for finding in found.findings]


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), act()) for act in (nn.Tanh, nn.ReLU, nn.Tanh)))


def miscompiling(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.relu):
        node.target, node.kwargs = torch.abs, {}
    graph.recompile()
    return graph.forward


def one_block(model):
    model[1] = torch.compile(model[1], backend=miscompiling)
    return model


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: torch.compile(model, backend=miscompiling),
        lambda model: isoeval.load_model(model, mode="compiled", options={"backend": miscompiling}),
        one_block,
    ],
)
def test_a_miscompiled_model_has_its_smallest_faulty_module_named(compiled):
    torch.compiler.reset()
    found = locate(blocks(), compiled(blocks()), X)
    assert (named(found), "compiled alone" in str(found), found.output_error > 0.01) == (["1.1"], True, True)


def scaling(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.relu):
        node.target, node.kwargs = lambda x: 1.01 * x.relu(), {}
    graph.recompile()
    return graph.forward


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("backend", "expected"), [("eager", []), (scaling, ["1.1"])])
def test_compiled_code_of_low_precision_is_checked_in_float32(is_loaded, backend, expected):
    torch.compiler.reset()
    model, data = blocks().bfloat16(), torch.tensor(X).bfloat16()
    if is_loaded:
        compiled = isoeval.load_model(model, mode="compiled", options={"backend": backend})
    else:
        compiled = torch.compile(model, backend=backend)
    assert compare(blocks().bfloat16(), compiled, data=data).float32.passed == (not expected)
    assert named(locate(blocks().bfloat16(), compiled, data)) == expected
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_rightly_compiled_model_passes():
    assert locate(blocks(), torch.compile(blocks(), backend="eager"), X)


def test_a_fault_that_one_late_sample_shows_is_found():
    data, clipped = np.tile(X, (10, 1)), blocks()
    data[391] *= 1000
    clipped[0][0].register_forward_pre_hook(lambda layer, args: args[0].clamp(-50, 50))
    found = locate(blocks(), clipped, data)
    assert (named(found), found.samples) == (["0"], 400)
    assert locate(blocks(), clipped, data, samples=300)
    assert named(locate(blocks(), clipped, iter(np.split(data, 20)), batch_axis=0)) == ["0"]


class Wrapped(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(self.layers, x)


def test_a_difference_that_does_not_reach_the_outputs_is_no_finding():
    def unused(layers, x):
        layers["probe"](x)
        return x.tanh()

    def normalised(layers, x):
        return nn.functional.normalize(layers["probe"](x))

    same, doubled = Wrapped(lambda _, x: x + 0), Wrapped(lambda _, x: 1.01 * x)
    assert locate(Wrapped(unused, probe=same), Wrapped(unused, probe=doubled), X)
    assert locate(Wrapped(normalised, probe=same), Wrapped(normalised, probe=doubled), X)


def test_a_small_difference_that_does_reach_them_is_one():
    def damped(layers, x):
        return x + 1e-3 * layers["probe"](x)

    pair = [Wrapped(damped, probe=Wrapped(lambda _, x, factor=factor: factor * x.sin())) for factor in (1.0, 1.1)]
    assert (compare(*pair, data=X).passed, named(locate(*pair, X))) == (True, ["layers.probe"])


@pytest.mark.parametrize("fields", ["a", ["outputs/a"], {"outputs/b": None}])
def test_fields_are_named_as_in_compare(fields):
    one, other = (Wrapped(lambda _, x, k=k: {"a": x + 1, "b": k * x}) for k in (1, 2))
    assert (locate(one, other, X).passed, locate(one, other, X, fields=fields).passed) == (False, True)


def test_two_outputs_of_one_name_are_refused():
    model = Wrapped(lambda _, x: {"a.b": x, "a": {"b": -x}})
    with pytest.raises(isoeval.ModelError, match=r"both called 'a\.b'"):
        locate(model, model, X)


def test_a_number_for_the_whole_batch_and_an_output_without_rows_are_compared():
    for form in (lambda x, k: (x, k * x.square().mean()), lambda x, k: k * x.reshape(-1, 2)):
        one, other = (Wrapped(lambda _, x, k=k, form=form: form(x, k)) for k in (1.0, 2.0))
        assert (locate(one, copy.deepcopy(one), X).passed, named(locate(one, other, X))) == (True, [""])


@pytest.mark.parametrize("by_name", [0, 1, 2])
def test_an_exported_module_takes_its_inputs_as_it_was_exported(by_name):
    class Sum(nn.Linear):
        def forward(self, x, y):
            return super().forward(x) - y

    model, data = Sum(8, 8), {"x": torch.tensor(X[:4]), "y": torch.tensor(X[4:8])}
    items = list(data.items())
    program = torch.export.export(model, tuple(v for _, v in items[: 2 - by_name]), dict(items[2 - by_name :]))
    assert compare(model, program.module(), data=data)
    assert locate(model, program.module(), data)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))


def decoder(lengths, model=None):
    def decode(layers, ids):
        cache = transformers.DynamicCache()
        return torch.cat([layers["lm"](part, cache=cache).logits for part in ids.split(lengths, 1)], 1)

    return Wrapped(decode, lm=model or llama())


@pytest.mark.parametrize(("ours", "theirs"), [([7], [1] * 7), ([7], [4, 1, 1, 1]), ([1] * 7, [7]), ([4, 3], [5, 1, 1])])
def test_decoding_in_steps_pairs_with_a_full_pass(ours, theirs):
    found = locate(decoder(ours), decoder(theirs), IDS)
    assert (found.passed, max(layer.error or 0 for layer in found.layers) < 1e-5) == (True, True), found
    faulty = llama()
    faulty.model.layers[1].mlp.act_fn = nn.Tanh()
    assert named(locate(decoder(ours), decoder(theirs, faulty), IDS)) == ["layers.lm.model.layers.1.mlp.act_fn"]


def test_wrong_positions_in_decoding_are_blamed_on_the_code_that_passes_them():
    def decode(layers, ids):
        cache, places = transformers.DynamicCache(), torch.tensor([[0, 1, 2, 3, 5, 6, 7]])
        steps = zip(ids.split([4, 1, 1, 1], 1), places.split([4, 1, 1, 1], 1), strict=True)
        return torch.cat([layers["lm"](part, position_ids=at, cache=cache).logits for part, at in steps], 1)

    found = locate(decoder([7]), Wrapped(decode, lm=llama()), IDS)
    assert (found.first, "raises" in str(found)) == ("layers.lm.model", False), found


def test_a_returned_cache_is_an_output_where_both_return_one():
    def swap(module, args, output):
        output.cache.layers[1].values = output.cache.layers[1].values.flip(1)

    faulty, without, data = llama(), llama(), {"input_ids": IDS}
    faulty.register_forward_hook(swap)
    without.config.use_cache = False
    result = compare(llama(), faulty, data=data)
    assert [name for name, field in result.fields.items() if not field.passed] == ["outputs/cache.layers.1.values"]
    assert "'cache.layers.1.values' is not the same" in str(locate(llama(), faulty, data))
    assert compare(llama(), without, data=data)
    assert locate(without, llama(), data)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.b(self.a(x))


@pytest.mark.parametrize("prefix", ["", "wrapped."])
@pytest.mark.parametrize(("scale", "expected"), [(2, []), (1, ["down"]), (0, ["down"])])
def test_a_merged_adapter_pairs_with_the_layer_that_it_became(prefix, scale, expected):
    torch.manual_seed(0)
    adapted, merged = nn.Sequential(OrderedDict(up=Adapted(), act=nn.Tanh(), down=Adapted())), OrderedDict()
    for name, layer in adapted.named_children():
        merged[name] = copy.deepcopy(getattr(layer, "base", layer))
        if name != "act":
            merged[name].weight.data += (scale if name == "down" else 2) * layer.b.weight.data @ layer.a.weight.data
    reference = nn.Sequential(OrderedDict(wrapped=adapted)) if prefix else adapted
    assert named(locate(reference, nn.Sequential(merged), X)) == [prefix + name for name in expected]


def test_a_stated_pair_holds_also_where_its_paths_are_equal():
    reference = nn.Sequential(nn.Linear(8, 8))
    found = locate(reference, nn.Sequential(nn.Tanh(), copy.deepcopy(reference[0])), X, pairs={"0": "0"})
    assert ("0", "0") in [(layer.layer, layer.candidate_layer) for layer in found.layers]
