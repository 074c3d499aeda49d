"""The conformance kit for Paddle."""

from __future__ import annotations

from collections.abc import Sequence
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
