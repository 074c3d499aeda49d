"""Measuring large outputs on the accelerator that one of the models runs on."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from isoeval.base.differences import LineStatistics
from isoeval.base.host import Array
from isoeval.models.callees import Callee
from isoeval.plugins.backend import Backend
from isoeval.tensors.convert import convert_leaf
from isoeval.tensors.on_device import is_accelerator, reducing_backend, unless_it_cannot


def statistics_beside(callees: Iterable[Callee]) -> LineStatistics | None:
    """Return a function that measures lines on a model's accelerator, or None if no model has one that can."""
    for callee in callees:
        if "reductions" in callee.backend.capabilities and is_accelerator(callee.backend, callee.device):
            return partial(_statistics, callee.backend, callee.device)
    return None


def _statistics(backend: Backend, device: str, reference: Array, candidate: Array) -> Array | None:
    def compute() -> Array | None:
        one, other = (convert_leaf(side, backend, device) for side in (reference, candidate))
        if not (reducing_backend(one) and reducing_backend(other)):
            return None
        return backend.tensors.to_host(backend.reductions.line_differences(one, other))

    return unless_it_cannot(compute)
