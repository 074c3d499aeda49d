"""The kit's metric objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isoeval_paddle.framework import paddle


class MetricsKit:
    def used_accuracy(self, classes: int) -> tuple[Any, Callable[[], float]]:
        metric = paddle.metric.Accuracy()
        metric.update(metric.compute(paddle.eye(classes)[:1], paddle.to_tensor([1])))
        return metric, metric.accumulate

    def metric_samples(self) -> dict[str, tuple[Any, dict[str, Any], int, float]]:
        scores, labels = paddle.eye(2).tile([2, 1]), paddle.to_tensor([0, 1, 1, 1])
        binary = {"preds": paddle.to_tensor([0.9, 0.2, 0.7, 0.1]), "labels": labels}
        sequences = {"pred": scores.reshape([2, 2, 2]), "label": labels.reshape([2, 2])}
        return {
            "an accuracy of labels in a row": (paddle.metric.Accuracy(), {"pred": scores, "label": labels}, -1, 0.75),
            "an accuracy of one-hot labels": (paddle.metric.Accuracy(), {"pred": scores, "label": scores}, -1, 1.0),
            "an accuracy of sequences": (paddle.metric.Accuracy(), sequences, -1, 0.75),
            "a metric without a compute method": (paddle.metric.Precision(), binary, -1, 0.5),
            "a metric that names no parameters": (_Unnamed(), binary, -1, 0.5),
        }


class _Unnamed(paddle.metric.Precision):
    def update(self, *arrays: Any) -> None:
        super().update(*(array.copy() for array in arrays))
