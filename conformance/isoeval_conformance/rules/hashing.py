"""Rules for hashing and fingerprints."""

from __future__ import annotations

import hashlib
import struct
from typing import Any

import numpy as np
import xxhash

import isoeval
from isoeval.plugin_api import Array, host_dtype
from isoeval_conformance.expectations import expect, expect_equal, shown
from isoeval_conformance.inputs import array_of
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

# Fingerprints of [[0, 1, 2], [3, 4, 5]].
VECTORS = {
    "bool": "d89aba0a57c815f74a7ea6e16d6dc5dc",
    "uint8": "91fcfe3a379994253f60184f9266c5b0",
    "int64": "2450308c93f551316a027bfeddc8f5bc",
    "bfloat16": "df0c3235c4235a49581d93ad208a1d81",
    "float32": "11a8768c0f0b97735bf2bf3335ad02dc",
    "complex64": "7a7880bdc82717312aec0a2f0979f3b7",
}


def expected_encoding(array: Array) -> bytes:
    """Return the documented encoding of a tensor, built without isoeval's code."""
    name = array.dtype.name.encode()
    header = b"T" + struct.pack("<Q", len(name)) + name + struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape)
    return header + array.tobytes()


def _chunks(subject: Subject, tensor: Any) -> list[bytes]:
    chunks: list[bytes] = []

    def update(chunk: Any) -> None:
        expect(memoryview(chunk).c_contiguous, "a strided buffer", "contiguous bytes")
        chunks.append(bytes(chunk))

    subject.tensors.hash_into(tensor, update)
    return chunks


@rule("HASH-001", "tensors", call="tensors.hash_into(x, update)")
def feeds_canonical_bytes(subject: Subject) -> None:
    """hash_into feeds a tensor's elements in C order, a bool as 0 or 1, and nothing else."""
    for tensor, array in subject.plain_tensors():
        expect_equal(b"".join(_chunks(subject, tensor)), array.tobytes())
    if "bool" in subject.dtypes:
        subject.given("a bool tensor whose bytes are 2 and 0")
        expect_equal(b"".join(_chunks(subject, subject.tensor(np.array([2, 0], "uint8").view(bool)))), b"\1\0")


@rule("HASH-002", "tensors", call="tensors.hash_into(x, update)")
def layout_does_not_count(subject: Subject) -> None:
    """A strided, offset or unusual tensor feeds the same bytes as a contiguous one of its values."""
    for cases in (subject.views(), subject.random_views(), subject.oddities()):
        for tensor, array in cases:
            expect_equal(b"".join(_chunks(subject, tensor)), array.tobytes())


@rule("HASH-003", "tensors", call="isoeval.fingerprint(x)")
def dtype_and_shape_count(subject: Subject) -> None:
    """Zeros of different dtypes or shapes have different fingerprints."""
    seen: dict[str, str] = {}
    for dtype in subject.dtypes:
        for shape in ((2, 3), (3, 2), (6,), (), (1,), (0,), (0, 3)):
            subject.given(f"zeros as {dtype} {shape}")
            digest = isoeval.fingerprint(subject.tensor(np.zeros(shape, host_dtype(dtype))))
            expect(digest not in seen, f"the fingerprint of {seen.get(digest)}", "a fingerprint of its own")
            seen[digest] = subject.input


@rule("HASH-004", "tensors", call="isoeval.fingerprint(x)")
def matches_the_specification(subject: Subject) -> None:
    """Fingerprints equal the fixed test vectors, and the hash of the documented encoding with either algorithm."""
    for dtype in (dtype for dtype in VECTORS if dtype in subject.dtypes):
        array = np.arange(6).reshape(2, 3).astype(host_dtype(dtype))
        subject.given(shown(array))
        expect_equal(isoeval.fingerprint(subject.tensor(array)), VECTORS[dtype])
    for tensor, array in subject.all_tensors():
        encoding = expected_encoding(array)
        expect_equal(isoeval.fingerprint(tensor), xxhash.xxh3_128_hexdigest(encoding))
        expect_equal(isoeval.fingerprint(tensor, algorithm="sha256"), hashlib.sha256(encoding).hexdigest())


@rule("HASH-005", "tensors", call="tensors.hash_into(x, update)")
def large_tensors_are_read_whole(subject: Subject) -> None:
    """Every byte of a large tensor is fed, and from a device in chunks of 16 MiB at most."""
    array = array_of("float32", (2, 2100, 2100))
    subject.given("float32 (2, 2100, 2100) of random bits")
    chunks = _chunks(subject, subject.tensor(array))
    expect_equal(xxhash.xxh3_128_hexdigest(b"".join(chunks)), xxhash.xxh3_128_hexdigest(array.tobytes()))
    largest = max(map(len, chunks))
    expect(subject.device == "cpu" or largest <= 16 * 1024**2, f"a chunk of {largest:,} bytes", "16 MiB at most")


@rule("HASH-006", "tensors", call="isoeval.fingerprint(x)")
def follows_changes_in_place(subject: Subject) -> None:
    """A tensor's fingerprint follows a change of one element in place."""
    subject.require_mutable()
    array = np.ones(1000, "float32")
    tensor = subject.tensor(array)
    isoeval.fingerprint(tensor)
    array[617] = 2
    subject.given("1,000 ones, fingerprinted, whose element 617 then becomes 2")
    subject.kit.overwrite(tensor, array)
    expect_equal(isoeval.fingerprint(tensor), xxhash.xxh3_128_hexdigest(expected_encoding(array)))
