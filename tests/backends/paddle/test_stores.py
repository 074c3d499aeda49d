import os
import socket

import pytest

from isoeval.plugin_api import RankError
from isoeval_paddle import stores

HOST, VARIABLES = "127.0.0.1", ("MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")


@pytest.fixture(scope="module")
def served():
    return stores.serve(HOST)


@pytest.fixture
def connection():
    """One of the program's own connections."""
    with socket.create_server((HOST, 0)) as server, socket.create_connection(server.getsockname()) as own:
        yield own


def without_delay(port):
    """Return whether Nagle's algorithm is off, for each connection to a port."""
    found = stores._connections()
    return [bool(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)) for own, peer in found if peer == port]


@pytest.mark.parametrize("name", VARIABLES)
def test_the_jobs_store_is_found_by_any_of_its_variables(name, served, connection, monkeypatch):
    store, port = served
    for other in VARIABLES:
        monkeypatch.delenv(other, raising=False)
    with pytest.raises(RankError, match="store was not found"):
        stores.connect_to_job()
    values = str(port), f"localhost:{port}", f"localhost:{port},localhost:1"
    monkeypatch.setenv(name, values[VARIABLES.index(name)])
    own, address = stores.connect_to_job()
    own.set(name, "set")
    assert (store.get(name), address) == (b"set", HOST)


def test_only_the_new_connection_loses_its_delay(served, connection):
    _, port = served
    with socket.create_connection((HOST, port)) as earlier:
        before, store = without_delay(port), stores.connect(HOST, port)
        assert sorted(without_delay(port)) == sorted([*before, True])
        assert [own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for own in (earlier, connection)] == [0, 0]
        assert store.add("count", 2) == 2


def test_looking_at_connections_leaves_them_open_and_blocking(connection):
    socket.setdefaulttimeout(5)
    pair = socket.socketpair()
    try:
        ports = [port for _, port in stores._connections()]
    finally:
        socket.setdefaulttimeout(None)
        for end in pair:
            end.close()
    assert connection.getpeername()[1] in ports
    assert os.get_blocking(connection.fileno())


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_port_that_is_taken_meanwhile_is_tried_again_a_few_times(error, monkeypatch):
    failures = []

    def connect(host, port, serve):
        raise failures.pop() if failures else InterruptedError

    monkeypatch.setattr(stores, "connect", connect)
    for count, expected in ((2, InterruptedError), (3, error)):
        failures[:] = [error] * count
        with pytest.raises(expected):
            stores.serve(HOST, tries=3)


def test_a_connection_over_ipv6_is_found():
    try:
        server = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with server, socket.create_connection(server.getsockname()[:2]):
        assert server.getsockname()[1] in [port for _, port in stores._connections()]
