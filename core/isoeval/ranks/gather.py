"""``gather``: collect a tree of tensors from every rank."""

from __future__ import annotations

from typing import Any

from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.tensors.codec import decode_tree, encode_tree


def gather(tree: Any, *, group: Any = None, dst: int | None = None, timeout: float = TIMEOUT) -> list[Any] | None:
    """Return a list with each rank's tree, on every rank or on ``dst`` alone.

    The trees may differ in structure, dtypes and shapes. Each tensor comes back as a copy on the CPU, in the
    framework that it was given in, whichever framework the group belongs to.

    Args:
        tree: Tensors of any backend, numbers, strings, bytes and None, in any nesting of containers.
        group: A process group. None finds the one that the program has initialised, and False disables it.
        dst: The rank within the group that gets the list. The others get None.
        timeout: The seconds to wait for another rank.

    >>> import numpy as np
    >>> gather({"scores": np.ones(2), "file": "a.jpg"})
    [{'scores': array([1., 1.]), 'file': 'a.jpg'}]
    """
    ranks = find_group(group, timeout)
    with ranks.guard():
        dst = ranks.checked_dst(dst)
        messages = ranks.all_gather_bytes(f"gather(dst={dst})", encode_tree(tree), dst)
        trees = [decode_tree(message) for message in messages] if dst in (None, ranks.rank) else None
        ranks.all_gather_json("the end of gather()")
    return trees
