"""Reducing large Paddle tensors to a few numbers, on their device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from isoeval_paddle.framework import paddle

# Tensors are widened, in parts of this many elements, which bounds the memory.
_PART = 64 * 1024**2
_DTYPES = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


class PaddleReductions:
    def can_reduce(self, tensor: Any) -> bool:
        return tensor.dtype in _DTYPES and (tensor.place.is_cpu_place() or tensor.place.is_gpu_place())

    def best_classes(self, scores: Any, axis: int) -> Any:
        def best(scores: Any, _: None) -> Any:
            # Which of equal scores argmax takes is not documented.
            is_top = scores == scores.max(1, keepdim=True)
            classes = _class_numbers(scores)
            return _unless_nan(scores, (classes + (~is_top).astype("int64") * scores.shape[1]).min(1))

        return _in_parts(best, scores, axis, None)

    def classes_ahead(self, scores: Any, axis: int, labels: Any) -> Any:
        def ahead(scores: Any, labels: Any) -> Any:
            own = paddle.take_along_axis(scores, labels, 1)
            flags = (scores > own) | ((scores == own) & (_class_numbers(scores) < labels))
            return _unless_nan(scores, flags.astype("int64").sum(1))

        return _in_parts(ahead, scores, axis, labels)

    def log_likelihoods(self, scores: Any, axis: int, labels: Any) -> Any:
        def likelihood(scores: Any, labels: Any) -> Any:
            # Not log_softmax, which on the CPU clips what is more than 64 below the top score.
            shifted = scores - scores.max(1, keepdim=True)
            return paddle.take_along_axis(shifted, labels, 1)[:, 0] - shifted.exp().sum(1).log()

        return _in_parts(likelihood, scores, axis, labels)

    def hash_rows(self, tensor: Any, rows: int, key: Any) -> Any:
        # A copy, since a view of another width reads the wrong memory on an offset slice.
        words = _plain(tensor).clone().reshape([rows, -1]).view(paddle.int16)
        block = min(len(key), words.shape[1])
        products = []
        for part in _parts(words, 1, max(_PART // rows // block, 1) * block):
            wide = part.astype("float64")
            if padding := -wide.shape[1] % block:
                wide = paddle.concat([wide, paddle.zeros_like(wide[:, :1]).tile([1, padding])], 1)
            products.append(wide.reshape([rows, -1, block]) @ key[:block])
        return paddle.concat(products, 1).astype("int64")

    def differences(self, reference: Any, candidate: Any) -> Any:
        found = []
        for one, other in zip(*(_parts(_plain(x).flatten(), 0, _PART) for x in (reference, candidate)), strict=True):
            a = one.astype("float64")
            d = other.astype("float64") - a
            found.append(paddle.stack([d.abs().max(), a.min(), a.max(), (a * a).sum(), (d * d).sum()]))
        parts = paddle.stack(found, 1)
        return paddle.stack([parts[0].max(), parts[1].min(), parts[2].max(), parts[3].sum(), parts[4].sum()])


def _plain(tensor: Any) -> Any:
    """Return a contiguous tensor. Without detach(), contiguous() would change the caller's."""
    return tensor.detach().contiguous()


def _parts(tensor: Any, axis: int, step: int) -> Iterator[Any]:
    for start in range(0, tensor.shape[axis], step):
        yield _plain(tensor[(*[slice(None)] * axis, slice(start, start + step))])


def _class_numbers(scores: Any) -> Any:
    return paddle.ones_like(scores[:1, :, :1], "int64").cumsum(1) - 1


def _unless_nan(scores: Any, values: Any) -> Any:
    return paddle.where(scores.isnan().any(1), paddle.full_like(values, -1), values)


def _in_parts(reduce: Callable[[Any, Any], Any], scores: Any, axis: int, labels: Any) -> Any:
    """``reduce`` gets scores shaped ``(before, classes, after)``, and labels shaped ``(before, 1, after)``."""
    shape = list(scores.shape)
    flat = _plain(scores).reshape([math.prod(shape[:axis]), shape[axis], -1])
    step = max(_PART // math.prod(shape[axis:]), 1)
    own = None if labels is None else _parts(_plain(labels).reshape([len(flat), 1, -1]), 0, step)
    wide = "float64" if scores.dtype == paddle.float64 else "float32"
    results = [reduce(part.astype(wide), None if own is None else next(own)) for part in _parts(flat, 0, step)]
    return paddle.concat(results).reshape([*shape[:axis], *shape[axis + 1 :]])
