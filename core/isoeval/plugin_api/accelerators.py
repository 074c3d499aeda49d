"""The optional capabilities that keep an accelerator busy. A backend without them gives the same results, later."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from isoeval.host import Array


class Transfers(Protocol):
    """The capability ``transfers``, beside ``devices``: copies and clocks that do not wait for a device's work."""

    def upload(self, tensor: Any, device: str, dtype: str) -> Callable[[], Any]:
        """Start copying a tensor to a device, in its layout, and return a function that gives the copy as ``dtype``.

        The tensor may be changed once this returns. The function is called on the thread that runs the model.
        """

    def download(self, tensor: Any) -> Callable[[], Array]:
        """Start copying a tensor to the host, and return a function that waits for its values as they are now."""

    def on_other_thread(self, device: str) -> AbstractContextManager[Any]:
        """Return a context in which another thread queues its work for a device as this one does."""

    def thread_modes(self) -> Any:
        """Return the modes that this thread is in, such as gradients and autocast, as a value that can be compared."""

    def mark(self, device: str) -> Any:
        """Return a mark of the moment at which a device will have done all that is queued now."""

    def seconds_between(self, first: Any, second: Any) -> float:
        """Wait for two marks, and return the time between them."""

    def peak_memory(self, device: str, reset: bool) -> int | None:
        """Return the most bytes that tensors have held on a device since the last reset, or None if that is unknown."""

    def free_memory(self, device: str) -> int | None:
        """Return about how many more bytes a device can hold, or None if that is unknown."""


class Reductions(Protocol):
    """The capability ``reductions``, beside ``transfers``: large tensors to a few numbers, on their own device.

    Each method takes and returns tensors on one device, and waits for nothing. The tensors take slices as NumPy's do.
    """

    def can_reduce(self, tensor: Any) -> bool:
        """Say whether the tensor's device has all that the other methods need for its dtype."""

    def best_classes(self, scores: Any, axis: int) -> Any:
        """Return the class with the highest score, the lower one in a tie, and -1 where a score is NaN."""

    def classes_ahead(self, scores: Any, axis: int, labels: Any) -> Any:
        """Return how many classes come before each label in that order, and -1 where a score is NaN."""

    def log_likelihoods(self, scores: Any, axis: int, labels: Any) -> Any:
        """Return the logarithm of the probability that a softmax, in float32 or better, gives each label."""

    def hash_rows(self, tensor: Any, rows: int, key: Any) -> Any:
        """Return the exact int64 products of a tensor's bits with a float64 key, shaped ``(rows, blocks, lanes)``.

        The elements, in C order, are cut into ``rows`` equal parts. Each is read as int16 words, or for a dtype of one
        byte as uint8, and cut into blocks of ``len(key)`` words, the last filled with zeros.
        """

    def differences(self, reference: Any, candidate: Any) -> Any:
        """Return five float64 of the reference a and the difference d, computed in float32 or better.

        They are max |d|, min a, max a, and the sums of a * a and d * d. A NaN on either side makes the last one NaN.
        """
