import numpy as np
import pytest
import torch
from torch import nn

from isoeval import ModelError
from isoeval_torch.gradients import TorchGradients
from isoeval_torch.modules import TorchModules

gradients = TorchGradients()


def weights_of(module):
    return [weight for layer in TorchModules().layers(module) for weight in layer.weights.values()]


def backward(module, function, inputs, seeds):
    with torch.no_grad():
        found = gradients.backward(module, function, inputs, weights_of(module), seeds)
    return [None if own is None else own.tolist() for own in found]


def scale():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def test_a_constant_result_gives_zeros_and_is_passed_over_beside_another():
    x, layer = torch.tensor([2.0]), scale()
    assert backward(layer, lambda own, x: [torch.ones(1)], [x], [x]) == [[0], [[0]]]
    assert backward(layer, lambda own, x: [torch.ones(1), own(*x)], [x], [x, x + 1]) == [[3], [[6]]]
    assert (x.requires_grad, layer.weight.grad) == (False, None)


def test_nothing_to_differentiate_by_gives_nothing():
    layer = scale()
    assert backward(nn.ReLU(), lambda own, x: [layer(torch.ones(1))], [], [torch.ones(1)]) == []


def test_a_sparse_gradient_comes_dense():
    table = nn.Embedding(3, 1, sparse=True)
    assert backward(table, lambda own, x: [own(torch.tensor([2, 2]))], [], [torch.ones(2, 1)]) == [[[0], [0], [2]]]


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(ModelError, match="none of its model's parameters"):
        gradients.trainer(scale(), torch.optim.SGD(scale().parameters()))


def test_the_copy_steps_as_the_original_would_with_its_state_attributes_and_scheduler():
    class Scaled(torch.optim.SGD):
        def step(self):
            self.target.grad *= self.factor
            super().step()

    layer = scale()
    optimizer = Scaled(layer.parameters(), lr=0.5, momentum=0.5)
    optimizer.factor, optimizer.target = 2, layer.weight
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    layer.weight.grad = torch.ones(1, 1)
    optimizer.step()
    twin, step = gradients.trainer(layer, optimizer)
    given = np.ones((1, 1), "float32")
    step(weights_of(twin), [given])
    assert (layer.weight.item(), given.item()) == (0, 1)
    layer.weight.grad = torch.ones(1, 1)
    optimizer.step()
    assert twin.weight.item() == layer.weight.item() == -1.5


def test_hooks_on_a_parameter_act_on_its_copy():
    layer = nn.Sequential(scale(), scale())
    layer[0].weight.register_hook(lambda gradient: 3 * gradient)
    layer[0].weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", 2 * weight.grad))
    layer[1].weight.register_hook(print)
    layer[1].requires_grad_(False)
    twin, step = gradients.trainer(layer, lambda own: torch.optim.SGD(own, lr=1))
    assert backward(twin, lambda own, x: [own(*x)], [torch.ones(1)], [torch.ones(1)]) == [[1], [[3]], None]
    step(weights_of(twin)[:1], [np.ones((1, 1), "float64")])
    assert twin[0].weight.item() == -1


def test_a_gradient_does_not_last_into_the_next_step():
    twin, step = gradients.trainer(scale(), lambda own: torch.optim.SGD(own, lr=1))
    step(weights_of(twin), [np.ones((1, 1), "float32")])
    step([], [])
    assert twin.weight.item() == 0
