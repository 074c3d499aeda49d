"""Exchanging bytes within a torch process group."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from isoeval.plugin_api import Array, RanksLostError
from isoeval_torch.framework import torch

# gloo keeps messages with different tags apart, so ours cannot be taken for the program's own.
_TAG = 0x150E


class TorchChannel:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._meetings: Counter[int] = Counter()
        self.rank: int = group.rank()
        self.size: int = group.size()
        # Not get_backend(), which after a bare init_process_group() says "undefined", and on a GPU host means NCCL.
        on_host = "cpu:" in torch.distributed.get_backend_config(group)
        self._device = None if on_host else getattr(group, "bound_device_id", None) or torch.cuda.current_device()

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        if self._device is not None:
            self.meet({*sends, *receives}, timeout)
            self._exchange_on_device(sends, receives, timeout)
            return
        deadline, pending, lost = time.monotonic() + timeout, [], set()
        for post, buffers in ((self._group.recv, receives), (self._group.send, sends)):
            for peer, buffer in buffers.items():
                try:
                    pending.append((peer, post([self._tensor(buffer)], peer, _TAG)))
                except RuntimeError:
                    lost.add(peer)
        for peer, work in pending:
            # Once a rank is lost, the others get a moment to hear from us, but a late one is not waited for.
            left = min(deadline - time.monotonic(), 2.0 if lost else timeout)
            started = time.monotonic()
            try:
                work.wait(timedelta(seconds=max(left, 0.01)))
            except RuntimeError:
                if time.monotonic() - started >= 0.9 * left:  # A timeout closes every connection of the group.
                    raise RanksLostError(sorted(lost) or [peer], timed_out=not lost) from None
                lost.add(peer)
        if lost:
            raise RanksLostError(sorted(lost), timed_out=False)

    def abandon(self, code: int) -> None:
        """Do nothing: torch does not wait for other ranks at exit."""

    def meet(self, peers: set[int], timeout: float) -> None:
        """Rendezvous with some ranks on the group's store, since NCCL kills the process if a message times out."""
        store, deadline = self._group.get_group_store(), time.monotonic() + timeout
        self._meetings.update(peers)
        for peer in peers:
            store.set(f"isoeval/{self.rank}/{peer}/{self._meetings[peer]}", "here")
        awaited = {peer: f"isoeval/{peer}/{self.rank}/{self._meetings[peer]}" for peer in sorted(peers)}
        while awaited := {peer: key for peer, key in awaited.items() if not store.check([key])}:
            if time.monotonic() > deadline:
                raise RanksLostError(list(awaited), timed_out=True)
            time.sleep(0.002)

    def _tensor(self, buffer: Array) -> Any:
        return torch.from_numpy(buffer if buffer.flags.writeable else buffer.copy())

    def _exchange_on_device(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        dist = torch.distributed
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            outgoing = {peer: self._tensor(buffer).cuda() for peer, buffer in sends.items()}
            incoming = {peer: torch.empty(len(b), dtype=torch.uint8, device="cuda") for peer, b in receives.items()}
            operations = [
                dist.P2POp(operation, tensor, dist.get_global_rank(self._group, peer), self._group)
                for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
                for peer, tensor in tensors.items()
            ]
            works, deadline = dist.batch_isend_irecv(operations), time.monotonic() + timeout
            while not all(work.is_completed() for work in works):
                if time.monotonic() > deadline:
                    raise RanksLostError([], timed_out=True)  # NCCL does not say which.
                time.sleep(0.0005)
            for work in works:
                work.wait()
            for peer, tensor in incoming.items():
                self._tensor(receives[peer]).copy_(tensor)
