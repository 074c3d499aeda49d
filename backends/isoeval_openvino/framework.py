"""Imports OpenVINO for the rest of this backend. The import reports usage, unless that is turned off first."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from isoeval.plugin_api import default_variable

__all__ = ["core", "ov", "plain_errors"]

with default_variable("OPENVINO_TELEMETRY_OPTOUT", "1"):
    import openvino as ov

core = ov.Core()
# Mapped weights would change, or crash the process, when the model is exported again to the same path.
core.set_property({"ENABLE_MMAP": False})


@contextmanager
def plain_errors() -> Iterator[None]:
    """Put an error's reason on one line, without the places in OpenVINO's source that come before it."""
    try:
        yield
    except Exception as error:
        if type(error) is not RuntimeError and not type(error).__module__.startswith("openvino"):
            raise
        reason = re.sub(r"(?m)^(Exception from|Check '.*' failed at) \S+:\d+:?", "", str(error))
        raise RuntimeError(" ".join(reason.split())) from None
