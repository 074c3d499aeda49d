"""Causal self-attention in PyTorch, and a Paddle port with a fault: it has no causal mask."""

from typing import Any

import numpy as np
import paddle
import torch

import isoeval


class Attention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)

    def forward(self, x: Any) -> Any:
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / 32**0.5
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)
        return self.out(scores.softmax(-1) @ v)


class PaddleAttention(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = paddle.nn.Linear(32, 96), paddle.nn.Linear(32, 32)

    def forward(self, x: Any) -> Any:
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / 32**0.5
        weights = paddle.nn.functional.softmax(scores)
        return self.out(weights @ v)


torch.manual_seed(0)
original = torch.nn.Sequential()
original.add_module("attention", Attention())
port = paddle.nn.Sequential(("attention", PaddleAttention()))
isoeval.copy_weights(original, port)
data = np.random.default_rng(0).standard_normal((8, 10, 32), "float32")
