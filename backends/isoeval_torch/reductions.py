"""Reducing large PyTorch tensors to a few numbers, on their device."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from isoeval_torch.framework import torch

Tensor = torch.Tensor
# Whatever has to be widened is taken in parts of this many elements, which bounds the memory.
_PART = 64 * 1024**2
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64)


class TorchReductions:
    def can_reduce(self, tensor: Tensor) -> bool:
        # Without that setting, some releases refuse cuBLAS when they must be deterministic.
        refuses = torch.are_deterministic_algorithms_enabled() and "CUBLAS_WORKSPACE_CONFIG" not in os.environ
        return (tensor.is_cpu or (tensor.is_cuda and not refuses)) and tensor.dtype in _DTYPES

    def best_classes(self, scores: Tensor, axis: int) -> Tensor:
        top, best = scores.detach().max(axis)
        return best.masked_fill(top.isnan(), -1)

    def classes_ahead(self, scores: Tensor, axis: int, labels: Tensor) -> Tensor:
        def ahead(scores: Tensor, labels: Tensor) -> Tensor:
            own = scores.gather(1, labels)
            earlier = torch.arange(scores.shape[1], device=scores.device)[:, None] < labels
            count = ((scores > own) | ((scores == own) & earlier)).sum(1)
            return count.masked_fill(scores.amax(1).isnan(), -1)

        return _in_parts(ahead, scores, axis, labels)

    def log_likelihoods(self, scores: Tensor, axis: int, labels: Tensor) -> Tensor:
        def likelihood(scores: Tensor, labels: Tensor) -> Tensor:
            return _widened(scores).log_softmax(1).gather(1, labels)[:, 0]

        return _in_parts(likelihood, scores, axis, labels)

    def hash_rows(self, tensor: Tensor, rows: int, key: Tensor) -> Tensor:
        flat = _flat(tensor)
        words = (flat if flat.element_size() == 1 else flat.view(torch.int16)).view(rows, -1)
        block = min(len(key), words.shape[1])
        if padding := -words.shape[1] % block:
            words = torch.nn.functional.pad(words, (0, padding))
        products = [part.double() @ key[:block] for part in torch.split(words.view(-1, block), _PART // block)]
        return torch.cat(products).long().view(rows, -1, key.shape[1])

    def differences(self, reference: Tensor, candidate: Tensor) -> Tensor:
        found = []
        for one, other in zip(*(torch.split(x.detach().flatten(), _PART) for x in (reference, candidate)), strict=True):
            a = _widened(one)
            d = other - a
            found.append(torch.stack([d.abs().max(), *a.aminmax(), a.square().sum(), d.square().sum()]).double())
        parts = torch.stack(found, 1)
        return torch.stack([parts[0].max(), parts[1].min(), parts[2].max(), *parts[3:].sum(1)])

    def joined_words(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([_flat(tensor).view(torch.int16) for tensor in tensors])

    def line_differences(self, reference: Tensor, candidate: Tensor) -> Tensor:
        def statistics(one: Tensor, other: Tensor) -> Tensor:
            a = _widened(one)
            d = (other - a).double()
            sums = [(x * y).sum(1) for x, y in ((a.double(), a), (a, d), (d, d))]
            return torch.stack([d.abs().amax(1), a.amin(1).double(), a.amax(1).double(), *sums], 1)

        return _by_rows(statistics, reference, candidate)

    def divergences(self, reference: Tensor, candidate: Tensor) -> Tensor:
        def divergence(*sides: Tensor) -> Tensor:
            p, q = ((side.double() - side.amax(1, True)).clamp(min=-1e4).log_softmax(1) for side in sides)
            return (p.exp() * (p - q)).sum(1)

        return _by_rows(divergence, reference, candidate)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def _by_rows(reduce: Callable[[Tensor, Tensor], Tensor], one: Tensor, other: Tensor) -> Tensor:
    step = max(_PART // 4 // one.shape[1], 1)  # These keep several parts in float64.
    parts = zip(torch.split(one.detach(), step), torch.split(other.detach(), step), strict=True)
    return torch.cat([reduce(*part) for part in parts])


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _in_parts(reduce: Callable[[Tensor, Tensor], Tensor], scores: Tensor, axis: int, labels: Tensor) -> Tensor:
    """``reduce`` gets scores shaped ``(before, classes, after)``, and labels shaped ``(before, 1, after)``."""
    flat = scores.detach().reshape(scores.shape[:axis].numel(), scores.shape[axis], -1)
    step = max(_PART // flat[0].numel(), 1)
    parts = zip(torch.split(flat, step), torch.split(labels.reshape(len(flat), 1, -1), step), strict=True)
    return torch.cat([reduce(*part) for part in parts]).view(labels.shape)
