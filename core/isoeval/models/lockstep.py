"""Keeping the ranks of a sharded model in step: they meet before and after each call of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.closeness import default_tolerance
from isoeval.base.differences import scaled_error
from isoeval.base.errors import DataError, ModelError
from isoeval.base.host import Array, dtype_name
from isoeval.base.trees import flatten, map_leaves, named_leaves
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import imported_backends
from isoeval.ranks.finding import initialised_channel
from isoeval.ranks.group import Group
from isoeval.ranks.link import mark_announced
from isoeval.tensors.codec import decode_tree, encode_tree, pack, unpack
from isoeval.tensors.convert import convert_leaf, in_place_of
from isoeval.tensors.fingerprint import fingerprint
from isoeval.tensors.leaves import host_array, shape_of, tensor_backend

_SAMPLED_PER_AXIS = 5


class Lockstep:
    """Stands for a sharded model's function. It also does the job of a ``Heartbeat``, with no thread.

    Attributes:
        group: The ranks that keep in step.
        replicas: The ranks of each copy of the model, which work on one batch together.
        replica: Those of this rank's copy.
        names: What each rank is called in the default group, for messages.
        is_stated: Whether the user has said so, and the weights are each rank's own.
        is_compared: Whether every rank runs the same batches, and gets the first rank's outputs.
        differing: With ``is_compared``, a description of each output that the ranks do not agree on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        place: tuple[Backend, str],
        group: Group,
        replicas: Sequence[Sequence[int]],
        is_stated: bool,
        is_compared: bool,
        gathering: Sequence[Any],
    ) -> None:
        self.group, self.replicas, self.is_stated, self.is_compared = group, replicas, is_stated, is_compared
        self.replica = next(ranks for ranks in replicas if group.rank in ranks)
        self.differing: dict[str, str] = {}
        self.total = 0
        self._function, self._place, self._own = function, place, 0
        self._together = [range(group.size)] if is_compared else replicas
        self._show: Callable[[int], None] = lambda total: None
        self._filler: Any = None
        self._gathering = gathering if len(self._together) > 1 else ()
        world = initialised_channel()
        self.names: list[int] = group.all_gather_json("the model's ranks", group.rank if world is None else world.rank)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._filler = args, kwargs
        self._meet(fingerprint([leaf for leaf in flatten(self._filler)[0] if tensor_backend(leaf)]))
        return self._run(is_filler=False)

    def advance(self, samples: int) -> None:
        """Count this rank's samples."""
        self._own += samples
        self.total += samples
        self._show(self.total)

    @contextmanager
    def running(self, show: Callable[[int], None]) -> Iterator[None]:
        """After the block, run the model on filler batches for as long as any other rank runs it."""
        self._show, self._own, self.total = show, 0, 0
        with self.group.guard():
            yield
            while self._meet(None):
                self._run(is_filler=True)

    def _meet(self, inputs: str | None) -> bool:
        """Tell the ranks the fingerprint of this one's next batch, if it has one. Return whether any has."""
        states = self.group.all_gather_json("the model's next call", [inputs, self._filler is None, self._own])
        self.total = sum(count for _, _, count in states)
        for first, *others in self._together:
            if odd := [rank for rank in others if states[rank][0] != states[first][0]]:
                raise mark_announced(
                    DataError(
                        f"Ranks {self.names[first]} and {self.names[odd[0]]} hold one model, and have different "
                        "batches for it. Give every rank the same data, and turn random transforms off."
                    )
                )
        calling = [rank for rank, state in enumerate(states) if state[0] is not None]
        if calling and any(lacks_filler for _, lacks_filler, _ in states):
            own = encode_tree(self._filler if self.group.rank == calling[0] else None)
            lent = self.group.all_gather_bytes("a filler batch", own)[calling[0]]
            self._filler = self._filler or map_leaves(lambda leaf: convert_leaf(leaf, *self._place), decode_tree(lent))
        return bool(calling)

    def _run(self, is_filler: bool) -> Any:
        backends = sharding_backends()
        with ExitStack() as stack:
            for backend in backends:
                stack.enter_context(backend.sharding.tracking())
            for number, layer in enumerate(self._gathering):
                own, around = self._place[0], partial(self._in_turn, number)
                stack.callback(own.sharding.intercept(layer, around) or own.modules.intercept(layer, around))
            result = self._function(*self._filler[0], **self._filler[1])
        if self._gathering:
            self._agree_on_turn(None)
        result = map_leaves(
            lambda leaf: b.sharding.joined(leaf) if (b := tensor_backend(leaf)) in backends else leaf, result
        )
        if self.is_compared:
            return self._first_ranks(result)
        if len(self.replicas) < self.group.size:
            self._check_whole({} if is_filler else _tensors_of(result))
        return result

    def _in_turn(self, number: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._agree_on_turn(number)
        return forward(*args, **kwargs)

    def _agree_on_turn(self, layer: int | None) -> None:
        """Raise before ranks gather the weights of different layers, which would mix them or wait for ever."""
        if len(set(self.group.all_gather_json("the model's next layer", layer))) > 1:
            raise mark_announced(
                ModelError(
                    "Which sharded layers the model calls depends on its batch, as with experts or generation. Give "
                    "the group of all ranks as model_group=, so that they get the same batch."
                )
            )

    def _check_whole(self, outputs: dict[str, Any]) -> None:
        """Raise unless the ranks of each replica have the same outputs, by a few of their values."""
        shapes = {name: shape_of(tensor) or () for name, tensor in outputs.items()}
        steps = {
            name: tuple(slice(None, None, n // _SAMPLED_PER_AXIS + 1) for n in own) for name, own in shapes.items()
        }
        found = self._gathered(
            {name: tensor[steps[name]] if steps[name] else tensor for name, tensor in outputs.items()}
        )
        if differing := self._differences(found):
            raise mark_announced(
                ModelError(
                    f"The model's {next(iter(differing.values()))}, which hold it together, so neither has the whole "
                    "of it. Gather or reduce it in the model, or return it as a sharded tensor."
                )
            )

    def _first_ranks(self, result: Any) -> Any:
        """Return the first rank's result, so that every rank comes to one verdict."""
        outputs = _tensors_of(result)
        found = self._gathered(outputs)
        self.differing.update(self._differences(found))
        firsts = {id(tensor): found[0].get(name) for name, tensor in outputs.items()}

        def first(leaf: Any) -> Any:
            if (values := firsts.get(id(leaf))) is not None:
                return in_place_of(leaf, values)
            # An object, such as a cache, holds only this rank's heads.
            return None if hasattr(leaf, "__dict__") and len(self.replicas) < self.group.size else leaf

        return map_leaves(first, result)

    def _gathered(self, outputs: dict[str, Any]) -> list[dict[str, Array]]:
        own = pack(list(outputs), [np.asarray(host_array(tensor)) for tensor in outputs.values()])
        return [dict(zip(*unpack(m), strict=True)) for m in self.group.all_gather_bytes("the model's outputs", own)]

    def _differences(self, found: Sequence[dict[str, Array]]) -> dict[str, str]:
        differing: dict[str, str] = {}
        for first, rank in ((ranks[0], rank) for ranks in self._together for rank in ranks[1:]):
            for name in {**found[first], **found[rank]}:
                if not _are_alike(found[first].get(name), found[rank].get(name)):
                    pair = f"{self.names[first]} and {self.names[rank]}"
                    differing.setdefault(name, f"output {name!r} differs between ranks {pair}")
        return differing


def sharding_backends() -> list[Backend]:
    """Return the backends with ``sharding`` whose default group the program has initialised."""
    return [backend for backend in imported_backends("sharding") if backend.collectives.current() is not None]


def _are_alike(one: Array | None, other: Array | None) -> bool:
    """Return whether two ranks have the same values, up to rounding."""
    if one is None or other is None or one.shape != other.shape:
        return False
    limit = default_tolerance(dtype_name(one.dtype))
    return np.array_equal(one, other) or (limit > 0 and scaled_error(one, other, equal_nan=True) <= limit)


def _tensors_of(result: Any) -> dict[str, Any]:
    return {name: leaf for name, leaf in named_leaves(result).items() if tensor_backend(leaf)}
