import pytest

import isoeval
from isoeval_paddle.caching import PaddleCaching
from isoeval_paddle.framework import paddle

nn, caching = paddle.nn, PaddleCaching()


def settings(module):
    return caching.settings_of(module, {name: v for name, v in vars(module).items() if name not in caching.containers})


def test_the_containers_hold_parameters_buffers_and_layers():
    module = nn.Linear(2, 2, bias_attr=False)
    module.register_buffer("table", paddle.ones([1]))
    module.inner = nn.ReLU()
    first, *others = (list(vars(module)[name]) for name in caching.containers)
    assert (first[0], sorted(others)) == ("weight", [["inner"], ["table"]])


def test_a_batch_norm_has_the_same_settings_after_its_first_call_and_others_for_another_layout():
    norm = nn.BatchNorm1D(2)
    before = settings(norm)
    norm(paddle.ones([3, 2]))
    assert settings(norm) == before != settings(nn.BatchNorm1D(2, data_format="NLC"))


def test_the_layout_of_another_layer_is_kept_as_it_is():
    assert settings(nn.Conv2D(1, 1, 1, data_format="NHWC"))["_data_format"] == "NHWC"


def test_a_hook_that_only_derives_a_weight_need_not_run():
    layer = nn.utils.weight_norm(nn.Linear(2, 2))
    assert not caching.is_observed(layer)
    layer.register_forward_post_hook(print)
    assert sum(map(len, caching.hooks_of(layer))) == 2
    assert caching.is_observed(layer)


def test_a_static_graph_is_an_obstacle():
    with paddle.base.dygraph.base.to_static_mode_guard(), paddle.base.framework._dygraph_guard(None):
        assert "traced" in caching.obstacle()


@pytest.mark.filterwarnings("error")
def test_only_a_trained_leaf_holds_a_gradient():
    leaf = paddle.to_tensor([1.0], stop_gradient=False)
    result = leaf * 2
    result.retain_grads()
    result.backward()
    assert caching.gradient_of(result) is None
    leaf.stop_gradient = True
    assert caching.gradient_of(leaf) is None


def test_a_tensor_of_one_row_is_watched_beside_an_empty_one():
    tensors = [paddle.ones([0, 2]), paddle.ones([1, 2]), paddle.ones([1, 1])]
    by_values, by_memory = caching.watch(tensors[:2]), caching.watch_memory(tensors)
    assert (by_values(), by_memory()) == (True, True)
    isoeval.convert(tensors[1], "numpy")[0, 1] = 5
    tensors[2].data = paddle.ones([1, 1])
    assert (by_values(), by_memory()) == (False, False)


def test_a_tensor_that_is_given_other_memory_in_place_is_seen():
    tensor, other = paddle.ones([2]), paddle.ones([2])
    holds = caching.watch_memory([tensor])
    other._share_buffer_to(tensor)
    assert not holds()
