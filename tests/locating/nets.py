"""A small network with a convolution, a norm and attention that is spelt out, in torch and in Paddle."""

import numpy as np
import paddle
import torch

import isoeval

X = np.random.default_rng(0).standard_normal((12, 3, 8, 8), "float32")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = torch.nn.LayerNorm(16), torch.nn.Linear(16, 24), torch.nn.Linear(24, 16)

    def forward(self, x):
        weights = (x @ x.transpose(1, 2) * 0.25).softmax(-1)
        x = self.norm(x + weights @ x)
        return x + self.down(torch.tanh(self.up(x)))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = torch.nn.Conv2d(3, 16, 3, 2), torch.nn.BatchNorm2d(16)
        self.blocks, self.head = torch.nn.Sequential(Block(), Block()), torch.nn.Linear(16, 5)

    def forward(self, x):
        x = torch.relu(self.bn(self.conv(x)))
        return self.head(self.blocks(x.flatten(2).transpose(1, 2)).mean(1))


class PaddleBlock(paddle.nn.Layer):
    axis = -1

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = paddle.nn.LayerNorm(16), paddle.nn.Linear(16, 24), paddle.nn.Linear(24, 16)

    def forward(self, x):
        scores = paddle.matmul(x, x, transpose_y=True) / 4
        weights = paddle.nn.functional.softmax(scores, self.axis)
        x = self.norm(x + weights @ x)
        return x + self.down(paddle.tanh(self.up(x)))


class PaddleNet(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = paddle.nn.Conv2D(3, 16, 3, 2), paddle.nn.BatchNorm2D(16)
        self.blocks, self.head = paddle.nn.Sequential(PaddleBlock(), PaddleBlock()), paddle.nn.Linear(16, 5)

    def forward(self, x):
        x = paddle.nn.functional.relu(self.bn(self.conv(x)))
        return self.head(self.blocks(x.flatten(2).transpose([0, 2, 1])).mean(1))


def net():
    torch.manual_seed(0)
    model = Net().eval()
    for tensor in (model.bn.running_mean, model.bn.running_var, model.bn.weight.data):
        tensor.uniform_(0.5, 1.5)
    model.bn.running_mean.sub_(1)
    return model


def port():
    model = PaddleNet()
    isoeval.copy_weights(net(), model)
    return model


def wrong_port():
    model = port()
    model.blocks[1].axis = 1
    return model
