"""FSDP2 and DTensor. Their modules are slow to import, and a program that has not imported them uses neither."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from isoeval.plugin_api import Around, ModelRanks, OnCollective, Part, intercept_method, watching_calls
from isoeval_torch.framework import torch
from isoeval_torch.precision import as_stored, is_fsdp
from isoeval_torch.tensors import is_dtensor

_GATHERS = ("allgather", "_allgather", "all_gather")
_OTHERS = ("allreduce", "alltoall", "all_to_all", "broadcast", "gather", "recv", "reduce", "_reduce", "scatter", "send")
_FUNCTIONAL = "torch.distributed._functional_collectives"


class TorchSharding:
    def __init__(self) -> None:
        # For a plain tensor, its version, and how to make the DTensor that it is a part of until it is changed.
        self._wholes = torch.utils.weak.WeakIdKeyDictionary()

    @contextmanager
    def watch(self, on_collective: OnCollective) -> Iterator[None]:
        dist: Any = torch.distributed

        def on_call(gathers: bool, group: Any, *_: Any) -> None:
            group = group[0].get_group(group[1]) if isinstance(group, tuple) else group
            group = group.get_group() if hasattr(group, "get_group") else group
            group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
            on_collective(group if isinstance(group, list) else dist.get_process_group_ranks(group), gathers)

        with ExitStack() as stack:
            for name in list(vars(dist.ProcessGroup)):
                if name.startswith((*_GATHERS, *_OTHERS)) or name == "barrier":
                    watcher = partial(on_call, name.startswith(_GATHERS))
                    stack.enter_context(watching_calls(dist.ProcessGroup, name, watcher, torch.compiler.is_compiling))
            # The functional collectives go past those methods, and each first asks for its group.
            if (functional := sys.modules.get(_FUNCTIONAL)) is not None:
                name = "_resolve_group" if hasattr(functional, "_resolve_group") else "_resolve_group_name"
                stack.enter_context(
                    watching_calls(functional, name, partial(on_call, False), torch.compiler.is_compiling)
                )
            yield

    def ranks_of(self, module: torch.nn.Module) -> ModelRanks | None:
        if "torch.distributed.tensor" not in sys.modules:
            return None
        same_batch = set(_ranks_within_fsdp(module))
        in_step = same_batch.union(*map(_ranks_of, module.parameters()))
        gathering = [inner for inner in module.modules() if is_fsdp(inner) and inner is not module]
        return ModelRanks(same_batch | {torch.distributed.get_rank()}, in_step, gathering) if in_step else None

    @contextmanager
    def tracking(self) -> Iterator[None]:
        def remember(tensor: Any) -> None:
            # The parts of a sum that a model returns are a fault of the model.
            if not any(own.is_partial() for own in tensor.placements):
                self._wholes[tensor._local_tensor] = _version_of(tensor._local_tensor), _wrapper(tensor)

        with ExitStack() as stack:
            if (module := sys.modules.get("torch.distributed.tensor")) is not None:
                stack.enter_context(watching_calls(module.DTensor, "to_local", remember, torch.compiler.is_compiling))
            yield

    def joined(self, tensor: Any) -> Any:
        with as_stored():
            if tensor in self._wholes and self._wholes[tensor][0] == _version_of(tensor):
                tensor = self._wholes[tensor][1](tensor)
            return _awaited(tensor.full_tensor() if is_dtensor(tensor) else tensor)

    def part_of(self, tensor: Any) -> Part:
        if is_dtensor(tensor):
            return Part(_awaited(tensor.to_local()), any(p.is_partial() for p in tensor.placements), _wrapper(tensor))

        def wrap(other: Any) -> Any:
            if tensor in self._wholes and other.shape == tensor.shape:
                self._wholes[other] = _version_of(other), self._wholes[tensor][1]
            return other

        return Part(_awaited(tensor), False, wrap)

    def intercept(self, module: torch.nn.Module, around: Around) -> Callable[[], None]:
        return intercept_method(module, "_call_impl", around, is_compiling=torch.compiler.is_dynamo_compiling)


def _version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _ranks_of(tensor: Any) -> list[int]:
    return tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []


def _ranks_within_fsdp(module: Any) -> Iterator[int]:
    """Yield the ranks of the weights that are still sharded once FSDP has gathered them."""
    with ExitStack() as stack:
        if is_fsdp(module):
            module.unshard()
            stack.callback(module.reshard)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            yield from _ranks_of(tensor)
        for child in module.children():
            yield from _ranks_within_fsdp(child)


def _wrapper(tensor: Any) -> Callable[[Any], Any]:
    places = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return partial(type(tensor).from_local, **places, run_check=False, shape=tensor.shape, stride=tensor.stride())


def _awaited(tensor: Any) -> Any:
    is_pending: bool = isinstance(tensor, getattr(sys.modules.get(_FUNCTIONAL), "AsyncCollectiveTensor", ()))
    return tensor.wait() if is_pending else tensor
