"""Rules for tensors on their way to and from the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import isoeval
from isoeval import UnsupportedError
from isoeval.plugin_api import CARRIERS, DTYPES, host_dtype
from isoeval_conformance.expectations import NotApplicable, expect, expect_bits, expect_equal, expect_refusal, shown
from isoeval_conformance.inputs import array_of
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject


def _readers(subject: Subject) -> dict[str, Callable[[Any], Any]]:
    tensors = subject.tensors
    return {
        "describe": tensors.describe,
        "to_host": tensors.to_host,
        "clone": tensors.clone,
        "hash_into": lambda tensor: tensors.hash_into(tensor, lambda chunk: None),
    }


@rule("TENSOR-001", "tensors", each=lambda backend: DTYPES, call="tensors.to_host(x), tensors.from_host(array)")
def dtype_crosses_both_ways(subject: Subject, dtype: str) -> None:
    """A declared dtype keeps its bits to and from the host, 0-d and empty too, and an undeclared one is refused."""
    try:
        host_dtype(dtype)
    except UnsupportedError as error:
        raise NotApplicable(str(error)) from None
    if dtype not in subject.tensors.dtypes:
        subject.given(f"from_host of {shown(array_of(dtype, (2,)))}, a dtype that is not declared")
        expect_refusal(UnsupportedError, subject.tensors.from_host, array_of(dtype, (2,)))
        try:
            tensor = subject.kit.tensor(array_of(dtype, (2,)))
        except Exception:  # The framework has no such tensor to refuse.
            raise NotApplicable(f"it has no {dtype}") from None
        for name, read in _readers(subject).items():
            subject.given(f"{name} of a {dtype} tensor, a dtype that is not declared")
            if subject.kit.values(tensor).dtype.name == dtype:
                expect_refusal(UnsupportedError, read, tensor)
        raise NotApplicable(f"it has no {dtype}")
    for tensor, array in subject.plain_tensors([dtype]):
        expect_bits(subject.tensors.to_host(tensor), array)
        subject.expect_tensor(subject.tensors.from_host(array.copy()), array)


@rule("TENSOR-002", "tensors", call="tensors.dtypes, tensors.is_tensor(x)")
def recognises_its_own(subject: Subject) -> None:
    """The backend declares only known dtypes, and recognises its own tensors and nothing else."""
    expect(
        bool(subject.dtypes) and len(subject.dtypes) == len(subject.tensors.dtypes),
        shown(subject.tensors.dtypes),
        f"some of {DTYPES}",
    )
    for tensor, _ in subject.all_tensors():
        expect_equal({"is_tensor": subject.tensors.is_tensor(tensor)}, {"is_tensor": True})
        subject.expect_own(tensor)
    for other in (1, 1.5, "text", None, [1.0], {"x": 1}, object()):
        subject.given(f"is_tensor({other!r})")
        expect_equal(subject.tensors.is_tensor(other), False)


@rule("TENSOR-003", "tensors", call="tensors.describe(x)")
def describes_truly(subject: Subject) -> None:
    """describe gives the true dtype and shape."""
    for tensor, array in subject.all_tensors():
        expect_equal(tuple(subject.tensors.describe(tensor)), (array.dtype.name, array.shape))


@rule("TENSOR-004", "tensors", call="tensors.to_host(x)")
def views_reach_the_host(subject: Subject) -> None:
    """Strided, offset and transposed views reach the host with their own values."""
    for cases in (subject.views(), subject.random_views()):
        for tensor, array in cases:
            expect_bits(subject.tensors.to_host(tensor), array)


@rule("TENSOR-005", "tensors", call="tensors.to_host(x)")
def oddities_reach_the_host(subject: Subject) -> None:
    """The framework's unusual tensors, such as lazy negations and those that need gradients, reach the host."""
    if not subject.kit.oddities():
        raise NotApplicable("its kit knows no unusual tensor")
    for tensor, array in subject.oddities():
        expect_bits(subject.tensors.to_host(tensor), array)


@rule("TENSOR-006", "tensors", call="tensors.to_host(x)")
def no_copy_on_the_cpu(subject: Subject) -> None:
    """to_host does not copy a contiguous CPU tensor."""
    for dtype in subject.dtypes:
        subject.given(f"a {dtype} tensor of shape (64, 64)")
        tensor = subject.kit.tensor(array_of(dtype, (64, 64)))
        array = subject.tensors.to_host(tensor)
        expect(array.ctypes.data == subject.kit.address(tensor), "a copy", "a view of the tensor's memory")


@rule("TENSOR-007", "tensors", call="tensors.from_host(array)")
def takes_any_host_layout(subject: Subject) -> None:
    """from_host takes reversed, transposed, broadcast, unaligned and read-only arrays, and misreads no byte order."""
    for dtype in subject.dtypes:
        array = array_of(dtype, (4, 6))
        layouts = {
            "reversed": array[::-1, ::-1],
            "transposed": array.T,
            "strided": array[1:, ::2],
            "broadcast": np.broadcast_to(array[0], (4, 6)),
            "with a new axis": array[:, None],
            "unaligned": np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1),
            "read-only": np.frombuffer(array.tobytes(), array.dtype),
        }
        for layout, view in layouts.items():
            subject.given(f"{layout}: {shown(view)}")
            subject.expect_tensor(subject.tensors.from_host(view), view)
        if dtype not in CARRIERS:
            subject.given(f"big-endian: {shown(array)}")
            with suppress(TypeError, ValueError, UnsupportedError):  # It may refuse: isoeval gives it none.
                subject.expect_tensor(subject.tensors.from_host(array.astype(array.dtype.newbyteorder())), array)


@rule("TENSOR-008", "tensors", call="tensors.from_host(array), and a write to the result")
def read_only_stays_unchanged(subject: Subject) -> None:
    """Writing to a tensor that was made from a read-only array does not change the array."""
    subject.require_mutable()
    array = np.ones(16, "float32")
    array.flags.writeable = False
    subject.given(f"read-only: {shown(array)}")
    tensor = subject.tensors.from_host(array)
    with suppress(ValueError):  # A framework that has read-only tensors may refuse the write.
        subject.kit.overwrite(tensor, np.zeros(16, "float32"))
    expect_bits(array, np.ones(16, "float32"))


@rule("TENSOR-009", "tensors", call="tensors.clone(x)")
def clones_are_equal(subject: Subject) -> None:
    """A clone has the tensor's dtype, shape, bits and device, and needs no gradient."""
    for tensor, array in subject.all_tensors():
        clone = subject.tensors.clone(tensor)
        subject.expect_tensor(clone, array)
        if subject.kit.has("needs_gradient"):
            expect_equal({"needs a gradient": subject.kit.needs_gradient(clone)}, {"needs a gradient": False})
        if "devices" in subject.backend.capabilities and array.size:
            expect_equal(subject.backend.devices.device_of(clone), subject.backend.devices.device_of(tensor))


@rule("TENSOR-010", "tensors", call="tensors.clone(x)")
def clones_are_apart(subject: Subject) -> None:
    """A clone shares no memory with the tensor."""
    ones = np.ones((4, 6), "float32")
    for text, index in (("x", (slice(None),)), ("x[1:]", (slice(1, None),))):
        subject.given(f"a clone of {text}, where x is {shown(ones)} and then changes")
        tensor = subject.tensor(ones)
        view = subject.kit.view(tensor, index)
        clone = subject.tensors.clone(view)
        if subject.kit.mutable:
            subject.kit.overwrite(tensor, ones * 2)
        subject.expect_tensor(clone, ones[index])
    for tensor, array in subject.all_tensors():
        clone = subject.tensors.clone(tensor)
        apart = not array.size or subject.kit.address(clone) != subject.kit.address(tensor)
        expect(apart, "a clone at the same address", "memory of its own")


@rule("TENSOR-011", "tensors", call="each method of tensors")
def reading_changes_nothing(subject: Subject) -> None:
    """No method changes the values, address, strides or gradient state of the tensor that it is given."""
    for tensor, array in subject.all_tensors():
        given = subject.input
        before = subject.kit.address(tensor), subject.kit.state(tensor)
        for name, read in _readers(subject).items():
            subject.given(f"address and state after {name} of {given}")
            read(tensor)
            expect_equal((subject.kit.address(tensor), subject.kit.state(tensor)), before)
        subject.expect_tensor(tensor, array)


@rule("TENSOR-012", "tensors", call="each method of tensors")
def unreadables_are_refused(subject: Subject) -> None:
    """A tensor without plain values, such as a sparse, quantised or meta one, gets an UnsupportedError."""
    if not (unreadables := subject.kit.unreadables()):
        raise NotApplicable("its kit knows no such tensor")
    calls = {**_readers(subject), "fingerprint": isoeval.fingerprint, "convert": lambda t: isoeval.convert(t, "numpy")}
    for text, tensor in unreadables.items():
        for name, call in calls.items():
            subject.given(f"{name} of {text}")
            expect_refusal(UnsupportedError, call, tensor)


@rule("TENSOR-013", "tensors", call="tensors.to_host(x), tensors.from_host(array)")
def memory_outlives_its_source(subject: Subject) -> None:
    """An array or tensor that shares memory stays valid after its source is dropped."""
    array = array_of("float32", (256, 256))
    subject.given(f"{shown(array)}, whose source is dropped while other memory is filled")
    host, tensor = subject.tensors.to_host(subject.tensor(array)), subject.tensors.from_host(array.copy())
    filler = [(subject.tensor(np.zeros_like(array)), np.ones_like(array)) for _ in range(8)]
    expect_bits(host, array)
    subject.expect_tensor(tensor, array)
    del filler


@rule("TENSOR-014", "tensors", call="tensors.from_host(tensors.to_host(x)[1:])")
def round_trips_can_be_freed(subject: Subject) -> None:
    """A tensor that has been to the host and back several times has its values, and can be freed."""
    array = array_of("float32", (8, 4))
    subject.given(f"{shown(array)}, three times to the host and back, and then dropped")
    tensor = subject.tensors.from_host(array.copy())
    for _ in range(3):
        tensor = subject.tensors.from_host(subject.tensors.to_host(tensor)[1:])
    subject.expect_tensor(tensor, array[3:])
    del tensor


@rule("TENSOR-015", "tensors", call="isoeval.evaluate(function, x, backend=name)")
def functions_can_be_evaluated(subject: Subject) -> None:
    """evaluate takes the backend's tensors as data, gives them to a function, and stores those that it returns."""
    array = array_of("float32", (5, 2))
    subject.given(f"a function that returns its input, on {shown(array)} in batches of 2")

    def identity(x: Any) -> Any:
        subject.expect_own(x)
        return x

    run = isoeval.evaluate(identity, subject.tensor(array), backend=subject.name, batch_size=2, device=subject.device)
    expect_bits(run.read("outputs/output"), array)


@rule("TENSOR-016", "tensors", call="tensors.strides(x)")
def strides_are_true(subject: Subject) -> None:
    """strides gives the steps, in elements, of the memory that to_host shares."""
    tensor = subject.kit.tensor(np.zeros((2, 3, 4), "float32"))
    subject.given("float32 (2, 3, 4), and its transpose")
    expect_equal(tuple(subject.tensors.strides(tensor)), (12, 4, 1))
    transposed = subject.kit.transpose(tensor)
    is_view = subject.kit.address(transposed) == subject.kit.address(tensor)
    expect_equal(tuple(subject.tensors.strides(transposed)), (1, 4, 12) if is_view else (6, 2, 1))
