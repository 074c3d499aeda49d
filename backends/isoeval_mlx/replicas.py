"""Replicas that follow their original. MLX updates a weight by replacing its array, so sharing that is not enough."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import mlx.core as mx

from isoeval_mlx.walking import arrays_in, members_of, modules_in, uncompiled

_ORIGINAL = "_isoeval_original"


def replicate(module: Any) -> Any:
    copies = {id(array): array for array in arrays_in(module)}
    replica = copy.deepcopy(uncompiled(module), copies)
    for inner in modules_in(module):
        if id(inner) in copies:  # Unless a __deepcopy__ of its own has passed it by.
            vars(copies[id(inner)]).setdefault(_ORIGINAL, weakref.ref(inner))
    return replica


def catch_up(module: Any) -> None:
    """Give a replica the arrays that its original holds now. Any other module stays as it is."""
    for inner in modules_in(module) if _ORIGINAL in vars(module) else ():
        if _ORIGINAL in vars(inner) and (original := vars(inner)[_ORIGINAL]()) is not None:
            dict.update(inner, {key: value for key, value in dict.items(original) if _holds_only_arrays(value)})


def _holds_only_arrays(value: Any) -> bool:
    return all(isinstance(member, mx.array) for _, member in members_of([value]))
