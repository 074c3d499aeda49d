import numpy as np
import pytest

from isoeval import ModelError
from isoeval_paddle.framework import paddle
from isoeval_paddle.gradients import PaddleGradients
from isoeval_paddle.modules import PaddleModules

nn, gradients, modules = paddle.nn, PaddleGradients(), PaddleModules()
ONE = np.ones((1, 1), "float32")


def weights_of(module):
    return [weight for layer in modules.layers(module) for weight in layer.weights.values()]


def backward(module, function, inputs, seeds):
    with modules.inference(module):
        found = gradients.backward(module, function, inputs, weights_of(module), seeds)
    return [None if own is None else own.tolist() for own in found]


def call(module, inputs):
    return [module(*inputs)]


def scale():
    return nn.Linear(1, 1, nn.initializer.Constant(1), bias_attr=False)


def test_a_constant_result_gives_zeros_and_is_passed_over_beside_another():
    x, layer = paddle.to_tensor([2.0]), scale()
    assert backward(layer, lambda own, x: [paddle.ones([1])], [x], [x]) == [[0], [[0]]]
    assert backward(layer, lambda own, x: [paddle.ones([1]), own(*x)], [x], [x, x + 1]) == [[3], [[6]]]
    assert (x.stop_gradient, layer.weight.grad) == (True, None)


def test_nothing_to_differentiate_by_gives_nothing():
    layer = scale()
    assert backward(nn.ReLU(), lambda own, x: [layer(paddle.ones([1]))], [], [paddle.ones([1])]) == []


def test_a_held_gradient_stays_and_is_no_part_of_the_result():
    layer, x = scale(), paddle.to_tensor([2.0])
    layer(paddle.to_tensor([5.0])).backward()
    assert backward(layer, call, [x], [x]) == [[2], [[4]]]
    assert layer.weight.grad.tolist() == [[5]]


def test_a_recurrent_layer_has_the_gradients_that_it_has_in_training():
    layer, x = nn.GRU(2, 3), paddle.ones([1, 4, 2])
    _, first, *_ = backward(layer, lambda own, x: [own(*x)[0]], [x], [paddle.ones([1, 4, 3])])
    layer(x)[0].sum().backward()
    np.testing.assert_allclose(first, weights_of(layer)[0].tensor.grad.numpy(), atol=1e-5)


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(ModelError, match="none of its model's parameters"):
        gradients.trainer(scale(), paddle.optimizer.SGD(1.0, scale().parameters()))


@pytest.mark.parametrize("in_groups", [False, True])
def test_the_copy_steps_as_the_original_would_with_its_state_and_decay_by_name(in_groups):
    layer = scale()
    given = [{"params": layer.parameters()}] if in_groups else layer.parameters()
    name = layer.weight.name
    optimizer = paddle.optimizer.AdamW(0.1, parameters=given, weight_decay=1.0, apply_decay_param_fun=name.__eq__)

    def step_the_original(gradient):
        optimizer.clear_grad()
        (gradient * layer.weight).sum().backward()
        optimizer.step()

    step_the_original(-3)
    twin, step = gradients.trainer(layer, optimizer)
    step(weights_of(twin), [ONE])
    assert twin.weight.item() != layer.weight.item()
    step_the_original(1)
    assert twin.weight.item() == layer.weight.item()


def test_hooks_on_a_parameter_act_on_its_copy():
    layer = scale()
    layer.weight.register_hook(lambda gradient: 3 * gradient)
    twin, _ = gradients.trainer(layer, lambda own: paddle.optimizer.SGD(1.0, own))
    for module in (layer, twin):
        assert backward(module, call, [paddle.ones([1])], [paddle.ones([1])]) == [[1], [[3]]]
    assert layer.weight.grad is None


def test_a_weight_without_a_gradient_takes_no_step():
    twin, step = gradients.trainer(scale(), lambda own: paddle.optimizer.Momentum(1.0, 0.5, own))
    with paddle.no_grad():
        step(weights_of(twin), [ONE])
        step([], [])
    assert twin.weight.item() == 0


def test_a_model_that_is_the_older_batch_norm_trains_on_the_batch():
    twin, _ = gradients.trainer(nn.BatchNorm(1), lambda own: paddle.optimizer.SGD(1.0, own))
    with modules.inference(twin):
        assert twin(paddle.to_tensor([[5.0], [7.0]])).flatten().tolist() == pytest.approx([-1, 1], abs=1e-3)
