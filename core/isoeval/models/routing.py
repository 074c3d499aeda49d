"""Making one run of a model take the discrete decisions of another, wherever they are near ties.

A mixture of experts routes each token by ``topk``. Where two scores nearly tie, rounding picks the expert, and the
token's output then differs by far more than rounding. Only with the same routes can two runs be held to a tight limit.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.closeness import PRECISIONS
from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, as_numbers, is_float
from isoeval.models.intercepting import intercepting
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import OnOperation, Operation
from isoeval.tensors.convert import in_place_of
from isoeval.tensors.leaves import host_array, tensor_backend

# A choice among more is of tokens, and not of experts.
_MOST_CHOICES = 1024


class _Decision(NamedTuple):
    """An operation that made indices or bools of scores. Both have a row for each token."""

    scores: Array
    choices: Array


class Routes:
    """The decisions of a leading model on a batch. Run the leader on each batch before the follower.

    Attributes:
        exist: Whether the leader has made any decision.
        flips: For how many tokens the follower took the leader's decision in place of its own.
    """

    def __init__(self, precision: str) -> None:
        self.exist, self.flips = False, 0
        self._limit = 2 * PRECISIONS[precision].tolerance
        # Two calls, since a model's first batch may be followed by a smaller one that tells its outputs' axes.
        self._calls: deque[list[_Decision]] = deque(maxlen=2)

    def leader(self, callee: LiveCallee) -> LiveCallee:
        """Return a model whose decisions are recorded, if its backend shows its operations."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._calls.append([])
            with _watching(callee, self._record):
                return callee.function(*args, **kwargs)

        return callee.with_function(call)

    def follower(self, callee: LiveCallee) -> LiveCallee:
        """Return a model that follows the leader where its own decision is a near tie."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with _watching(callee, partial(self._follow, [own for made in self._calls for own in made])):
                return callee.function(*args, **kwargs)

        return callee.with_function(call)

    def _record(self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        if (decision := _decision_of(inputs, outputs)) is not None:
            self._calls[-1].append(decision)
            self.exist = True
        return outputs

    def _follow(
        self, waiting: list[_Decision], operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[Any]:
        if (own := _decision_of(inputs, outputs)) is None:
            return outputs
        for place, led in enumerate(waiting):
            if (gaps := self._gaps(own, led)) is not None:
                del waiting[place]
                return self._taken(own, led, gaps, outputs)
        return outputs

    def _gaps(self, own: _Decision, led: _Decision) -> Array | None:
        """Return how far each token's scores are from the leader's, or NaN if too far. None if most are."""
        if [(part.shape, part.dtype == bool) for part in own] != [(part.shape, part.dtype == bool) for part in led]:
            return None
        gaps = np.abs(own.scores - led.scores).max(axis=1)
        is_near = gaps <= self._limit * np.abs(led.scores).max()
        return np.where(is_near, gaps, np.nan) if is_near.mean() > 0.5 else None

    def _taken(self, own: _Decision, led: _Decision, gaps: Array, outputs: Sequence[Any]) -> Sequence[Any]:
        """Return an operation's outputs with the leader's choices, where the gaps in the scores explain them."""
        differs = (own.choices != led.choices).any(axis=1)
        if own.choices.dtype == bool:
            rows = differs & (gaps > 0)
        else:
            ours, theirs = (np.take_along_axis(own.scores, side.choices, 1) for side in (own, led))
            rows = differs & (np.abs(np.sort(ours) - np.sort(theirs)).max(axis=1) <= 2 * gaps)
        if not rows.any():
            return outputs
        self.flips += int(rows.sum())
        taken = []
        for tensor in outputs:
            values = as_numbers(np.asarray(host_array(tensor)))
            if values.dtype.kind != "f":
                tensor = in_place_of(tensor, np.where(rows[:, None], led.choices, own.choices).reshape(values.shape))
            elif own.choices.dtype != bool and np.array_equal(values.ravel(), ours.ravel()):  # The chosen scores.
                tensor = in_place_of(tensor, np.where(rows[:, None], theirs, ours).reshape(values.shape))
            taken.append(tensor)
        return taken


@contextmanager
def _watching(callee: LiveCallee, on_operation: OnOperation) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(UnsupportedError):  # Then no decision is seen.
            stack.enter_context(intercepting(callee, (), None))
            stack.enter_context(callee.backend.operations.watch(on_operation))
        yield


def _decision_of(inputs: Sequence[Any], outputs: Sequence[Any]) -> _Decision | None:
    """Return an operation as a decision, if it gives bools for scores, or indices into their last axis."""
    with suppress(UnsupportedError):  # A sparse or quantised tensor holds no scores.
        made = [tensor for tensor in outputs if not _holds_floats(tensor)]
        if len(made) != 1 or not inputs or not _holds_floats(inputs[0]) or not 1 < len(inputs[0].shape) <= 3:
            return None
        if not 1 < (width := inputs[0].shape[-1]) <= _MOST_CHOICES:
            return None
        scores, choices = (as_numbers(np.array(host_array(tensor))) for tensor in (inputs[0], made[0]))
        if scores.size and choices.size and scores.shape[:-1] in (choices.shape, choices.shape[:-1]):
            scores = np.nan_to_num(scores.reshape(-1, width).astype(np.float64), posinf=0, neginf=0)
            choices = choices.reshape(len(scores), -1)
            if choices.dtype == bool or (choices.dtype.kind in "iu" and 0 <= choices.min() <= choices.max() < width):
                return _Decision(scores, choices)
    return None


def _holds_floats(tensor: Any) -> bool:
    backend = tensor_backend(tensor)
    return backend is not None and is_float(backend.tensors.describe(tensor).dtype)
