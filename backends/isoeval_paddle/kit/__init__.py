"""The conformance kit for Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from isoeval_paddle.framework import paddle
from isoeval_paddle.kit.caching import CachingKit
from isoeval_paddle.kit.layers import LayersKit
from isoeval_paddle.kit.loaders import LoadersKit
from isoeval_paddle.kit.metrics import MetricsKit
from isoeval_paddle.kit.precision import PrecisionKit
from isoeval_paddle.kit.runners import RunnersKit
from isoeval_paddle.kit.tensors import TensorsKit


class PaddleKit(TensorsKit, LayersKit, CachingKit, LoadersKit, RunnersKit, MetricsKit, PrecisionKit):
    def subgroup(self, ranks: Sequence[int]) -> Any:
        return paddle.distributed.new_group(list(ranks))

    def data_parallel(self, model: Any) -> Any:
        return paddle.DataParallel(model)

    def collective_calls(self, group: Any) -> dict[str, Callable[[], Any]]:
        dist = paddle.distributed
        return {
            "all_reduce": lambda: dist.all_reduce(paddle.ones([1]), group=group),
            "all_gather": lambda: dist.all_gather([], paddle.ones([1]), group),
            "broadcast": lambda: dist.broadcast(paddle.ones([1]), 0, group),
        }
