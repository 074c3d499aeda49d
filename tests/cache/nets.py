"""Small modules, each defined once for both frameworks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import isoeval
from tests.support import nn_of


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass
class Features:
    pooled: Any
    note: Any = None


def frozen(net):
    net.eval()
    for weight in net.parameters():
        weight.requires_grad = False
    return net


def module(framework, run, **attributes):
    """Return a frozen module with a linear layer `fc`, whose forward is `run`."""
    nn = nn_of(framework)
    net = type("Net", (nn.Module if framework == "torch" else nn.Layer,), {"forward": run})()
    for name, value in {"fc": nn.Linear(4, 4), **attributes}.items():
        setattr(net, name, value)
    return frozen(net)


def batch(framework, rows):
    return isoeval.convert(np.sin(np.outer(np.add(rows, 1), [1, 2, 3, 4])).astype("float32"), framework)


def host(tensor):
    return isoeval.convert(tensor, "numpy")


def counts(handle):
    return handle.stats.hits, handle.stats.misses, handle.stats.bypasses


def hook(layer, function):
    return getattr(layer, "register_forward_post_hook", layer.register_forward_hook)(function)


def forget_gradient(weight):
    if weight.grad is not None:
        host(weight.grad).fill(0)
