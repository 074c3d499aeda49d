"""A very small framework on NumPy. It stands for yours, and knows nothing of isoeval."""

from typing import Any

import numpy as np


class Module:
    training = True

    def __call__(self, x: Any) -> Any:
        return self.forward(x)

    def forward(self, x: Any) -> Any:
        return x

    def children(self) -> dict[str, "Module"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}


class Variable:
    """Holds an array. An update puts another array in its place."""

    def __init__(self, value: Any) -> None:
        self.value = np.asarray(value, "float32")


class Sequential(Module):
    def __init__(self, **layers: Module) -> None:
        vars(self).update(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.children().values():
            x = layer(x)
        return x


class Dense(Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        self.kernel, self.bias = Variable(np.zeros((inputs, outputs))), Variable(np.zeros(outputs))

    def forward(self, x: Any) -> Any:
        return x @ self.kernel.value + self.bias.value


class Conv(Module):
    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        self.size = size
        self.kernel, self.bias = Variable(np.zeros((size, size, inputs, outputs))), Variable(np.zeros(outputs))

    def forward(self, x: Any) -> Any:
        windows = np.lib.stride_tricks.sliding_window_view(x, (self.size, self.size), axis=(2, 3))
        return np.einsum("ncyxij,ijco->noyx", windows, self.kernel.value) + self.bias.value[:, None, None]


class BatchNorm(Module):
    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.scale, self.bias = Variable(np.ones(channels)), Variable(np.zeros(channels))
        self.mean, self.var = Variable(np.zeros(channels)), Variable(np.ones(channels))

    def forward(self, x: Any) -> Any:
        x = x.swapaxes(1, 3)
        mean, var = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if self.training else (self.mean.value, self.var.value)
        return ((x - mean) / np.sqrt(var + self.epsilon) * self.scale.value + self.bias.value).swapaxes(1, 3)


class Dropout(Module):
    def forward(self, x: Any) -> Any:
        return 2 * x * (np.random.default_rng().random(x.shape) < 0.5) if self.training else x


class Flatten(Module):
    def forward(self, x: Any) -> Any:
        return x.reshape(len(x), -1)


def load(path: str) -> Dense:
    """Return the dense layer whose kernel is in an .npy file."""
    kernel = np.load(path)
    layer = Dense(*kernel.shape)
    layer.kernel.value = kernel
    return layer
