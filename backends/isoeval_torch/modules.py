"""PyTorch modules: modes, numeric state and copies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from isoeval.plugin_api import Layer
from isoeval_torch.framework import torch
from isoeval_torch.layers import describe_layer, walk


class TorchModules:
    def is_module(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def unwrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return module.module if isinstance(module, torch.nn.parallel.DistributedDataParallel) else module

    def forward_of(self, module: torch.nn.Module) -> Callable[..., Any]:
        return module.forward

    @contextmanager
    def inference(self, module: torch.nn.Module | None) -> Iterator[None]:
        modes = [] if module is None else [(inner, inner.training) for inner in module.modules()]
        try:
            if module is not None:
                _set_mode(module, False)
            # Not inference_mode(): a tensor that the module makes and keeps, such as a lazy weight or a table
            # of positions, could then never be trained with.
            with torch.no_grad():
                yield
        finally:
            # Parents come first, so each module that differs from its parent has the last word.
            for inner, training in modes:
                if inner.training != training:
                    _set_mode(inner, training)

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def numeric_state(self) -> dict[str, Any]:
        backends: Any = torch.backends
        return {
            "threads": torch.get_num_threads(),
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "autocast": {
                kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
                for kind in ("cpu", "cuda")
                if torch.is_autocast_enabled(kind)
            },
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "onednn": bool(backends.mkldnn.enabled),
            "cudnn": bool(backends.cudnn.enabled),
            "float32_precision": _float32_precision(backends),
        }

    def layers(self, module: torch.nn.Module) -> list[Layer]:
        return [describe_layer(path, inner) for path, inner in walk("", module)]

    def copy_to(self, module: torch.nn.Module, device: str) -> torch.nn.Module:
        return copy.deepcopy(module).to(device)


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    # Through train(), because adapters such as LoRA merge and unmerge their weights there.
    try:
        module.train(training)
    except NotImplementedError:  # An exported program's module: its mode is fixed in its graph.
        return
    module.training = training


def _float32_precision(backends: Any) -> list[str]:
    # Where torch has a setting for each operation, its older getters raise once one of those is set.
    if not hasattr(backends, "fp32_precision"):
        return [torch.get_float32_matmul_precision(), "tf32" if backends.cudnn.allow_tf32 else "ieee"]
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    return [setting.fp32_precision.replace("none", "ieee") for setting in settings]
