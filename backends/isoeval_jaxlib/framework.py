"""The import of JAX, for the rest of this backend."""

from importlib import import_module
from typing import Any

import jax

__all__ = ["enable_x64", "jax"]

# Without it, JAX cuts 64-bit values to 32 bits without a word.
enable_x64: Any = getattr(jax, "enable_x64", None) or import_module("jax.experimental").enable_x64
