"""Rules for transfers and reductions."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from isoeval.plugin_api import Array, host_dtype
from isoeval_conformance.expectations import NotApplicable, expect, expect_bits, expect_equal, shown
from isoeval_conformance.inputs import array_of
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import where_supported
from isoeval_conformance.subject import Subject

_FLOATS = ("float32", "float64", "float16", "bfloat16")


@rule(
    "TRANSFER-001", "transfers", "devices", "tensors", call="transfers.upload(x, device, dtype), transfers.download(x)"
)
def transfers_keep_bits(subject: Subject) -> None:
    """A tensor that is uploaded on another thread arrives with its bits, and is downloaded with them."""
    transfers, device = subject.backend.transfers, subject.backend.device(subject.device)

    def upload(context: Any, tensor: Any, dtype: str) -> Any:
        with context:
            return transfers.upload(tensor, device, dtype)

    with ThreadPoolExecutor(1) as pool:
        for original, array in dataclasses.replace(subject, device="cpu").views():
            subject.given(f"{shown(array)}, in one of its layouts, to {device} and back")
            there = pool.submit(upload, transfers.on_other_thread(device), original, array.dtype.name).result()()
            expect_equal(subject.backend.device_of(there), device)
            expect_bits(transfers.download(there)(), array)


@rule(
    "TRANSFER-002", "transfers", "devices", "tensors", call="transfers.upload(x, device, dtype), transfers.download(x)"
)
def transfers_copy_at_once(subject: Subject) -> None:
    """What is written to a tensor after its upload or download has started does not arrive."""
    subject.require_mutable()
    transfers, device = subject.backend.transfers, subject.backend.device(subject.device)
    array = np.ones((512, 1024), "float32")
    subject.given(f"{shown(array)}, which is then set to 0")
    source = subject.kit.tensor(array.copy())
    arrived = transfers.upload(source, device, "float32")
    source[:] = 0
    there = arrived()
    back = transfers.download(there)
    there[:] = 0
    expect_bits(back(), array)


@rule("TRANSFER-003", "transfers", "devices", "tensors", call="transfers.upload(x, device, dtype)")
def uploads_round_to_nearest(subject: Subject) -> None:
    """An upload casts float32 to 16 bits as NumPy does."""
    array = np.random.default_rng(0).standard_normal((64, 64), "float32")
    for dtype in [dtype for dtype in ("float16", "bfloat16") if dtype in subject.dtypes]:
        subject.given(f"{shown(array)} as {dtype}")
        arrived = subject.backend.transfers.upload(
            subject.kit.tensor(array), subject.backend.device(subject.device), dtype
        )
        subject.expect_tensor(arrived(), array.astype(host_dtype(dtype)))


@rule(
    "TRANSFER-004", "transfers", "devices", "tensors", call="transfers.seconds_between(), peak_memory(), free_memory()"
)
def clocks_and_memory(subject: Subject) -> None:
    """Marks are seconds apart, and the peak memory, if it is known, counts a tensor's bytes."""
    transfers, device = subject.backend.transfers, subject.backend.device(subject.device)
    transfers.peak_memory(device, True)
    tensor = subject.tensor(np.ones(2**20, "float32"))
    subject.backend.devices.synchronize(device)
    first = transfers.mark(device)
    time.sleep(0.05)
    seconds = transfers.seconds_between(first, transfers.mark(device))
    expect(0.02 < seconds < 20, f"{seconds} between two marks", "about 0.05")
    for found in (transfers.peak_memory(device, False), transfers.free_memory(device)):
        expect(found is None or found >= subject.kit.values(tensor).nbytes, str(found), "None, or at least 4 MiB")


@rule("REDUCE-001", "reductions", "transfers", "tensors", call="reductions.best_classes(), reductions.classes_ahead()")
def classes_are_ranked(subject: Subject) -> None:
    """The best class, and the classes ahead of a label, put the lower class first in a tie, and are -1 beside a NaN."""
    reductions, read = subject.backend.reductions, subject.kit.values
    for tensor, scores, axis, labels in _scores(subject):
        order, has_nan = np.argsort(-scores, axis, kind="stable"), np.isnan(scores).any(axis)
        expect_bits(read(reductions.best_classes(tensor, axis)), np.where(has_nan, -1, order.take(0, axis)))
        ahead = np.where(has_nan, -1, (order == np.expand_dims(labels, axis)).argmax(axis))
        expect_bits(read(reductions.classes_ahead(tensor, axis, subject.tensor(labels))), ahead)


@rule("REDUCE-002", "reductions", "transfers", "tensors", call="reductions.log_likelihoods(scores, axis, labels)")
def likelihoods_are_precise(subject: Subject) -> None:
    """Log-likelihoods have the precision of float32 for any dtype, also far below the top score."""
    for tensor, scores, axis, labels in _scores(subject):
        found = subject.kit.values(subject.backend.reductions.log_likelihoods(tensor, axis, subject.tensor(labels)))
        own = np.take_along_axis(scores, np.expand_dims(labels, axis), axis).squeeze(axis)
        expected = own - np.log(np.exp(scores).sum(axis))
        is_close = found.shape == expected.shape and np.allclose(found, expected, 1e-5, 1e-5, equal_nan=True)
        expect(is_close, shown(found), shown(expected))


@rule("REDUCE-003", "reductions", "transfers", "tensors", call="reductions.hash_rows(x, rows, key)")
def row_hashes_are_exact(subject: Subject) -> None:
    """The products of a tensor's words with a key are exact, for any layout and for rows that end within a block."""
    random, reductions = np.random.default_rng(0), subject.backend.reductions
    _require_reducing(subject)
    large = random.integers(-(2**15), 2**15, (3, 40_000), "int16").view("float32")
    for tensor, array in [*subject.views(), (subject.tensor(large), large)]:
        if not (array.size and array.ndim and reductions.can_reduce(tensor)):
            continue
        subject.given(f"{shown(array)}, in one of its layouts")
        key = random.integers(2**22, size=(2**14 if array is large else 5, 8))
        words = np.array(array, order="C").reshape(len(array), -1).view("uint8" if array.itemsize == 1 else "int16")
        blocks = np.pad(words, ((0, 0), (0, -words.shape[1] % len(key)))).reshape(len(array), -1, len(key))
        found = reductions.hash_rows(tensor, len(array), subject.tensor(key.astype("float64")))
        expect_bits(subject.kit.values(found), blocks.astype("int64") @ key)


@rule("REDUCE-004", "reductions", "transfers", "tensors", call="reductions.differences(reference, candidate)")
def differences_are_measured(subject: Subject) -> None:
    """The differences of two tensors are those of NumPy in float64, and a NaN shows."""
    for tensor, a, _, _ in _scores(subject):
        other = np.abs(array_of("int8", a.shape) // 2).astype("float32")
        found = subject.kit.values(subject.backend.reductions.differences(tensor, subject.tensor(other)))
        expected = np.array([np.abs(other - a).max(), a.min(), a.max(), (a * a).sum(), ((other - a) ** 2).sum()])
        holds = np.isnan(found[-1]) if np.isnan(a).any() else np.allclose(found, expected, 1e-5)
        expect(bool(holds), shown(found), shown(expected))


@rule("REDUCE-005", "reductions", "transfers", "tensors", call="reductions.joined_words(tensors)")
def words_are_joined(subject: Subject) -> None:
    """Tensors of any widths and layouts are joined into their bits in C order."""
    _require_reducing(subject)
    reductions = subject.backend.reductions
    pairs = [
        (x, array) for x, array in subject.views() if array.size and array.itemsize > 1 and reductions.can_reduce(x)
    ]
    subject.given("views of each dtype that it reduces")
    with where_supported():
        found = reductions.joined_words([tensor for tensor, _ in pairs])
    subject.expect_tensor(found, np.frombuffer(b"".join(array.tobytes() for _, array in pairs), "int16"))


@rule("REDUCE-006", "reductions", "transfers", "tensors", call="reductions.line_differences(reference, candidate)")
def lines_are_measured(subject: Subject) -> None:
    """Each row's differences are those of NumPy in float64, and a NaN shows in its row."""
    for tensor, a, other, b in _matrices(subject):
        with where_supported():
            found, d = subject.kit.values(subject.backend.reductions.line_differences(tensor, other)), b - a
        expected = np.stack([np.abs(d).max(1), a.min(1), a.max(1), (a * a).sum(1), (a * d).sum(1), (d * d).sum(1)], 1)
        clean = ~np.isnan(expected[:, -1])
        holds = found.shape == expected.shape and np.allclose(found[clean], expected[clean], 1e-6, 1e-4)
        expect(holds and bool(np.isnan(found[~clean, -1]).all()), shown(found), shown(expected))


@rule("REDUCE-007", "reductions", "transfers", "tensors", call="reductions.divergences(reference, candidate)")
def divergences_are_precise(subject: Subject) -> None:
    """Each row's KL divergence from the reference has the precision of float64, for any dtype."""
    for tensor, a, other, b in _matrices(subject):
        with where_supported():
            found = subject.kit.values(subject.backend.reductions.divergences(tensor, other))
        p, q = (side - np.log(np.exp(side).sum(1, keepdims=True)) for side in (a, b))
        expected = (np.exp(p) * (p - q)).sum(1)
        is_close = found.shape == expected.shape and np.allclose(found, expected, 1e-10, 1e-12, equal_nan=True)
        expect(is_close, shown(found), shown(expected))


def _matrices(subject: Subject) -> Iterator[tuple[Any, Array, Any, Array]]:
    """Yield a matrix of scores and another in float32, each as a tensor and in float64."""
    for tensor, scores, _, _ in _scores(subject):
        if scores.ndim == 2:
            other = np.random.default_rng(1).integers(-40, 40, scores.shape) / 8
            yield tensor, scores, subject.tensor(other.astype("float32")), other


def _scores(subject: Subject) -> Iterator[tuple[Any, Array, int, Array]]:
    """Yield scores with ties, a far outlier or a NaN: as a tensor and in float64, with a class axis and labels."""
    _require_reducing(subject)
    random = np.random.default_rng(0)
    for dtype in [dtype for dtype in _FLOATS if dtype in subject.dtypes]:
        for shape, axis, odd in [
            ((9, 5), 1, np.nan),
            ((3, 2000), 1, 100),
            ((1, 6), 1, 100),
            ((2, 4, 3), 2, 100),
            ((2, 4, 3, 5), 1, np.nan),
        ]:
            scores = random.integers(-4, 5, shape) / 2
            scores.flat[3] = odd
            tensor = subject.tensor(scores.astype(host_dtype(dtype)))
            subject.given(f"{dtype} scores of the shape {shape} with a {odd}, and the classes on axis {axis}")
            if subject.backend.reductions.can_reduce(tensor):
                yield tensor, scores, axis, random.integers(shape[axis], size=(*shape[:axis], *shape[axis + 1 :]))


def _require_reducing(subject: Subject) -> None:
    if not subject.backend.reductions.can_reduce(subject.tensor(np.ones(2, "float32"))):
        raise NotApplicable(f"it reduces no float32 tensor on {subject.device}")
