"""paddle.distributed as an engine. Paddle is imported only to join or use a group, not to start ranks."""

from __future__ import annotations

import io
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isoeval.plugin_api import Launch, RankError

if TYPE_CHECKING:
    from isoeval_paddle.channel import PaddleChannel


class PaddleCollectives:
    def __init__(self) -> None:
        self._channels: dict[int, PaddleChannel] = {}

    def missing(self) -> str | None:
        return None

    def current(self) -> PaddleChannel | None:
        dist = _initialised()
        return None if dist is None else self.wrap(dist.get_group())

    def wrap(self, group: Any) -> PaddleChannel | None:
        dist = _initialised()
        if dist is None or not isinstance(group, dist.communication.group.Group) or dist.get_rank() not in group.ranks:
            return None
        if group.id not in self._channels:
            from isoeval_paddle.channel import PaddleChannel

            self._channels[group.id] = PaddleChannel(group)
        return self._channels[group.id]

    def join(self, launch: Launch, timeout: float) -> PaddleChannel:
        if "PADDLE_TRAINERS_NUM" not in os.environ:
            if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise RankError("Set MASTER_ADDR and MASTER_PORT to the host of rank 0 and a free port on it.")
            os.environ.update(
                _variables(launch.rank, launch.size, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
            )
        # gloo also for a model on a GPU: the ranks of a run exchange only indices and metrics.
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        os.environ.setdefault("GLOG_minloglevel", "2")
        from isoeval_paddle.framework import paddle

        device = paddle.get_device()
        with redirect_stdout(io.StringIO()):  # It lists the flags that Paddle itself has changed.
            paddle.distributed.init_parallel_env()
        paddle.set_device(device)
        channel = self.current()
        assert channel is not None
        return channel

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        return [(list(command), _variables(rank, count, "127.0.0.1", port)) for rank in range(count)]


def _variables(rank: int, size: int, address: str, port: str) -> dict[str, str]:
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_MASTER": f"{address}:{port}",
        "PADDLE_CURRENT_ENDPOINT": f"{address}:{port}",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }


def _initialised() -> Any:
    # get_world_size() answers from the environment before any group exists.
    dist = sys.modules.get("paddle.distributed")
    return dist if dist is not None and dist.is_initialized() else None
