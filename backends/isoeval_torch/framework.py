"""Imports torch for the rest of this backend."""

import torch

from isoeval.plugin_api import BackendError

__all__ = ["torch"]

if not torch.Tensor.__module__.startswith("torch"):
    raise BackendError(
        "'import torch' gives Paddle's stand-in here, not PyTorch, as it does after paddle.enable_compat(). "
        "Call paddle.disable_compat() first, or use the paddle backend."
    )
