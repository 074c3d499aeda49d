"""Optional capabilities that keep an accelerator busy. Without them, results are the same but slower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.plugin_api.defaults import optional


class Transfers(Protocol):
    """The ``transfers`` capability (with ``devices``): copies for ``overlap=True``, timing and memory statistics."""

    def upload(self, tensor: Any, device: str, dtype: str) -> Callable[[], Any]:
        """Start copying a tensor to a device, keeping its layout. Return a function that gives the copy as ``dtype``.

        The tensor may be changed once this returns. The function is called on the thread that runs the model.
        """

    def download(self, tensor: Any) -> Callable[[], Array]:
        """Start copying a tensor's current values to the host. Return a function that waits for the copy."""

    def on_other_thread(self, device: str) -> AbstractContextManager[Any]:
        """Return a context manager in which another thread queues its device work the same way as this thread."""

    def mark(self, device: str) -> Any:
        """Record and return a timing event, which is reached when the work now queued on the device is done."""

    def seconds_between(self, first: Any, second: Any) -> float:
        """Wait for two events from ``mark``, and return the seconds between them."""

    def peak_memory(self, device: str, reset: bool) -> int | None:
        """Return the peak bytes held by tensors on a device since the last reset, or None if unknown."""

    def free_memory(self, device: str) -> int | None:
        """Return a device's approximate free memory in bytes, or None if unknown."""


class Reductions(Protocol):
    """The ``reductions`` capability (with ``transfers``): reduce large tensors to a few numbers on their device.

    Each method takes and returns tensors on one device, without synchronizing. The tensors support NumPy slicing.
    """

    def can_reduce(self, tensor: Any) -> bool:
        """Return whether the tensor's device supports the other methods for the tensor's dtype."""

    def best_classes(self, scores: Any, axis: int) -> Any:
        """Return the argmax over classes: the lower class in a tie, and -1 where a score is NaN."""

    def classes_ahead(self, scores: Any, axis: int, labels: Any) -> Any:
        """Return how many classes rank above each label, with ties as in ``best_classes``; -1 where a score is NaN."""

    def log_likelihoods(self, scores: Any, axis: int, labels: Any) -> Any:
        """Return each label's log-softmax probability, computed in float32 or better."""

    def hash_rows(self, tensor: Any, rows: int, key: Any) -> Any:
        """Return the exact int64 products of a tensor's bits with a float64 key, shaped ``(rows, blocks, lanes)``.

        The elements, in C order, are split into ``rows`` equal parts. Each is read as int16 words, or for a one-byte
        dtype as uint8, and split into blocks of ``len(key)`` words, the last zero-padded.
        """

    def differences(self, reference: Any, candidate: Any) -> Any:
        """Return five float64 statistics of the reference a and the difference d, computed in float32 or better.

        They are max |d|, min a, max a, and the sums of a * a and d * d. A NaN on either side makes the last one NaN.
        """

    @optional
    def joined_words(self, tensors: Sequence[Any]) -> Any:
        """Return the bits of tensors of 16 bits or more, each in C order, as one flat int16 tensor for ``hash_rows``.

        By default this raises ``UnsupportedError``, and each tensor is hashed by itself.
        """
        raise UnsupportedError("This backend cannot join tensors on a device.")

    @optional
    def line_differences(self, reference: Any, candidate: Any) -> Any:
        """Return six float64 statistics for each row of two matrices, with d computed in float32 or their dtype.

        They are max |d|, min a, max a, and the sums of a * a, a * d and d * d, of which NaN makes the last one NaN. By
        default this raises ``UnsupportedError``, and ``compare`` measures on the host.
        """
        raise UnsupportedError("This backend cannot compare lines on a device.")

    @optional
    def divergences(self, reference: Any, candidate: Any) -> Any:
        """Return the KL divergence between the softmax of each row of two matrices of logits, in float64.

        A logit counts as at most 10,000 below its row's highest. By default this raises ``UnsupportedError``.
        """
        raise UnsupportedError("This backend cannot compute a divergence on a device.")
