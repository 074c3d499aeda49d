"""Exchanging bytes within a Paddle process group.

Paddle's gloo gives up on a late rank after 30 s, whatever it is told. So two ranks first meet on the group's
store, under our own deadline, and only then send. Its gloo also numbers every operation of a group, which
messages between some of the members would put out of step. So each pair has a gloo group of its own.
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
from isoeval_paddle.framework import paddle
from isoeval_paddle.tensors import PaddleTensors

_tensors = PaddleTensors()


class PaddleChannel:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._store = paddle.base.core.create_or_get_global_tcp_store()
        self._place = paddle.framework._current_expected_place()
        self._on_host = group.backend.lower() == "gloo"
        self._pairs: dict[int, Any] = {}
        self._meetings = dict.fromkeys(range(group.nranks), 0)
        self._host = _host_number()
        self.rank: int = group.rank
        self.size: int = group.nranks
        _hurry_store()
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
                low, high = sorted((self.rank, peer))
                number = 2**30 + xxhash.xxh32_intdigest(self._key("pair", low, high).encode()) % 2**30
                self._pairs[peer] = paddle.base.core.ProcessGroupGloo.create(
                    self._store, int(self.rank == high), 2, number
                )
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
        """Paddle waits for no rank at exit."""

    def _key(self, *parts: object) -> str:
        return "/".join(map(str, ("isoeval", self._group.id, *parts)))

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
        """The store does not notice a rank's end. On this host we can; on another, its launcher does."""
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


def _hurry_store() -> None:
    """Turn Nagle's algorithm off on the store's connection, where it makes each request take 44 ms."""
    addresses = [os.environ.get(name, "") for name in ("MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")]
    ports = {address.split(",")[0].rpartition(":")[2] for address in addresses}
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            blocking, connection = os.get_blocking(int(name)), socket.socket(fileno=int(name))
            try:
                os.set_blocking(int(name), blocking)  # Wrapping it has applied Python's default timeout.
                if connection.family in (socket.AF_INET, socket.AF_INET6) and str(connection.getpeername()[1]) in ports:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            finally:
                connection.detach()


def _host_number() -> int:
    """Return a positive number that processes share only if they can see each other's ids."""
    identity = socket.gethostname()
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        identity += boot.read() + os.readlink("/proc/self/ns/pid")
    return 1 + xxhash.xxh32_intdigest(identity.encode()) % (2**31 - 1)
