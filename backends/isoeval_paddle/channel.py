"""Exchanging bytes within a Paddle process group.

Paddle's gloo times out on a late rank after 30 s, whatever timeout is set. So two ranks first rendezvous on the group's
store, with our own deadline, and only then send. Paddle's gloo also numbers every operation of a group, and messages
between only some members would desynchronise that count. So each pair has a separate gloo group.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from isoeval.plugin_api import Array, RanksLostError, is_running
from isoeval_paddle import stores
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

_tensors = PaddleTensors()


class PaddleChannel:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._store, self._address = stores.connect_to_job()
        self._place = paddle.framework._current_expected_place()
        # A group of one rank has no engine, and -1 as its rank.
        self._on_host = group.nranks == 1 or group.backend.lower() == "gloo"
        self._pairs: dict[int, Any] = {}
        self._meetings = dict.fromkeys(range(group.nranks), 0)
        self._host = _host_number()
        self.rank: int = group.ranks.index(paddle.distributed.get_rank())
        self.size: int = group.nranks
        self._store.add(self._key("process", self.rank), self._host << 32 | os.getpid())

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array], timeout: float) -> None:
        peers = sorted({*sends, *receives})
        try:
            self._meet(peers, timeout)
        except (RuntimeError, ValueError, OSError):
            # The store has gone with the job's rank 0. That is no fault in a group that it is not part of.
            if 0 in self._group.ranks or not all(peer in self._pairs for peer in peers):
                raise RanksLostError(
                    [self._group.get_group_rank(0)] if 0 in self._group.ranks else [], timed_out=False
                ) from None
        if not self._on_host:
            self._exchange_on_device(sends, receives)
            return
        # Every rank takes its peers in ascending order, so that these blocking calls cannot wait in a circle.
        for peer in peers:
            if peer not in self._pairs:
                self._pairs[peer] = self._pair_with(peer)
        lost = []
        for peer in peers:
            pair, other = self._pairs[peer], int(peer > self.rank)
            steps = [(pair.send, sends), (pair.recv, receives)]
            try:
                for call, buffers in steps if other else reversed(steps):
                    if peer in buffers:
                        call(_tensors.from_host(buffers[peer]), other, True)
            except (RuntimeError, OSError):
                lost.append(peer)
        if lost:
            raise RanksLostError(lost, timed_out=False)

    def abandon(self, code: int) -> None:
        """Do nothing: Paddle does not wait for other ranks at exit."""

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("isoeval", self._group.id, *parts)))

    def _pair_with(self, peer: int) -> Any:
        # A new gloo group puts its addresses under the keys "0" and "1", whatever its id. In a store that an earlier
        # group has used, a rank can read the old ones and dial them. So each pair meets in a store of its own.
        key = self._key("pair", *sorted((self.rank, peer)))
        if self.rank > peer:  # The higher rank serves, since rank 0 may know its own host only as loopback.
            store, port = stores.serve(self._address)
            self._store.set(key, f"{self._address} {port}")
        else:
            host, port = self._store.get(key).decode().split()
            store = stores.connect(host, int(port))
        number = 2**30 + xxhash.xxh32_intdigest(key.encode()) % 2**30
        return paddle.base.core.ProcessGroupGloo.create(store, int(self.rank > peer), 2, number)

    def _meet(self, peers: list[int], timeout: float) -> None:
        for peer in peers:
            self._meetings[peer] += 1
            self._store.add(self._key(self.rank, peer), 1)
        started = time.monotonic()
        while peers := [
            peer for peer in peers if self._store.add(self._key(peer, self.rank), 0) < self._meetings[peer]
        ]:
            waited = time.monotonic() - started
            if waited > 0.1 and (ended := [peer for peer in peers if self._has_ended(peer)]):
                raise RanksLostError(ended, timed_out=False)
            if waited > timeout:
                raise RanksLostError(peers, timed_out=True)
            time.sleep(min(waited / 20, 0.02))

    def _has_ended(self, peer: int) -> bool:
        """Return whether a peer on this host has exited, which the store misses. Elsewhere, its launcher detects it."""
        host, pid = divmod(self._store.add(self._key("process", peer), 0), 2**32)
        return bool(host == self._host and not is_running(pid))

    def _exchange_on_device(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        dist = paddle.distributed
        paddle.set_device(f"gpu:{self._place.gpu_device_id()}")
        outgoing = {peer: paddle.to_tensor(buffer, place=self._place) for peer, buffer in sends.items()}
        incoming = {peer: paddle.empty([len(buffer)], "uint8") for peer, buffer in receives.items()}
        operations = [
            dist.P2POp(operation, tensor, self._group.ranks[peer], self._group)
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in tensors.items()
        ]
        for task in dist.batch_isend_irecv(operations):
            task.wait()
        for peer, tensor in incoming.items():
            np.copyto(receives[peer], tensor.numpy())


def _host_number() -> int:
    """Return a positive number that processes share only if they can see each other's process ids."""
    identity = socket.gethostname()
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        identity += boot.read() + os.readlink("/proc/self/ns/pid")
    return 1 + xxhash.xxh32_intdigest(identity.encode()) % (2**31 - 1)
