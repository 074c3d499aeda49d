import copy
import inspect
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import isoeval
from isoeval import DataError, DiskCache, IsoevalWarning, MemoryCache, ModelError, cache_module
from tests.cache.nets import Features, Pair, batch, counts, forget_gradient, frozen, hook, host, module
from tests.support import classifier, nn_of, run_python


def test_a_b_a_b_is_two_computations_and_changing_a_result_changes_no_hit(framework):
    def forward(self, x, scale=1):
        self.calls += 1
        return self.fc(x) * scale

    net = module(framework, forward, calls=0)
    expected = [host(net(batch(framework, [row]))).tolist() for row in (0, 1)] * 3
    handle = cache_module(net)
    for step, rows in enumerate(expected):
        x = batch(framework, [step % 2])
        result = net(x) if step < 3 else net(scale=1, x=x)
        assert host(result).tolist() == rows
        host(result)[...] += 10
    assert (net.calls, counts(handle)) == (4, (4, 2, 0))


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("make", [lambda _: None, DiskCache])
def test_a_hit_has_the_type_of_the_result(framework, make, per_sample, tmp_path):
    net = module(framework, lambda self, x: Pair(Features(self.fc(x)), {"x": [x]}))
    handle = cache_module(net, make(tmp_path), per_sample=per_sample)
    first, second = (net(batch(framework, [0])) for _ in range(2))
    assert (type(second), type(second.first), counts(handle)) == (Pair, Features, (1, 1, 0))
    assert isoeval.fingerprint(first) == isoeval.fingerprint(second)


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_hugging_face_model_hits_and_its_config_counts(per_sample, tmp_path):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    net, ids = frozen(BertModel(config)), torch.tensor([[1, 2, 3]])
    handle = cache_module(net, DiskCache(tmp_path), per_sample=per_sample)
    first, second = net(ids), net(input_ids=ids)
    assert (type(second), counts(handle)) == (type(first), (1, 1, 0))
    assert torch.equal(second.pooler_output, first["pooler_output"])
    net.config.return_dict = False
    assert isinstance(net(ids), tuple)


def test_a_frozen_encoder_in_a_training_loop_is_cached_and_the_heads_gradients_are_unchanged(framework):
    encoder, head, gradients = frozen(classifier(framework)), nn_of(framework).Linear(3, 1), []
    model = nn_of(framework).Sequential(encoder, head)
    handle = cache_module(encoder)
    for step in range(3):
        if step == 2:
            handle.remove()
        model(batch(framework, [0, 1])).sum().backward()
        gradients.append(host(head.weight.grad).tolist())
        forget_gradient(head.weight)
    assert (gradients, counts(handle)) == ([gradients[0]] * 3, (1, 1, 0))


def test_gradients_flow_to_an_input_and_hooks_fire(framework):
    net, x, fired = module(framework, lambda self, x, extra=None: self.fc(x)), batch(framework, [0]), []
    handle = cache_module(net)
    hook(net, lambda *_: fired.append("own"))
    net(x), net(x), net(x, object())
    inner = hook(net.fc, lambda *_: fired.append("inner"))
    net(x)
    inner.remove()
    x.requires_grad = True
    net(x).sum().backward()
    assert (fired.count("own"), fired.count("inner"), x.grad is None, counts(handle)) == (5, 1, False, (1, 1, 3))


def stepping(self, x):
    self.step += 1
    return x * self.step


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (stepping, "it changes 'step' as it runs"),
        (lambda self, x: x + self.fc.bias.add_(x[0]), "it changes its state as it runs"),
        (lambda self, x: x.add_(x), "it changes its arguments in place"),
        (lambda self, x: x.clone().uniform_(), "it draws random numbers"),
        (lambda self, x: (x, object()), "its result cannot be kept"),
    ],
)
def test_what_a_hit_could_not_stand_in_for_is_computed_and_said_once(framework, forward, reason):
    net = module(framework, forward, step=0)
    handle = cache_module(net)
    with pytest.warns(IsoevalWarning, match=reason) as caught:
        [net(batch(framework, [0])) for _ in range(6)]
    assert (len(caught), counts(handle)) == (1, (0, 0, 6))


def test_a_submodule_in_training_mode_is_named(framework):
    net = frozen(classifier(framework))
    net[2].train()
    cache_module(net)
    with pytest.warns(IsoevalWarning, match="its submodule '2' is in training mode"):
        [net(batch(framework, [0])) for _ in range(3)]


def adapted(self, x):
    for layer in self.stack:
        x = layer(x)
    return self.fc(x) * self.options["scale"] + self.table + sum(self.adapters[name](x) for name in self.active)


CHANGES = {
    "a replaced submodule": lambda net, nn: setattr(net, "fc", frozen(nn.Linear(4, 4))),
    "an added submodule": lambda net, nn: net.stack.append(frozen(nn.Tanh())),
    "a layer's setting": lambda net, nn: vars(net.stack[0]).update(eps=1.0, _epsilon=1.0),
    "running statistics": lambda net, nn: means(net).fill(3),
    "an adapter switched in place": lambda net, nn: net.active.__setitem__(0, "b"),
    "an adapter added": lambda net, nn: setattr(net, "active", ["a", "b"]),
    "an option in a dict": lambda net, nn: net.options.update(scale=3),
    "a plain tensor attribute": lambda net, nn: host(net.table).fill(5),
    "a weight transposed as a view": lambda net, nn: setattr(net.fc.weight, "data", net.fc.weight.data.T),
    "a patched class": lambda net, nn: setattr(type(net), "forward", lambda self, x: x),
    "a patched layer": lambda net, nn: setattr(net.fc, "forward", lambda x: x),
}


def means(net):
    return host(next(tensor for name, tensor in net.stack[0].state_dict().items() if name.endswith("mean")))


@pytest.mark.parametrize("change", CHANGES)
def test_sampling_notices(framework, change):
    nn, x = nn_of(framework), batch(framework, [0, 1])
    adapters = getattr(nn, "ModuleDict", None) or nn.LayerDict
    net = module(
        framework,
        adapted,
        stack=nn.Sequential((getattr(nn, "BatchNorm1d", None) or nn.BatchNorm1D)(4)),
        adapters=adapters({name: nn.Linear(4, 4) for name in "ab"}),
        active=["a"],
        options={"scale": 1},
        table=batch(framework, [7]),
    )
    with cache_module(net) as handle:
        before = [host(net(x)).tolist() for _ in range(2)]
        CHANGES[change](net, nn)
        after = host(net(x)).tolist()
    assert before[1] != after == host(net(x)).tolist()
    assert counts(handle) == (1, 2, 0)


def hidden_change(framework):
    """Return a module, and a function that changes one element that no sample covers and no version counts."""
    net = module(framework, lambda self, x: self.big(self.fc(x)), big=nn_of(framework).Linear(4, 5000))
    return net, lambda: host(net.big.bias)[4999:].fill(9)


def test_full_verification_notices_one_element(framework):
    net, change = hidden_change(framework)
    cache_module(net, verify="full")
    before = host(net(batch(framework, [0])))
    change()
    assert host(net(batch(framework, [0])))[0, -1] > before[0, -1] + 5


def test_a_change_that_sampling_misses_does_not_reach_the_disk_under_the_old_key(framework, tmp_path):
    net, change = hidden_change(framework)
    twin, x = copy.deepcopy(net), batch(framework, [1])
    expected = host(twin(x)).tolist()
    cache_module(net, DiskCache(tmp_path))
    net(batch(framework, [0]))
    change()
    net(x)
    handle = cache_module(twin, DiskCache(tmp_path))
    twin(batch(framework, [0]))
    assert (host(twin(x)).tolist(), counts(handle)) == (expected, (1, 1, 0))


def test_a_later_process_hits_on_the_disk(framework, tmp_path):
    code = f"""
        import sys, isoeval
        from tests.cache.nets import batch, frozen
        from tests.support import classifier
        nets = [frozen(classifier({framework!r})) for _ in range(int(sys.argv[2]))]  # Paddle numbers its layers.
        handle = isoeval.cache_module(nets[-1], isoeval.DiskCache(sys.argv[1]), algorithm="sha256")
        print(isoeval.fingerprint(nets[-1](batch({framework!r}, [0]))), handle.stats.hits)
    """
    first, second = (run_python(code, tmp_path, count).stdout.split() for count in (1, 2))
    assert (first[0], first[1], second[1]) == (second[0], "0", "1")


def test_the_module_looks_as_before_and_its_copies_are_uncached(framework):
    net, x = frozen(classifier(framework)), batch(framework, [0])
    before = type(net), inspect.signature(net.forward), list(net.state_dict()), repr(net)
    attributes = set(vars(net))
    cache_module(net)
    handle = cache_module(net)
    net(x)
    assert (type(net), inspect.signature(net.forward), list(net.state_dict()), repr(net)) == before
    assert b"isoeval" not in pickle.dumps(net)
    copies = [copy.copy(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    for copied in copies:
        assert (set(vars(copied)), host(copied(x)).tolist()) == (attributes, host(copies[0](x)).tolist())
    if framework == "torch":
        assert "forward" not in vars(net._replicate_for_data_parallel())
    handle.remove()
    net(x)
    assert (set(vars(net)), counts(handle)) == (attributes, (0, 1, 0))


def test_a_class_that_copies_its_own_attributes_still_gives_an_uncached_copy():
    net, x = frozen(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4, bias=False))), torch.ones(4)
    cache_module(net)
    result, copied = net(x), copy.deepcopy(net)
    copied.parametrizations.weight.original0.zero_()
    assert (copied(x).tolist(), net(x).tolist()) == ([0] * 4, result.tolist())


def test_a_cached_module_within_a_cached_module(framework):
    net, x = frozen(classifier(framework)), batch(framework, [0])
    inner, outer = cache_module(net[0]), cache_module(net)
    net(x), net(x), net[0](x)
    assert (counts(inner), counts(outer)) == ((1, 1, 0), (1, 1, 0))


def test_weights_that_cannot_be_seen_are_never_cached():
    net = module("torch", lambda self, x: self.fc(x), fc=torch.jit.script(torch.nn.Linear(4, 4)))
    handle = cache_module(net)
    net(torch.ones(4))
    net.fc.weight.zero_()
    assert (net(torch.ones(4)).tolist(), handle.stats.hits) == (net.fc.bias.tolist(), 0)


def test_a_result_from_inference_mode_can_be_trained_on():
    net, weight = frozen(torch.nn.Linear(4, 4)), torch.ones(4, requires_grad=True)
    handle = cache_module(net)
    with torch.inference_mode():
        expected = net(torch.ones(4))
    (net(torch.ones(4)) * weight).sum().backward()
    assert (weight.grad.tolist(), counts(handle)) == (expected.tolist(), (1, 1, 0))


def test_clear_forgets_only_this_module(framework):
    store, x = MemoryCache(), batch(framework, [0])
    nets = [frozen(nn_of(framework).Linear(4, 4)) for _ in range(2)]
    handles = [cache_module(net, store) for net in nets]
    [net(x) for net in nets]
    handles[0].clear()
    [net(x) for net in nets]
    assert [counts(handle) for handle in handles] == [(0, 2, 0), (1, 1, 0)]


def test_bad_arguments_are_named():
    net = torch.nn.ReLU()
    with pytest.raises(ModelError, match="live module"):
        cache_module("model.py:net")
    for options in ({"verify": "none"}, {"algorithm": "md5"}, {"cache": "folder"}, {"cache": MemoryCache(weak=True)}):
        with pytest.raises(DataError, match="|".join([*options, "weak"])):
            cache_module(net, **options)
    assert "forward" not in vars(net)


def per_sample_net(framework, verify="full"):
    sizes = []

    def forward(self, x, mask=None, table=None, names=None):
        sizes.append(len(x))
        return self.fc(x) * (1 if mask is None else mask) + (0 if table is None else table.sum())

    net = module(framework, forward)
    return net, copy.deepcopy(net), cache_module(net, per_sample=True, verify=verify), sizes


@pytest.mark.parametrize(
    ("verify", "computed"), [("sampled", [3, 1, 1, 2]), ("full", [3, 1, 1, 1, 2, 1, 1, 2])], ids=["sampled", "full"]
)
def test_only_the_missing_rows_are_computed_as_one_batch_and_checked(framework, verify, computed):
    net, twin, handle, sizes = per_sample_net(framework, verify)
    calls = [(batch(framework, rows), batch(framework, rows) * 2) for rows in ([0, 1, 2], [4, 1, 4, 3], [3, 0], [2])]
    results = [host(net(x, mask=mask)) for x, mask in calls]
    assert (sizes, counts(handle)) == (computed, (5, 5, 0))
    for result, call in zip(results, calls, strict=True):
        np.testing.assert_allclose(result, host(twin(*call)), atol=1e-6)


def test_an_argument_for_the_whole_batch_is_never_cut(framework):
    net, twin, _, _ = per_sample_net(framework)
    for rows in ([0, 1, 2], [0, 5], [5, 0, 6]):
        arguments = {"x": batch(framework, rows), "table": batch(framework, [8, 9])}
        np.testing.assert_allclose(host(net(**arguments)), host(twin(**arguments)), atol=1e-6)
    net, _, _, sizes = per_sample_net(framework)
    net(batch(framework, [0, 1]), names=["a", "b"]), net(batch(framework, [0, 2]), names=["a", "b"])
    assert sizes == [2, 2]


def test_a_result_without_rows_is_computed_whole(framework):
    net = module(framework, lambda self, x: x.sum())
    cache_module(net, per_sample=True)
    x = batch(framework, [0, 0, 1])
    with pytest.warns(IsoevalWarning, match="a row for each sample"):
        assert [net(x).item() for _ in range(3)] == [x.sum().item()] * 3


def test_threads_with_overlapping_batches_compute_each_row_once(framework):
    net, twin, _, sizes = per_sample_net(framework, "sampled")
    batches = [batch(framework, np.random.default_rng(seed).permutation(12)[:6]) for seed in range(40)]
    net(batches[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(net, batches, timeout=60))
    assert sum(sizes) == 12 + 2
    np.testing.assert_allclose(host(results), [host(twin(x)) for x in batches], atol=1e-6)


@pytest.mark.parametrize(("layers", "calls"), [(1, [[0], [0, 1]]), (2, [[0, 1], [1, 0]])])
def test_a_recurrent_state_is_not_taken_for_rows(layers, calls):
    net, x = frozen(torch.nn.GRU(4, 4, layers, batch_first=True)), torch.rand(2, 5, 4)
    expected = [net(x[rows])[1].tolist() for rows in calls]
    cache_module(net, per_sample=True)
    with pytest.warns(IsoevalWarning, match="cached by whole calls"):
        assert [net(x[rows])[1].tolist() for rows in calls] == expected


def test_a_mask_that_happens_to_be_as_long_as_the_batch():
    net, x = frozen(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), torch.rand(6, 4, 8)
    mask = torch.ones(4, 4, dtype=torch.bool).triu(1)
    expected = net(x[2:], mask)
    cache_module(net, per_sample=True)
    with pytest.warns(IsoevalWarning, match="part of a batch fails"):
        results = [net(x[rows], mask) for rows in ([2, 3, 4, 5], [2, 3, 0, 1])]
    assert torch.equal(results[1][0], expected[0])


def llama():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return frozen(LlamaModel(LlamaConfig(vocab_size=9, use_cache=False, output_hidden_states=True, **sizes)))


def paddle_lstm():
    return frozen(nn_of("paddle").LSTM(4, 3, 2))


KINDS = {
    "llama with hidden states": (llama, lambda: torch.tensor([[1, 2]])),
    "paddle's LSTM": (paddle_lstm, lambda: batch("paddle", [0, 1])[None]),
    "exported": (
        lambda: torch.export.export(frozen(classifier("torch")), (torch.ones(1, 4),)).module(),
        lambda: torch.ones(1, 4),
    ),
    "pruned": (
        lambda: frozen(torch.nn.Sequential(prune.l1_unstructured(torch.nn.Linear(4, 4), "weight", 0.5))),
        lambda: torch.ones(1, 4),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_these_kinds_of_module_hit(kind):
    net, x = (make() for make in KINDS[kind])
    expected = isoeval.fingerprint(net(x))
    handle = cache_module(net)
    assert ({isoeval.fingerprint(net(x)) for _ in range(3)}, counts(handle)) == ({expected}, (2, 1, 0))


def test_a_model_that_collects_hidden_states_still_gets_those_of_a_cached_part():
    net, ids = llama(), torch.tensor([[1, 2]])
    expected = isoeval.fingerprint(net(ids))
    cache_module(net.layers[0].mlp)
    assert isoeval.fingerprint(net(ids)) == isoeval.fingerprint(net(ids)) == expected


def test_scripted_modules_bypass():
    linear, x = frozen(torch.nn.Linear(2, 2)), torch.ones(2)
    for net in (torch.jit.trace(linear, x), torch.jit.freeze(torch.jit.script(linear))):
        with cache_module(net) as handle:
            assert net(x).tolist() == linear(x).tolist()
        assert (net(x).tolist(), counts(handle)) == (linear(x).tolist(), (0, 0, 1))


def test_a_python_module_of_the_users_counts_wherever_it_is_held():
    settings = ModuleType("settings")
    settings.SCALE = 2
    net = module("torch", lambda self, x: x * self.settings.SCALE, settings=settings)
    cache_module(net)
    net(torch.ones(1))
    settings.SCALE = 5
    assert net(torch.ones(1)).item() == 5


DEPENDENT = {
    "a mean": lambda self, x: x - x.mean(0),
    "a scan": lambda self, x: x.cumsum(0),
    "a scan backwards": lambda self, x: x.flip([0]).cumsum(0).flip([0]),
    "a maximum": lambda self, x: x / x.max(),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_rows_that_depend_on_each_other_are_cached_by_whole_calls(framework, kind):
    net = module(framework, DEPENDENT[kind])
    calls = [batch(framework, rows) for rows in ([0], [1], [0, 0], [0, 1, 2], [2, 0], [2, 0])]
    expected = [host(net(x)).tolist() for x in calls]
    handle = cache_module(net, per_sample=True)
    with pytest.warns(IsoevalWarning, match="depends on the other rows") as caught:
        assert [host(net(x)).tolist() for x in calls] == expected
    assert (len(caught), handle.stats.hits > 0) == (1, True)


@pytest.mark.filterwarnings("ignore:No call of")
@pytest.mark.parametrize("warm", [False, True])
def test_a_few_values_written_into_a_large_buffer_are_seen(framework, warm):
    def forward(self, x, position):
        host(self.keys)[position] = host(x)[0]  # No version counter sees this.
        return self.keys[: position + 1].sum()

    def generate(tokens):
        return [
            net(isoeval.convert(np.float32([token]), framework), place).item() for place, token in enumerate(tokens)
        ]

    net = module(framework, forward, keys=isoeval.convert(np.zeros(2**15, "float32"), framework))
    generate([1, 2, 3] if warm else [])
    cache_module(net)
    assert [generate([1, 2, 3]), generate([1, 20, 3])] == [[1, 3, 6], [1, 21, 24]]


def test_a_function_mode_gets_the_call_and_a_default_device_is_in_the_key():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * 2 if func is torch.tanh else func(*args, **(kwargs or {}))

    net, x = module("torch", lambda self, x: (torch.tanh(x), str(torch.empty(1).device))), torch.ones(1)
    handle = cache_module(net)
    plain = net(x)[0]
    with Doubling():
        assert net(x)[0] == 2 * plain
    with torch.device("cpu"):
        assert (net(x)[1], counts(handle)) == ("cpu", (1, 1, 1))
    with torch.device("meta"):
        assert net(x)[1] == "meta"


def test_a_dtype_among_the_attributes_counts(framework):
    dtypes = __import__(framework).float16, __import__(framework).float64
    net = module(framework, lambda self, x: x.to(self.target), target=None)
    cache_module(net)
    for net.target in dtypes:
        assert net(batch(framework, [0])).dtype == net.target


def test_a_private_name_that_the_framework_has_lost_makes_calls_bypass(monkeypatch):
    net = frozen(torch.nn.Linear(4, 4))
    handle = cache_module(net)
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    with pytest.warns(IsoevalWarning, match="cannot read this version of the framework.*_current_level"):
        [net(torch.ones(4)) for _ in range(3)]
    assert counts(handle) == (0, 0, 3)


@pytest.mark.parametrize("library", [random, np.random])
def test_a_draw_from_pythons_or_numpys_generator_is_not_cached(library):
    net = module("torch", lambda self, x: x + library.random())
    cache_module(net)
    assert net(torch.ones(1)) != net(torch.ones(1))


def test_another_kind_of_call_is_checked_for_independent_rows_again(framework):
    def forward(self, x, centred=False):
        return x - x.mean(0) if centred else self.fc(x)

    for calls in (
        [(batch(framework, rows), True) for rows in ([0, 1], [0, 2])],
        [(batch(framework, [n])[0],) for n in (0, 1)],
    ):
        net = module(framework, forward)
        expected = [host(net(*call)).tolist() for call in calls]
        cache_module(net, per_sample=True)
        net(batch(framework, [0, 1]))
        with pytest.warns(IsoevalWarning, match="cached by whole calls"):
            assert [host(net(*call)).tolist() for call in calls] == expected


def test_an_attribute_of_a_weight_counts_and_a_finfo_is_understood(framework):
    limits = __import__(framework).finfo(__import__(framework).float32)
    net = module(framework, lambda self, x: x * self.fc.weight.factor + self.limits.tiny, limits=limits)
    handle, x = cache_module(net), batch(framework, [0])
    assert [host(net(x)).tolist() for net.fc.weight.factor in (1, 2, 1)] == [(host(x) * n).tolist() for n in (1, 2, 1)]
    assert counts(handle) == (1, 2, 0)
