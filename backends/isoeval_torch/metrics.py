"""The metric objects of torchmetrics."""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any

from isoeval.plugin_api import MetricCopy
from isoeval_torch.framework import torch


class TorchMetrics:
    def is_metric(self, value: object) -> bool:
        library = sys.modules.get("torchmetrics")
        return library is not None and isinstance(value, (library.Metric, library.MetricCollection))

    def empty_copy(self, metric: Any) -> MetricCopy:
        groups = [getattr(part, "process_group", None) for part in metric.modules()]  # They cannot be copied.
        twin = copy.deepcopy(metric, {id(group): group for group in groups})
        twin.reset()
        parts = [part for part in twin.modules() if isinstance(part, sys.modules["torchmetrics"].Metric)]
        for part in parts:
            part.distributed_available_fn = lambda: False
        device = parts[0].device if parts else "cpu"
        # A collection or wrapper takes *args, and its members name them.
        parameters = max((_required(part.update) for part in parts), key=len, default=[]) or ["preds", "target"]

        def update(*arguments: Any) -> None:
            given = [_to(argument, device) for argument in arguments]
            with torch.no_grad():
                twin.update(*given[:2], **dict(zip(parameters[2:], given[2:], strict=False)))

        return MetricCopy(parameters, update, twin.compute)


def _required(update: Any) -> list[str]:
    parameters = inspect.signature(update).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def _to(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_to(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
