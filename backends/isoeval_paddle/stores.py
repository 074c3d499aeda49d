"""Connections to Paddle's TCP stores, through which ranks find each other."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isoeval.plugin_api import RankError
from isoeval_paddle.framework import paddle

_CONNECT_SECONDS = 60


def connect_to_job() -> tuple[Any, str]:
    """Return a new connection to the job's store, and the local address that this host uses to reach it.

    The program's existing connection is not used, since Paddle's connections are not thread-safe.
    """
    addresses = [os.environ.get(name, "") for name in ("MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")]
    ports = {address.split(",")[0].rpartition(":")[2] for address in addresses}
    ends = [(c.getpeername(), c.getsockname()) for c, port in _connections() if str(port) in ports]
    if not ends:
        raise RankError("Paddle's store was not found. Keep PADDLE_MASTER as it was for init_parallel_env().")
    (host, port, *_), (own, *_) = ends[0]
    return connect(host, port), own


def connect(host: str, port: int, serve: bool = False) -> Any:
    """Return a connection to a store, with Nagle's algorithm off, since that makes each request take 44 ms."""
    before = {connection.fileno() for connection, peer_port in _connections() if peer_port == port}
    store = paddle.base.core.TCPStore(host, port, serve, 0, _CONNECT_SECONDS)  # For no workers, so it waits for none.
    for connection, peer_port in _connections():
        if peer_port == port and connection.fileno() not in before:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def serve(host: str, tries: int = 5) -> tuple[Any, int]:
    """Start a new, empty store on this host, and return it with its port."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    try:
        return connect(host, port, serve=True), port
    except (RuntimeError, ValueError):  # Another process has taken the port since.
        if tries == 1:
            raise
        return serve(host, tries - 1)


def _connections() -> Iterator[tuple[socket.socket, int]]:
    """Yield each of this process's TCP connections as a temporary socket object, with its peer's port."""
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            blocking, connection = os.get_blocking(number), socket.socket(fileno=number)
            try:
                os.set_blocking(number, blocking)  # Wrapping it has applied Python's default timeout.
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    yield connection, connection.getpeername()[1]
            finally:
                connection.detach()
