"""Rules for the plugin, and for what loading it does to the process."""

from __future__ import annotations

import logging
import os
import signal
import sys
from typing import Any

import isoeval
from isoeval_conformance.expectations import expect, expect_equal
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject


@rule("PLUGIN-001", fresh=True, call="isoeval.list_backends(), and the modules that are then imported")
def listing_is_light(subject: Subject) -> None:
    """Listing and choosing the backend does not import its framework."""
    before = set(sys.modules)
    subject.given("list_backends(), then get_backend()")
    isoeval.list_backends()
    expect_equal([name for name in subject.backend.versions if name not in before], [])


@rule("PLUGIN-002", fresh=True, call="each capability's import")
def loading_changes_nothing(subject: Subject) -> None:
    """Loading the backend leaves signal handlers, logging, subnormal floats and thread settings as they were."""
    handled = []
    previous = signal.signal(signal.SIGTERM, lambda *_: handled.append(True))
    os.environ.pop("OMP_NUM_THREADS", None)
    before = _settings()
    subject.given("loading every capability")
    for capability in subject.backend.capabilities:
        getattr(subject.backend, capability)
    after = _settings()
    changed = [name for name in before if before[name] != after[name]]
    expect_equal({name: after[name] for name in changed}, {name: before[name] for name in changed})
    # A handler that was installed from C does not show in signal.getsignal().
    subject.given("SIGTERM, for which a handler was installed before the backend was loaded")
    signal.raise_signal(signal.SIGTERM)
    expect(bool(handled), "the handler did not run", "the handler runs")
    signal.signal(signal.SIGTERM, previous)


@rule("PLUGIN-003", call="getattr(backend, capability)")
def capabilities_load(subject: Subject) -> None:
    """The backend declares at least one capability, and each loads with all its methods."""
    expect(bool(subject.backend.capabilities), "no capability", "at least one")
    for capability in subject.backend.capabilities:
        subject.given(f"the capability {capability!r}")
        getattr(subject.backend, capability)


def _settings() -> dict[str, Any]:
    return {
        **{number.name: signal.getsignal(number) for number in signal.Signals},
        **{name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")},
        "root logging handlers": list(logging.root.handlers),
        "half of the smallest normal float": (sys.float_info.min / 2).hex(),
        "root logging level": logging.root.level,
    }
