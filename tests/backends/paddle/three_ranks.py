"""One of three ranks that know only torchrun's variables. It prints what becomes of its exchanges, as JSON."""

import json
import os
import sys
import time

import numpy as np

import isoeval
from isoeval.plugin_api import Launch, RanksLostError, is_running


def outcome(channel, peers, timeout=60):
    """Send each peer this rank's number. Return what they have sent, or who is lost and whether by a timeout."""
    receives = {peer: np.zeros(1, "uint8") for peer in peers}
    try:
        channel.exchange({peer: np.full(1, 10 + channel.rank, "uint8") for peer in peers}, receives, timeout)
    except RanksLostError as error:
        return {"lost": list(error.ranks), "timed out": error.timed_out}
    return [int(array[0]) for array in receives.values()]


def wait_for_the_end_of(pid):
    while is_running(pid):
        time.sleep(0.02)


def main(rank):
    collectives = isoeval.get_backend("paddle").collectives
    world = collectives.join(Launch("torchrun", rank, 3, rank), 60)
    paddle = sys.modules["paddle"]

    def subgroup(number, ranks):
        # Not new_group(): several gloo groups in one store can read each other's addresses, and hang.
        engine = paddle.distributed.get_group().process_group
        place = ranks.index(rank) if rank in ranks else -1
        return collectives.wrap(paddle.distributed.communication.group.Group(place, number, ranks, engine))

    pair, unused, ends = map(subgroup, (1, 2, 3), ([1, 2], [1, 2], [0, 2]))
    if rank == 2 and not os.fork():  # It stands in for a rank 2 that ends while the store is still there.
        subgroup(4, [0, 2])
        os._exit(0)
    if rank == 2:
        os.wait()
    pids = isoeval.gather(os.getpid())
    found = {"device": paddle.get_device(), "world": outcome(world, sorted({0, 1, 2} - {rank}))}
    if rank == 0:
        found["late"] = outcome(ends, [1], 0.3)
        found["ended"] = outcome(subgroup(4, [0, 2]), [1], 20)
        outcome(world, [1, 2])
        return found
    found["pair"] = outcome(pair, [2 - rank])
    outcome(world, [0])
    wait_for_the_end_of(pids[0])
    found["world without the store"] = outcome(world, [3 - rank])
    found["new pair without the store"] = outcome(unused, [2 - rank])
    found["pair without the store"] = outcome(pair, [2 - rank])
    if rank == 2:
        wait_for_the_end_of(pids[1])
        found["pair without its peer"] = outcome(pair, [0])
    return found


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))), flush=True)
    os._exit(0)
