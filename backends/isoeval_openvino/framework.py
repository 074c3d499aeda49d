"""Imports OpenVINO for the rest of this backend. The import reports usage, unless that is turned off first."""

from isoeval.plugin_api import default_variable

__all__ = ["core", "ov"]

with default_variable("OPENVINO_TELEMETRY_OPTOUT", "1"):
    import openvino as ov

core = ov.Core()
# Mapped weights would change, or crash the process, when the model is exported again to the same path.
core.set_property({"ENABLE_MMAP": False})
