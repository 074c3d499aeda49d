"""The capability ``metrics``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class MetricCopy:
    """An empty copy of a metric object, which talks to no other rank.

    Attributes:
        parameters: The names of the arguments that ``update`` requires.
        update: Takes one batch: the outputs, then the labels, unless ``parameters`` names them the other way round,
            then any others. Each is a tensor of the backend on the host, a list of strings, or a list with a dict for
            each sample.
        compute: Returns the value of all batches so far.
        class_axis: Where it expects the classes of scores. An axis that the user names is moved there.
    """

    parameters: Sequence[str]
    update: Callable[..., object]
    compute: Callable[[], Any]
    class_axis: int = -1


class Metrics(Protocol):
    """The capability ``metrics``, beside ``tensors``: the metric objects of the framework and its libraries."""

    def is_metric(self, value: object) -> bool:
        """Say whether a value is such an object."""

    def empty_copy(self, metric: Any) -> MetricCopy:
        """Return a copy that has seen no batch. The given object stays as it is."""
