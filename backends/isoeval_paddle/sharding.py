"""Watching Paddle's collectives. Its parallel layers hold plain tensors, so ``model_group=`` states their ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from isoeval.plugin_api import OnCollective, watching_calls
from isoeval_paddle.framework import paddle

_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


class PaddleSharding:
    @contextmanager
    def watch(self, on_collective: OnCollective) -> Iterator[None]:
        def on_call(gathers: bool, process_group: Any, *_: Any) -> None:
            groups = paddle.distributed.communication.group._GroupManager.group_map_by_id.values()
            known = (group.ranks for group in groups if group.process_group is process_group)
            on_collective(next(known, range(paddle.distributed.get_world_size())), gathers)

        with ExitStack() as stack:
            for name in [name for name in vars(paddle.base.core.ProcessGroup) if name.startswith(_COLLECTIVES)]:
                watcher = partial(on_call, name.startswith("all_gather"))
                stack.enter_context(watching_calls(paddle.base.core.ProcessGroup, name, watcher))
            yield
