"""Hashing, and a cached module's hits and misses."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from timing import Figure, medians

import isoeval


def images(count: int, framework: str) -> Any:
    return isoeval.convert(np.random.default_rng(0).random((count, 3, 224, 224), "float32"), framework)


def net_of(framework: str) -> Any:
    """Return a frozen module with 200 weight tensors and a small output."""
    nn = __import__(framework).nn

    class Net(nn.Module if framework == "torch" else nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(224, 224) for _ in range(100)))

        def forward(self, x: Any) -> Any:
            return self.layers(x.mean((1, 2)))

    net = Net()
    net.eval()
    for weight in net.parameters():
        weight.requires_grad = False
    return net


def hashing(framework: str) -> Iterator[Figure]:
    array = np.random.default_rng(0).random(16 * 1024**2, "float32")
    tensor = isoeval.convert(array, framework)
    assert isoeval.fingerprint(tensor) == isoeval.fingerprint(array)
    ms = medians({"ours": lambda: isoeval.fingerprint(tensor), "raw": lambda: xxhash.xxh3_128_digest(array.data)}, 31)
    yield Figure(f"{framework}, fingerprint of 64 MiB, vs raw xxh3", ms["ours"], ms["raw"], at_most=1.25)


def hit(framework: str, count: int, verify: str = "full") -> Figure:
    net, x = net_of(framework), images(count, framework)
    expected, arrays = net(x), isoeval.convert([x, *net.parameters()], "numpy")

    def one_pass() -> bytes:
        hasher = xxhash.xxh3_128()
        for array in arrays:
            hasher.update(array)
        return hasher.digest()

    with isoeval.cache_module(net, verify=verify) as handle:
        assert isoeval.fingerprint([net(x), net(x)]) == isoeval.fingerprint([expected] * 2)
        ms = medians({"ours": lambda: net(x), "pass": one_pass}, 31 if count > 1 else 501)
    assert (handle.stats.misses, handle.stats.bypasses) == (1, 0)
    title = f"{framework}, a hit on {count}×3×224×224, {verify}, vs one xxh3 pass over the weights and the input"
    return Figure(title, *ms.values(), at_most=1.5)


def disk_hit(framework: str) -> Figure:
    import joblib

    net, twin, x = net_of(framework), net_of(framework), images(32, framework)
    isoeval.copy_weights(net, twin)

    def features(array: Any) -> Any:
        return twin(isoeval.convert(array, framework)).numpy()

    with tempfile.TemporaryDirectory() as folder, isoeval.cache_module(net, isoeval.DiskCache(f"{folder}/ours")):
        # joblib gets the array, which is its quickest case, and is not asked to look at the weights.
        theirs, array = joblib.Memory(folder, verbose=0).cache(features), x.numpy()
        assert all(np.array_equal(net(x).numpy(), theirs(array)) for _ in range(2))
        ms = medians({"ours": lambda: net(x), "theirs": lambda: theirs(array)}, 31)
    return Figure(f"{framework}, a disk hit on 32×3×224×224, vs joblib.Memory", *ms.values(), at_least=5)


def miss(title: str, net: Any, framework: str) -> Figure:
    """Time each miss and the forward pass within it, since the pass varies by more than the cache adds."""
    x, steps, forward, inner, outer = images(1, framework), itertools.count(1), net.forward, [], []

    def timed(x: Any) -> Any:
        start = time.perf_counter()
        result = forward(x)
        inner.append(time.perf_counter() - start)
        return result

    net.forward = timed
    with isoeval.cache_module(net) as handle:
        for _ in range(22):
            fresh, start = x + next(steps), time.perf_counter()
            net(fresh)
            outer.append(time.perf_counter() - start)
    assert handle.stats.misses == 22
    plain, added = np.median(inner[1:]) * 1000, np.median(np.subtract(outer, inner)[1:]) * 1000
    return Figure(f"{framework}, a miss on one image, vs {title}", plain + added, plain, at_most=1.2)


def paddle_vit() -> Any:
    """Return a Paddle transformer of DINOv2-small's size."""
    import paddle

    class Patches(paddle.nn.Conv2D):
        def forward(self, x: Any) -> Any:
            return super().forward(x).flatten(2).transpose([0, 2, 1])

    layer = paddle.nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", normalize_before=True)
    net = paddle.nn.Sequential(Patches(3, 384, 14, stride=14), paddle.nn.TransformerEncoder(layer, 12))
    net.eval()
    for weight in net.parameters():
        weight.stop_gradient = True
    return net


def figures() -> Iterator[Figure]:
    from transformers import AutoModel

    for framework in ("torch", "paddle"):
        yield from hashing(framework)
        yield hit(framework, 32)
        yield hit(framework, 1)
        yield hit(framework, 1, "sampled")
        yield disk_hit(framework)
    dino = AutoModel.from_pretrained("facebook/dinov2-small").eval().requires_grad_(False)
    yield miss("DINOv2-small's forward pass", dino, "torch")
    yield miss("the forward pass of a transformer of that size", paddle_vit(), "paddle")
