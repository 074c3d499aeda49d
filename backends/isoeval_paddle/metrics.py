"""The metric objects of ``paddle.metric``."""

from __future__ import annotations

import copy
from typing import Any

from isoeval.plugin_api import MetricCopy, signature_of
from isoeval_paddle.framework import paddle


class PaddleMetrics:
    def is_metric(self, value: object) -> bool:
        return isinstance(value, paddle.metric.Metric)

    def empty_copy(self, metric: Any) -> MetricCopy:
        twin = copy.deepcopy(metric)
        twin.reset()

        def update(*arguments: Any) -> None:
            # Accuracy takes the last axis of labels for one-hot rows, unless that axis has the length 1.
            if isinstance(twin, paddle.metric.Accuracy) and arguments[1].ndim == arguments[0].ndim - 1:
                arguments = arguments[0], arguments[1].unsqueeze(-1)
            # As paddle.Model does: compute takes tensors, and update its results as arrays.
            results = twin.compute(*arguments)
            results = results if isinstance(results, (list, tuple)) else [results]
            twin.update(*(result.numpy() if isinstance(result, paddle.Tensor) else result for result in results))

        return MetricCopy(
            _required(twin.compute) or _required(twin.update) or ["preds", "labels"], update, twin.accumulate
        )


def _required(method: Any) -> list[str]:
    parameters = signature_of(method).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
