"""What the conformance rules need from PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from isoeval_torch.framework import torch
from isoeval_torch.kit.caching import CachingKit
from isoeval_torch.kit.layers import LayersKit
from isoeval_torch.kit.loaders import LoadersKit
from isoeval_torch.kit.runners import RunnersKit
from isoeval_torch.kit.tensors import TensorsKit


class TorchKit(TensorsKit, LayersKit, CachingKit, LoadersKit, RunnersKit):
    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        metric = import_module("torchmetrics").Accuracy("multiclass", num_classes=classes)
        metric.update(torch.eye(classes)[:1], torch.tensor([1]))
        return metric, lambda: float(metric.compute())

    def subgroup(self, ranks: Sequence[int]) -> Any:
        return torch.distributed.new_group(list(ranks))

    def data_parallel(self, model: Any) -> Any:
        return torch.nn.parallel.DistributedDataParallel(model)
