"""``torch.compile`` and ``torch.export``, for a whole model or for one part of it."""

from __future__ import annotations

import inspect
import io
import itertools
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from isoeval.plugin_api import Array, Compiled, ModelError, Reproducer, checked_options
from isoeval_torch.framework import torch

_entries = itertools.count()
_LOAD = """import torch

layer = {}
with torch.no_grad():
    outputs = [output.numpy() for output in layer(*map(torch.from_numpy, inputs.values()))]"""


def compile_function(function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
    own = checked_options(options, ("backend", "dynamic", "fullgraph"), "torch.compile")
    counts, dynamo = {"graphs": 0, "operations": 0}, import_module("torch._dynamo")
    try:
        compiler = dynamo.lookup_backend(own.pop("backend", "inductor"))
    except RuntimeError:
        raise ModelError(f"torch.compile has no backend {options['backend']!r}.") from None

    def counting(graph: Any, inputs: Any) -> Any:
        operations = sum(node.op.startswith("call") for node in graph.graph.nodes)
        compiled = compiler(graph, inputs)
        counts.update(graphs=counts["graphs"] + 1, operations=counts["operations"] + operations)
        return compiled

    return Compiled(torch.compile(_with_own_code(function), backend=counting, **own), counts.copy, seconds=5.0)


def compile_part(module: torch.nn.Module, part: torch.nn.Module) -> Callable[..., Any] | None:
    if "torch._dynamo" not in sys.modules:  # Then nothing has been compiled.
        return None
    for outer in module.modules():
        if (compiler := _compiler_of(outer)) is not None and any(inner is part for inner in outer.modules()):
            compiled: Callable[..., Any] = compiler(_with_own_code(part))
            return compiled
    return None


def export(
    module: torch.nn.Module, function: Callable[..., Any], inputs: Mapping[str, Array], compiled: bool
) -> Reproducer:
    class Part(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layer = module

        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    file, load = io.BytesIO(), 'torch.export.load(folder / "layer.pt2").module()'
    program = torch.export.export(Part(), tuple(torch.tensor(array) for array in inputs.values()), strict=False)
    program.example_inputs = None  # They would be pickled.
    torch.export.save(program, file)
    return Reproducer(
        {"layer.pt2": file.getvalue()}, inputs, _LOAD.format(f"torch.compile({load})" if compiled else load)
    )


def _compiler_of(module: torch.nn.Module) -> Any:
    """Return the decorator that compiled a module or its ``forward``, which torch offers no public way to get."""
    own = vars(module)
    for function in (own.get("_compiled_call_impl"), own.get("forward"), getattr(type(module), "forward", None)):
        if inspect.isfunction(function) and hasattr(function, "_torchdynamo_orig_callable"):
            return inspect.getclosurevars(function).nonlocals.get("self")
    return own.get("dynamo_ctx")


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in code of its own. torch counts recompilations by code object, and runs eagerly past 8."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace(co_name=f"entry_{next(_entries)}")
    return entry
