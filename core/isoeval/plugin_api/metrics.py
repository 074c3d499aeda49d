"""The ``metrics`` capability: using a framework's metric objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class MetricCopy:
    """A reset copy of a metric object, which does not synchronize with other ranks.

    Attributes:
        parameters: The names of the arguments that ``update`` requires.
        update: Takes one batch: the outputs, then the labels, unless ``parameters`` names them the other way round,
            then any others. Each is a tensor of the backend on the host, a list of strings, or a list with a dict for
            each sample.
        compute: Returns the value of all batches so far.
        class_axis: The axis on which it expects class scores. A class axis given by the user is moved there.
    """

    parameters: Sequence[str]
    update: Callable[..., object]
    compute: Callable[[], Any]
    class_axis: int = -1


class Metrics(Protocol):
    """The ``metrics`` capability (with ``tensors``): the metric objects of the framework and its libraries."""

    def is_metric(self, value: object) -> bool:
        """Return whether a value is a metric object of the framework or its libraries."""

    def empty_copy(self, metric: Any) -> MetricCopy:
        """Return a reset copy of a metric object, without modifying the original."""
