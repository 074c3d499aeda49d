"""The conformance kit for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isoeval.plugin_api import Array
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

    def collective_calls(self, group: Any) -> dict[str, Callable[[], Any]]:
        from torch.distributed import _functional_collectives as functional

        dist, size = torch.distributed, group.size()
        return {
            "all_reduce": lambda: dist.all_reduce(torch.ones(1), group=group),
            "all_gather": lambda: dist.all_gather(list(torch.ones(size, 1)), torch.ones(1), group),
            "broadcast": lambda: dist.broadcast(torch.ones(1), 0, group),
            "barrier": lambda: dist.barrier(group),
            "functional all_reduce": lambda: functional.all_reduce(torch.ones(1), "sum", group) + 1,
        }

    def gathering_model(self, weights: Mapping[str, Array]) -> Any:
        from torch.distributed import fsdp

        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        model = self.model(weights)
        for path in ("conv", "fc", ""):
            fsdp.fully_shard(model.get_submodule(path), mesh=mesh)
        return model

    def sharded_models(self, weight: Array) -> dict[str, Any]:
        from torch.distributed import fsdp, tensor
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        def linear() -> torch.nn.Linear:
            layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
            layer.weight.data = torch.tensor(weight)
            return layer

        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        styles = {
            "tensor": ColwiseParallel(use_local_output=False),
            "local": ColwiseParallel(),
            "sum": RowwiseParallel(
                input_layouts=tensor.Replicate(), output_layouts=tensor.Partial(), use_local_output=False
            ),
        }
        models = {name: parallelize_module(linear(), mesh, style) for name, style in styles.items()}
        return {**models, "data": fsdp.fully_shard(linear(), mesh=mesh)}
