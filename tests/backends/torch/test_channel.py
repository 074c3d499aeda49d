"""Real gloo groups, with a thread for each rank."""

import gc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from isoeval.plugin_api import RanksLostError
from isoeval_torch.channel import TorchChannel


@pytest.fixture
def channels(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def join(rank):
        group = dist.ProcessGroup(store, rank, 3)
        gloo = dist.ProcessGroupGloo(store, rank, 3, timedelta(seconds=60))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        return group

    # torch's own table of groups would keep one alive that a test ends.
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo")
    with ThreadPoolExecutor(3) as pool:
        return [TorchChannel(group) for group in pool.map(join, range(3))]


def lost_in(call, *arguments):
    with pytest.raises(RanksLostError) as caught:
        call(*arguments)
    return list(caught.value.ranks), caught.value.timed_out


def empty():
    return np.zeros(3, "uint8")


@pytest.mark.filterwarnings("error")
def test_a_read_only_buffer_is_sent(channels):
    message, arrived = np.frombuffer(b"abc", "uint8"), empty()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(channels[2].exchange, {0: message}, {}, 30)
        channels[0].exchange({}, {2: arrived}, 30)
    assert arrived.tobytes() == b"abc"


def test_a_late_rank_is_named_with_a_timeout(channels):
    assert lost_in(channels[0].exchange, {}, {2: empty()}, 0.2) == ([2], True)


def test_an_ended_rank_is_named_each_time_and_a_late_one_beside_it_is_not(channels):
    channels.pop()
    gc.collect()
    for _ in range(2):
        assert lost_in(channels[0].exchange, {}, {2: empty()}, 30) == ([2], False)
    assert lost_in(channels[0].exchange, {}, {1: empty(), 2: empty()}, 0.3) == ([2], False)


def test_each_meeting_waits_for_the_other_rank_anew(channels):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(channels[1].meet, {0}, 30)
        channels[0].meet({1}, 30)
        other.result()
    assert lost_in(channels[0].meet, {1, 2}, 0.05) == ([1, 2], True)
