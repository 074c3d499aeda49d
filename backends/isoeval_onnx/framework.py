"""Imports ONNX Runtime for the rest of this backend, with telemetry off if isoeval is the first to import it."""

import os
import sys

__all__ = ["ort"]

_QUIET = "ORT_DISABLE_TELEMETRY"

if "onnxruntime" in sys.modules or _QUIET in os.environ:
    import onnxruntime as ort
else:
    os.environ[_QUIET] = "1"
    try:
        import onnxruntime as ort

        ort.disable_telemetry_events()
    finally:
        del os.environ[_QUIET]
