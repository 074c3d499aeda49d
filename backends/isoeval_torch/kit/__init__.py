"""The conformance kit for PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from isoeval_torch.framework import torch
from isoeval_torch.kit.caching import CachingKit
from isoeval_torch.kit.layers import LayersKit
from isoeval_torch.kit.loaders import LoadersKit
from isoeval_torch.kit.metrics import MetricsKit
from isoeval_torch.kit.precision import PrecisionKit
from isoeval_torch.kit.runners import RunnersKit
from isoeval_torch.kit.tensors import TensorsKit


class TorchKit(TensorsKit, LayersKit, CachingKit, LoadersKit, RunnersKit, MetricsKit, PrecisionKit):
    def subgroup(self, ranks: Sequence[int]) -> Any:
        return torch.distributed.new_group(list(ranks))

    def data_parallel(self, model: Any) -> Any:
        return torch.nn.parallel.DistributedDataParallel(model)
