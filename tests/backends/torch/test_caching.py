from contextlib import contextmanager

import pytest
import torch
from torch import nn

import isoeval
from isoeval_torch.caching import TorchCaching, _device_samples

caching = TorchCaching()


def settings(module):
    return caching.settings_of(module, {name: v for name, v in vars(module).items() if name not in caching.containers})


def test_the_containers_hold_parameters_buffers_and_layers():
    module = nn.Linear(2, 2, bias=False)
    module.register_buffer("table", torch.ones(1))
    module.inner = nn.ReLU()
    first, *others = (list(vars(module)[name]) for name in caching.containers)
    assert (first[0], sorted(others)) == ("weight", [["inner"], ["table"]])


def test_bookkeeping_is_no_setting_and_a_users_attribute_is():
    plain, used = nn.ReLU(), nn.ReLU()
    used.compile(backend="eager")
    used.register_state_dict_pre_hook(print)
    used.register_buffer("table", torch.ones(1), persistent=False)
    used._output_capturing_hooks_installed = True
    assert settings(used) == settings(plain)
    used.meta = 1
    assert settings(used) == {**settings(plain), "meta": 1}


def test_two_exports_of_a_model_share_results():
    net, x, store = nn.Sequential(nn.Linear(2, 3)).eval(), torch.ones(1, 2), isoeval.MemoryCache()
    for hits in (0, 1):
        exported = torch.export.export(net, (x,)).module()
        exported(x)  # Its first call changes its state.
        assert not any(map(caching.is_training, exported.modules()))
        with isoeval.cache_module(exported, store) as handle, torch.no_grad():
            assert torch.equal(exported(x), net(x))
        assert (handle.stats.hits, handle.stats.bypasses) == (hits, 0)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_frozen_script_has_no_mode():
    assert caching.is_training(torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval()))) is False


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_hook_that_only_derives_a_weight_need_not_run():
    layer = nn.utils.weight_norm(nn.Linear(2, 2))
    assert not caching.is_observed(layer)
    layer.register_forward_pre_hook(print)
    assert sum(map(len, caching.hooks_of(layer))) == 2
    assert caching.is_observed(layer)


def test_the_hooks_of_transformers_matter_only_while_it_collects():
    from transformers.utils import output_capturing

    layer = nn.Linear(2, 2)
    output_capturing.install_output_capuring_hook(layer, "hidden_states", 0)
    assert (caching.is_observed(layer), caching.obstacle()) == (False, None)
    token = output_capturing._active_collector.set({"hidden_states": []})
    try:
        assert "collecting" in caching.obstacle()
    finally:
        output_capturing._active_collector.reset(token)


@pytest.mark.parametrize(
    ("context", "word"),
    [
        (torch.overrides.BaseTorchFunctionMode, "function mode"),
        (torch.autograd.forward_ad.dual_level, "forward-mode"),
        (lambda: nn.modules.module.register_module_forward_hook(print), "all modules"),
    ],
)
def test_what_changes_a_call_is_an_obstacle(context, word):
    with context():
        assert word in caching.obstacle()
    assert caching.obstacle() is None


@pytest.mark.parametrize(
    ("run", "word"),
    [
        (lambda function: torch.vmap(function)(torch.ones(2)), "torch.func"),
        (torch.fx.symbolic_trace, "traced"),
        (lambda function: torch.jit.trace(function, torch.ones(2), check_trace=False), "traced"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_transform_is_an_obstacle(run, word):
    seen = []
    run(lambda x: seen.append(caching.obstacle()) or x + 1)
    assert word in seen[0]


def test_a_default_device_is_no_obstacle():
    with torch.device("cpu"):
        assert caching.obstacle() is None


def test_a_result_holds_a_gradient_only_if_it_retains_one():
    result = torch.ones(2, requires_grad=True) * 2
    result.retain_grad()
    (3 * result).sum().backward()
    assert caching.gradient_of(result).tolist() == [3, 3]


@contextmanager
def noticed(holds):
    assert holds()
    yield
    assert not holds()


def test_a_tensor_without_a_version_is_watched_by_its_values():
    with torch.inference_mode():
        tensor = torch.ones(4)
        with noticed(caching.watch([tensor])):
            tensor += 1


@pytest.mark.parametrize("shape", [(), (3,), (16, 16), (300, 40)])
def test_the_samples_for_a_device_show_a_change_in_any_part(shape):
    tensor = torch.zeros(shape)
    read = _device_samples([torch.ones(0), torch.ones(3, dtype=torch.int8), tensor.t()])
    flat = tensor.view(-1)
    for part in flat.chunk(2) if len(flat) > 256 else flat.split(1):
        before = read()
        assert read() == before
        part += 1
        assert read() != before


def test_the_samples_for_a_device_keep_every_bit_beside_a_narrower_dtype():
    steps = torch.tensor([2**40])
    read = _device_samples([torch.ones(1).half(), steps])
    before = read()
    steps += 1
    assert read() != before
