"""Rules for devices."""

from __future__ import annotations

import dataclasses
import re

import isoeval
from isoeval_conformance.expectations import expect, expect_equal, expect_refusal, shown
from isoeval_conformance.inputs import array_of
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject


@rule("DEVICE-001", "devices", call="devices.available()")
def one_spelling(subject: Subject) -> None:
    """The devices are listed once each, cpu first, and the others as kind:number, with cuda for gpu."""
    listed = subject.backend.devices.available()
    spelt = all(re.fullmatch(r"(?!gpu|cpu)[a-z_]+:\d+", device) for device in listed[1:])
    expect(
        listed[:1] == ["cpu"] and spelt and len(set(listed)) == len(listed), shown(listed), "such as ['cpu', 'cuda:0']"
    )


@rule("DEVICE-002", "devices", "tensors", call="devices.move(x, device), devices.device_of(x)")
def moving_keeps_bits(subject: Subject) -> None:
    """A tensor arrives on the device and back on the CPU with its bits, and the original stays where it was."""
    devices, device = subject.backend.devices, subject.backend.device(subject.device)
    for original, array in dataclasses.replace(subject, device="cpu").all_tensors():
        subject.given(f"{shown(array)}, in one of its layouts, to {device} and back")
        there = devices.move(original, device)
        back = devices.move(there, "cpu")
        expect_equal([devices.device_of(tensor) for tensor in (original, there, back)], ["cpu", device, "cpu"])
        subject.expect_tensor(back, array)


@rule("DEVICE-003", "devices", call="devices.synchronize(device)")
def synchronises(subject: Subject) -> None:
    """The CPU and the device under test can be synchronised."""
    for device in ("cpu", subject.backend.device(subject.device)):
        subject.given(f"synchronize({device!r})")
        subject.backend.devices.synchronize(device)


@rule("DEVICE-004", "devices", "tensors", call="isoeval.convert(array, name, device=device)")
def absent_devices_are_refused(subject: Subject) -> None:
    """Every listed device takes a tensor, and one that is not there gets a DeviceError."""
    array = array_of("float32", (2,))
    for device in subject.backend.devices.available():
        subject.given(f"convert(..., device={device!r})")
        tensor = isoeval.convert(array, subject.name, device=device.replace("cuda", "gpu"))
        expect_equal(subject.backend.devices.device_of(tensor), device)
    for device in ("cuda:999", "abacus", "cpu:7"):
        subject.given(f"convert(..., device={device!r})")
        expect_refusal(isoeval.DeviceError, isoeval.convert, array, subject.name, device=device)
