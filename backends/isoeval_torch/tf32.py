"""Turning TF32 off for a while, under either of torch's two interfaces to it.

The newer interface has a tree of settings, each of which follows its parent unless it is set. The older one's getters
raise if the two disagree, and a model may call them, as ``torch.backends.cudnn.flags`` does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from isoeval_torch.framework import torch

_backends: Any = torch.backends
_INHERITED = "none"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have float32 operations compute in float32, and then leave every setting as it was."""
    with ExitStack() as undo:
        # cuDNN's default is a state that nothing can set again. Without cuDNN, its work follows the matmul setting.
        undo.callback(setattr, _backends.cudnn, "enabled", _backends.cudnn.enabled)
        _backends.cudnn.enabled = False
        lowered = [chain for chain in _chains() if chain[-1].fp32_precision not in ("ieee", _INHERITED)]
        for chain in lowered:
            undo.callback(setattr, chain[-1], "fp32_precision", _own_value(chain))
        if (before := _matmul_precision()) != "highest":
            for chain in (chain for chain in _chains() if chain not in lowered):  # The older setter changes them too.
                undo.callback(setattr, chain[-1], "fp32_precision", _own_value(chain))
            undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        for chain in lowered:
            chain[-1].fp32_precision = "ieee"
        yield


def _chains() -> list[tuple[Any, ...]]:
    """Return each operation's setting, after those that it may inherit from. torch before 2.9 has none."""
    if not hasattr(_backends.cudnn, "conv"):
        return []
    onednn = [(_backends, getattr(_backends.mkldnn, name)) for name in ("matmul", "conv", "rnn")]
    return [(_backends, _backends.cudnn, _backends.cuda.matmul), *onednn]  # cudnn's is the setting for all of CUDA.


def _own_value(chain: tuple[Any, ...]) -> str:
    """Return what the last setting of a chain is set to. Its getter gives what it inherits, so see if it follows."""
    *parents, setting = chain
    value: str = setting.fp32_precision
    if not parents or value == _INHERITED:
        return value
    before = _own_value(tuple(parents))
    parents[-1].fp32_precision = "tf32" if value == "ieee" else "ieee"
    follows = setting.fp32_precision != value
    parents[-1].fp32_precision = before
    return _INHERITED if follows else value


def _matmul_precision() -> str:
    """Return the older interface's setting."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        return "high" if _backends.cuda.matmul.allow_tf32 else "highest"
    return "highest"
