"""The metric objects of torchmetrics."""

from __future__ import annotations

import copy
import re
import sys
from typing import Any

from isoeval.plugin_api import MetricCopy, signature_of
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

        is_text = any(type(part).__module__.startswith("torchmetrics.text.") for part in parts)
        # BLEU and its kin would take each letter of a single reference for a reference.
        wants_lists = any("Sequence[Sequence[str]]" in _signature_text(part.update) for part in parts)

        def update(*arguments: Any) -> None:
            given = [_to(argument, device) for argument in arguments]
            if wants_lists:
                given[1] = [[references] if isinstance(references, str) else references for references in given[1]]
            with torch.no_grad():
                twin.update(*given[:2], **dict(zip(parameters[2:], given[2:], strict=False)))

        return MetricCopy(parameters, update, twin.compute, class_axis=-1 if is_text else 1)


def _signature_text(update: Any) -> str:
    return re.sub(r"[\w.]+\.", "", str(signature_of(update)))


def _required(update: Any) -> list[str]:
    parameters = signature_of(update).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def _to(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_to(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
