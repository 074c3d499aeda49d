"""Finding the ranks that a model is spread over, and refusing one that communicates beyond them."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from isoeval.base.errors import DataError, ModelError, RankError
from isoeval.base.references import is_factory, is_reference, referenced
from isoeval.base.text import first_few
from isoeval.models.live import LiveCallee
from isoeval.models.loaded import LoadedModel
from isoeval.models.lockstep import Lockstep, sharding_backends
from isoeval.plugin_api import ModelRanks
from isoeval.plugins.backend import Backend
from isoeval.plugins.registry import imported_backends
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import Group


def in_lockstep(model: LoadedModel, ranks: Group, model_group: Any = None, is_compared: bool = False) -> LoadedModel:
    """Return a sharded model with a ``Lockstep`` for its function, and any other as it is. Every rank must call it."""
    callee = model.callee
    if not isinstance(callee, LiveCallee):
        if model_group is not None:
            raise ModelError(f"model_group= is for a module or a function, and {model.name!r} is a file. Leave it out.")
        return model
    if callee.lockstep is not None:
        return model
    token = uuid.uuid4().hex
    tokens = ranks.all_gather_json("evaluate(): the model's ranks", token)
    stated = None if model_group is None else _group_of(model_group, ranks.timeout)
    backend, found = _ranks_of(callee)
    world = Group() if backend is None else find_group(backend.collectives.current(), ranks.timeout)
    own_ranks = stated if found is None else world.among(found.in_step) if stated is None else world
    group = ranks if ranks.size > 1 or own_ranks is None else own_ranks
    if group is not ranks:  # Each rank evaluates by itself, and only the model's calls are shared.
        tokens = group.all_gather_json("the model's ranks", token)
    places = group.all_gather_json("the model's ranks", world.rank if found else None)
    if found is None and stated is None and not any(place is not None for place in places):
        return model
    if model.mode != "eager":
        raise ModelError(f"A sharded model has no mode={model.mode!r}. Compile it yourself, and leave mode= out.")
    mates = [token] if stated is None else stated.all_gather_json("model_group=", token)
    if not (set(mates) <= set(tokens) and set(found.in_step if found else ()) <= set(places)):
        raise RankError("The model is spread over ranks that are not in group=. Give a group with all of them.")
    own = {group.rank, *map(tokens.index, mates), *map(places.index, found.same_batch if found else ())}
    replicas = _merged(group.all_gather_json("the model's replicas", sorted(own)))
    place, gathering = (callee.backend, callee.device), found.gathering if found else ()
    lockstep = Lockstep(callee.function, place, group, replicas, bool(stated), is_compared, gathering)
    twin = callee.with_function(lockstep)
    twin.lockstep = lockstep
    return model.with_callee(twin)


def _group_of(model_group: Any, timeout: float) -> Group:
    if isinstance(model_group, str) and is_reference(model_group):
        with referenced(model_group, DataError) as found:
            model_group = found() if is_factory(found) else found
    if model_group is not None and model_group is not False:
        with suppress(RankError):
            return find_group(model_group, timeout)
    raise DataError(
        f"model_group= takes the process group of the ranks that share a batch, not {model_group!r}. "
        "For a mesh, give mesh.get_group(name)."
    )


@contextmanager
def noting_collectives() -> Iterator[list[Collection[int]]]:
    """Yield a list that gets the ranks of each collective that this thread makes with another rank."""
    seen, thread = list[Collection[int]](), threading.get_ident()

    def note(ranks: Collection[int], gathers: bool) -> None:
        if len(ranks) > 1 and threading.get_ident() == thread:
            seen.append(ranks)

    with ExitStack() as stack:
        for backend in sharding_backends():
            stack.enter_context(backend.sharding.watch(note))
        yield seen


def _ranks_of(callee: LiveCallee) -> tuple[Backend | None, ModelRanks | None]:
    backends = sharding_backends()
    modules = [(backend, module) for backend, module in (callee.modules() if backends else ()) if backend in backends]
    found = [(backend, ranks) for backend, module in modules if (ranks := backend.sharding.ranks_of(module))]
    if not found:
        return None, None
    in_step = {rank for _, own in found for rank in own.in_step}
    # A function, or a method such as generate, may call its modules more often for one batch than for another.
    return found[0][0], found[0][1] if callee.source is callee.module else ModelRanks(in_step, in_step)


def _merged(sets: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the unions of the sets that overlap."""
    unions: list[set[int]] = []
    for own in map(set, sets):
        unions = [other for other in unions if not own & other] + [own.union(*(u for u in unions if own & u))]
    return sorted(map(sorted, unions))


class CollectiveGuard:
    """As a context manager around a model's call, it refuses a collective with a rank that has another batch."""

    def __init__(self) -> None:
        self._thread: int | None = None

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *error: object) -> None:
        self._thread = None

    @contextmanager
    def watching(self, ranks: Group, lockstep: Lockstep | None) -> Iterator[None]:
        """Watch the frameworks' collectives during the block. Every rank must call it."""
        backends = imported_backends("sharding") if ranks.size > 1 else []
        channels = {backend: own for backend in backends if (own := backend.collectives.current())}
        places = ranks.all_gather_json("evaluate(): the ranks", {b.name: own.rank for b, own in channels.items()})
        mates = lockstep.replica if lockstep and backends else [ranks.rank]
        with ExitStack() as stack:
            for backend in channels:
                others = {own.get(backend.name) for rank, own in enumerate(places) if rank not in mates}
                if others:
                    stack.enter_context(backend.sharding.watch(partial(self._check, others, lockstep is not None)))
            yield

    def _check(self, others: set[int], is_sharded: bool, ranks: Collection[int], gathers: bool) -> None:
        # Ranks that keep in step may gather their weights.
        if self._thread == threading.get_ident() and not others.isdisjoint(ranks) and not (gathers and is_sharded):
            raise ModelError(
                f"The model communicates among the ranks {first_few(sorted(ranks), len(ranks), 8)}, which have "
                "different batches. If they hold one model together, give their process group as model_group=."
            )
