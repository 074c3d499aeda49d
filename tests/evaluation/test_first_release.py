"""A function that release 59f0302 began a run with is still recognised, whatever objects hold its arrays."""

import collections
import queue
import threading
import types

import numpy as np

from isoeval.models.identity import check_same_model

# What that release stored as `captured` for scorer().
CAPTURED = "16f43ad649cd43538fb0e4f845c690cb"


class Slotted:
    __slots__ = ("table",)


class Holder:
    def __init__(self):
        self.slotted, self.local, self.waiting = Slotted(), threading.local(), queue.Queue()
        self.slotted.table, self.local.scratch = np.arange(3.0), np.ones(2)
        self.waiting.put(np.ones(4))
        self.maps = collections.ChainMap({"a": np.arange(2)}, collections.defaultdict(list, b=np.arange(5)))


def scorer():
    holder, options, seen = Holder(), types.SimpleNamespace(shift=np.float32([1, 2]), lookup={"a": np.eye(2)}.get), []
    objects = np.array([np.arange(7), None], object)

    def score(x):
        seen.append(x)
        return x + holder.slotted.table.sum() + options.shift.sum() + len(objects)

    return score, holder


def test_arrays_within_objects_are_found_in_the_same_order():
    score, holder = scorer()
    score(np.ones(2))
    assert check_same_model({"captured": CAPTURED}, {}, score, rank=0) is None
    holder.maps["a"][0] = 9
    assert "have changed" in check_same_model({"captured": CAPTURED}, {}, score, rank=0)
