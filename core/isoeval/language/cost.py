"""Step 3: the KL divergence of the two as they really run, summed window by window in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.host import Array
from isoeval.language.results import Cost
from isoeval.plugin_api import Generated, LanguageModel, Server, Tokens
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.copies import beside
from isoeval.tensors.leaves import host_array
from isoeval.tensors.on_device import reducing_backend, unless_it_cannot

# The most that vLLM gives by default.
TOP_K = 20
# A server continues each window from every _STRIDE-th token. Longer greedy texts repeat themselves, and tell little.
_STRIDE, _STEPS = 32, 16
# Neighbouring tokens are not independent, so this many count as one observation.
_BLOCK = 32
_EDGES = np.logspace(-12, 4, 1601)
# Far enough below the likeliest token to have no probability, and finite.
_LOWEST_LOGIT = -1e4
_ELEMENTS_AT_ONCE = 2**17


class Divergence(NamedTuple):
    """For each position: the KL, whether the likeliest tokens agree, and each side's log of the sum of exponentials."""

    kl: Array
    agrees: Array
    log_sums: Array


def on_shared_tokens(one: Array, other: Array) -> tuple[Array, Array]:
    """Drop the logits of the padding that only one side has after its vocabulary."""
    width = min(one.shape[-1], other.shape[-1])
    return one[..., :width], other[..., :width]


def divergence(reference: Array, candidate: Array) -> Divergence:
    """Compare two models' logits, ``[positions, vocabulary]``, a few rows at a time so that they stay in the cache."""
    sides = on_shared_tokens(reference, candidate)
    count, width = sides[0].shape
    kl, tops, log_sums = np.empty(count), np.empty((2, count), np.int64), np.empty((2, count))
    rows = max(_ELEMENTS_AT_ONCE // width, 1)
    for start in range(0, count, rows):
        span = slice(start, start + rows)
        both = np.stack([logits[span] for logits in sides])
        tops[:, span] = both.argmax(-1)
        largest = np.take_along_axis(both, tops[:, span, None], -1)
        with np.errstate(invalid="ignore"):  # An infinite logit becomes NaN, which fails.
            both -= largest
        np.maximum(both, _LOWEST_LOGIT, out=both)
        gaps = both[0] - both[1]
        sums = np.exp(both, out=both).sum(-1).astype(np.float64)
        gaps *= both[0]
        kl[span] = gaps.sum(-1) / sums[0] + np.log(sums[1] / sums[0])
        log_sums[:, span] = largest[..., 0] + np.log(sums)
    return Divergence(np.maximum(kl, 0), tops[0] == tops[1], log_sums)


def mean_kl(reference: Array, candidate: Array) -> float:
    return float(divergence(reference, candidate).kl.mean())


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class _Totals:
    """Sums whose size does not grow with the text."""

    def __init__(self, length: int) -> None:
        self.agreeing, self.largest = 0, 0.0
        self.by_position, self.counts = np.zeros(length), np.zeros(length, np.int64)
        self.histogram = np.zeros(len(_EDGES) + 1, np.int64)
        # Over the blocks: their number, and the products of each one's total and length.
        self.blocks, self.products = 0, np.zeros((2, 2))

    def add(self, first: int, kl: Array, agrees: Array) -> None:
        self.agreeing, self.largest = self.agreeing + int(agrees.sum()), max(self.largest, float(kl.max()))
        self.by_position[first : first + len(kl)] += kl
        self.counts[first : first + len(kl)] += 1
        np.add.at(self.histogram, np.searchsorted(_EDGES, kl), 1)
        blocks = np.array([(part.sum(), len(part)) for part in np.split(kl, range(_BLOCK, len(kl), _BLOCK))])
        self.blocks, self.products = self.blocks + len(blocks), self.products + blocks.T @ blocks

    def cost(self, losses: Array | None, top_k: int | None = None) -> Cost | None:
        if not (count := int(self.counts.sum())):
            return None
        mean, interval = float(self.by_position.sum()) / count, None
        if self.blocks > 1:
            weights, freedom = np.array([1, -mean]), self.blocks - 1
            error = math.sqrt(max(weights @ self.products @ weights, 0) * self.blocks / freedom) / count
            half = (1.96 + 2.4 / freedom + 8 / freedom**3) * error  # Within 4% of Student's t.
            interval = max(mean - half, 0.0), mean + half
        places = np.searchsorted(self.histogram.cumsum(), [0.5 * count, 0.99 * count])
        median, high = np.minimum(
            np.concatenate([[0], _EDGES[1:], [np.inf]])[places] / 10**0.005, self.largest
        ).tolist()
        used = zip(self.by_position.tolist(), np.trim_zeros(self.counts, "b").tolist(), strict=False)
        with np.errstate(over="ignore"):
            perplexities = None if losses is None else tuple(np.exp(losses / count).tolist())
        return Cost(
            tokens=count,
            kl=mean,
            interval=interval,
            tail={"median": median, "99%": high, "largest": self.largest},
            top1_agreement=self.agreeing / count,
            perplexities=perplexities,
            by_position=tuple(total / own if own else None for total, own in used),
            top_k=top_k,
        )


def teacher_forced(
    reference: LanguageModel, candidate: LanguageModel, windows: Iterable[Tokens], length: int
) -> Cost | None:
    """Compare the two models' predictions of each token from the tokens before it."""
    totals, losses = _Totals(length), np.zeros(2)
    for tokens in windows:
        logits = [getattr(model, "logits_as_computed", model.logits)(tokens)[:-1] for model in (reference, candidate)]
        found = unless_it_cannot(partial(_on_device, logits, tokens[1:]))
        kl, agrees, own_losses = found or _on_host(logits, tokens[1:])
        totals.add(0, kl, agrees)
        losses += own_losses
        del logits
    return totals.cost(losses)


def _on_host(logits: Sequence[Any], labels: Tokens) -> tuple[Array, Array, Array]:
    """Return each position's KL and whether the likeliest tokens agree, and each side's summed loss."""
    sides = [np.asarray(host_array(own), np.float32) for own in logits]
    found = divergence(*sides)
    return found.kl, found.agrees, (found.log_sums - [own[np.arange(len(own)), labels] for own in sides]).sum(1)


def _on_device(logits: Sequence[Any], labels: Tokens) -> tuple[Array, Array, Array] | None:
    """Return the same from the accelerator that holds a side's logits, or None if there is none that can."""
    backend, held = next(((found, own) for own in logits if (found := reducing_backend(own))), (None, None))
    if backend is None:
        return None
    device, reductions, read = backend.device_of(held), backend.reductions, backend.tensors.to_host
    sides = on_shared_tokens(*(convert_leaf(own, backend, device) for own in logits))
    if max(labels) >= sides[0].shape[-1]:
        return None
    kl = read(reductions.divergences(*sides))
    own, given = [read(reductions.best_classes(side, 1)) for side in sides], beside(backend, held, np.array(labels))
    losses = [-read(reductions.log_likelihoods(side, 1, given)).sum(dtype=np.float64) for side in sides]
    return np.maximum(kl, 0), own[0] == own[1], np.array(losses)


def on_generated_tokens(
    model: LanguageModel, server: Server, server_is_reference: bool, windows: Iterable[Tokens], length: int
) -> Cost | None:
    """Let a server continue the text from many places, and compare a model's predictions of those tokens."""
    totals, top_k, steps = _Totals(length), TOP_K, min(_STEPS, length // 2)
    for group in _groups(windows, length - steps):
        for prompt, generated in zip(group, server.generate(group, steps, TOP_K), strict=True):
            if generated:
                tokens = [*prompt, *(step.token for step in generated[:-1])]
                predicted = log_probabilities(model.logits(tokens)[len(prompt) - 1 :])
                kl = [_top_k_kl(own, step, server_is_reference) for own, step in zip(predicted, generated, strict=True)]
                totals.add(len(prompt) - 1, np.array(kl), predicted.argmax(-1) == [step.token for step in generated])
                top_k = min(top_k, max(len(step.top) for step in generated))
    return totals.cost(None, top_k)


def _groups(windows: Iterable[Tokens], longest: int) -> Iterable[Sequence[Tokens]]:
    """Yield prompts in groups that a server can work on side by side."""
    group: list[Tokens] = []
    for tokens in windows:
        group += [tokens[:stop] for stop in range(min(len(tokens), longest), 0, -_STRIDE)][::-1]
        if len(group) >= 16:
            yield group
            group = []
    yield group


def _top_k_kl(predicted: Array, step: Generated, server_is_reference: bool) -> float:
    """Return the KL with all tokens outside the server's likeliest as one outcome, which can only lower it."""
    if max(step.top) >= len(predicted):
        return math.inf
    sides = [np.exp(predicted[list(step.top)]), np.exp(list(step.top.values()))]
    # A server's float32 cannot tell a rest below its own rounding.
    p, q = (
        np.append(np.maximum(own, 1e-40), max(1 - own.sum(), 1e-6))
        for own in sides[:: -1 if server_is_reference else 1]
    )
    return float(np.maximum(p @ np.log(p / q), 0))
