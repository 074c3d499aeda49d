"""torch.distributed as an engine. torch is imported only to join or use a group, not to start ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isoeval.plugin_api import Launch, RankError

if TYPE_CHECKING:
    from isoeval_torch.channel import TorchChannel

_STORE = "ISOEVAL_TORCH_STORE"


class TorchCollectives:
    def __init__(self) -> None:
        self._channels: dict[Any, TorchChannel] = {}

    def missing(self) -> str | None:
        return None

    def current(self) -> TorchChannel | None:
        dist = _initialised()
        return None if dist is None else self.wrap(dist.group.WORLD)

    def wrap(self, group: Any) -> TorchChannel | None:
        dist = _initialised()
        if dist is None or not isinstance(group, dist.ProcessGroup):
            return None
        if group not in self._channels:
            from isoeval_torch.channel import TorchChannel

            self._channels[group] = TorchChannel(group)
        return self._channels[group]

    def join(self, launch: Launch, timeout: float) -> TorchChannel:
        from isoeval_torch.framework import torch

        if _STORE not in os.environ and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise RankError("Set MASTER_ADDR and MASTER_PORT to the host of rank 0 and a free port on it.")
        # gloo also for a model on a GPU: the ranks of a run exchange only indices and metrics.
        torch.distributed.init_process_group(
            "gloo", os.environ.get(_STORE, "env://"), timedelta(seconds=timeout), launch.size, launch.rank
        )
        channel = self.current()
        assert channel is not None
        return channel

    def commands(self, command: Sequence[str], count: int, scratch: Path) -> list[tuple[list[str], dict[str, str]]]:
        # A store in a file, because torch's TCP store listens on every interface.
        common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), _STORE: f"file://{scratch}/store"}
        return [(list(command), {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in range(count)]


def _initialised() -> Any:
    dist = sys.modules.get("torch.distributed")
    initialised = getattr(dist, "is_initialized", None)
    # After paddle.enable_compat(), this module is Paddle's.
    return dist if initialised and initialised.__module__.startswith("torch") and initialised() else None
