"""Reductions of scores over their class axis on the host, in small chunks to avoid copying them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from isoeval.base.host import Array, as_numbers

_CHUNK_ELEMENTS = 128 * 1024


def best_classes(scores: Array, axis: int) -> Array:
    """Return the argmax over classes: the lower class in a tie, and -1 where a score is NaN."""
    if scores.ndim == 2 and 0 < scores.size <= _CHUNK_ELEMENTS:  # A small batch, where cutting takes most of the time.
        return _best(as_numbers(scores)[:, :, None], None)[:, 0]
    return _by_chunks(_best, scores, axis, None, np.int64)


def classes_ahead(scores: Array, axis: int, labels: Array) -> Array:
    """Return how many classes rank above each label, and -1 where a score is NaN."""
    return _by_chunks(_ahead, scores, axis, labels, np.int64)


def log_likelihoods(scores: Array, axis: int, labels: Array) -> Array:
    """Return each label's log-softmax probability."""
    return _by_chunks(_log_likelihood, scores, axis, labels, np.float64)


def scores_at(scores: Array, axis: int, classes: Array) -> Array:
    """Return the score of one class at each position."""
    if axis == 1 and classes.size == len(scores):  # The commonest case, and take_along_axis is slow to start.
        return as_numbers(scores[np.arange(len(scores)), classes.ravel()]).reshape(classes.shape)
    return as_numbers(np.take_along_axis(scores, np.expand_dims(classes, axis), axis).squeeze(axis))


def _by_chunks(
    reduce: Callable[[Array, Any], Array], scores: Array, axis: int, labels: Array | None, dtype: Any
) -> Array:
    """Apply ``reduce`` by chunk, to scores shaped ``(before, classes, after)`` and labels ``(before, after)``."""
    shape = (*scores.shape[:axis], *scores.shape[axis + 1 :])
    result = np.empty(shape, dtype)
    for part in _parts(scores.shape, axis):
        block = scores[part]
        kept = axis - sum(isinstance(index, int) for index in part)
        flat = (math.prod(block.shape[:kept]), math.prod(block.shape[kept + 1 :]))
        block = as_numbers(block).reshape(flat[0], block.shape[kept], flat[1])
        own = None if labels is None else labels[part].reshape(flat)
        result[part] = reduce(block, own).reshape(result[part].shape)
    return result


def _parts(shape: tuple[int, ...], axis: int) -> Iterator[tuple[Any, ...]]:
    """Yield indices that split the axes before the class axis into chunks."""
    row = math.prod(shape[1:])
    if axis > 1 and row > _CHUNK_ELEMENTS:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _parts(shape[1:], axis - 1))
    elif row:
        step = max(_CHUNK_ELEMENTS // row, 1)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def _best(scores: Array, _: None) -> Array:
    classes = scores.shape[1]
    if scores.shape[2] < 64:
        best = scores.argmax(axis=1)  # It takes a NaN for the highest.
        return np.where(np.isnan(scores_at(scores, 1, best)), -1, best)
    # argmax would transpose a copy. Of the classes that have the top score, this finds the first; a NaN leaves none.
    weights = np.arange(classes, 0, -1, dtype=np.min_scalar_type(classes))[:, None]
    top = ((scores == scores.max(axis=1, keepdims=True)) * weights).max(axis=1).astype(np.int64)
    return np.where(top, classes - top, -1)


def _ahead(scores: Array, labels: Array) -> Array:
    own = scores_at(scores, 1, labels)[:, None]
    ahead = _count(scores > own)
    if np.count_nonzero(scores < own) + ahead.sum() == scores.size - own.size and not np.isnan(own).any():
        return ahead  # No tie, and no NaN.
    earlier = np.arange(scores.shape[1])[:, None] < labels[:, None]
    return np.where(np.isnan(scores.max(axis=1)), -1, ahead + _count((scores == own) & earlier))


def _count(flags: Array) -> Array:
    narrow = np.min_scalar_type(flags.shape[1])  # Several times as fast as counting in int64.
    return np.asarray(flags.view(np.uint8).sum(axis=1, dtype=narrow), np.int64)


def _log_likelihood(scores: Array, labels: Array) -> Array:
    scores = scores.astype(np.float64 if scores.itemsize == 8 else np.float32, copy=False)
    with np.errstate(all="ignore"):
        top = scores.max(axis=1, keepdims=True)
        shifted = scores - top
        # Along the last axis NumPy adds pairwise, which is precise enough in float32.
        total = np.exp(shifted, out=shifted).sum(axis=1, dtype=None if scores.shape[2] == 1 else np.float64)
        return np.asarray(scores_at(scores, 1, labels).astype(np.float64) - top[:, 0] - np.log(total, dtype=np.float64))
