"""The kit's metric objects."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from isoeval_torch.framework import torch


class MetricsKit:
    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        metric = import_module("torchmetrics").Accuracy("multiclass", num_classes=classes)
        metric.update(torch.eye(classes)[:1], torch.tensor([1]))
        return metric, lambda: float(metric.compute())

    def metric_samples(self) -> dict[str, tuple[Any, dict[str, Any], int, float]]:
        library, text, retrieval = (import_module(f"torchmetrics{part}") for part in ("", ".text", ".retrieval"))
        scores = {"preds": torch.tensor([0.9, 0.2, 0.3, 0.8]), "target": torch.tensor([1, 0, 1, 0])}
        queries = {**scores, "indexes": torch.tensor([0, 0, 1, 1])}
        sentences = {"preds": ["a cat sat down"], "target": ["a cat sat up"]}
        return {
            "a collection": (library.MetricCollection([library.Accuracy("binary")]), scores, 1, 0.5),
            "a wrapper": (library.Accuracy("binary") * 2, scores, 1, 1.0),
            "a metric with a third parameter": (retrieval.RetrievalMRR(), queries, 1, 0.75),
            "a metric with an optional parameter": (library.MeanMetric(), {"value": scores["preds"]}, 1, 0.55),
            "a metric that takes several references": (text.BLEUScore(n_gram=1), sentences, -1, 0.75),
            "the same, given several": (
                text.BLEUScore(n_gram=1),
                {**sentences, "target": [["a cat sat up", "a cat lay down"]]},
                -1,
                1.0,
            ),
            "a metric that takes one reference": (text.WordErrorRate(), sentences, -1, 0.25),
        }
