"""Tracing the operations of a PyTorch module, with a torch function mode, and those of an exported program."""

from __future__ import annotations

import dataclasses
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isoeval.plugin_api import OnOperation, Operation, RunnerOptions, Stepper, UnsupportedError, named_leaves
from isoeval_torch.framework import torch
from isoeval_torch.runners import TorchRunner

Tensor = torch.Tensor
_ATTENTION = "scaled_dot_product_attention"
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')


class TorchOperations:
    @contextmanager
    def watch(self, on_operation: OnOperation) -> Iterator[None]:
        with _Watching(on_operation):
            yield

    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source[0]) as file:
            if any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
                raise UnsupportedError("TorchScript does not show its inner values. Export with torch.export instead.")
            file.seek(0)
            runner = TorchRunner(file, RunnerOptions(device=device), scripted=False)

        def run(inputs: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
            args, kwargs = runner.arrange(inputs)
            with torch.no_grad():
                return named_leaves(_Stepping(runner.module, on_operation).run(*args, *kwargs.values()))

        return run


class _Watching(torch.overrides.TorchFunctionMode):
    def __init__(self, on_operation: OnOperation) -> None:
        super().__init__()
        self._on_operation = on_operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "multi_head_attention_forward" and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        name = func.__self__.__name__ if name == "__get__" else name
        return _reported(Operation(name), func, args, kwargs, self._on_operation)


class _Stepping(torch.fx.Interpreter):
    def __init__(self, module: Any, on_operation: OnOperation) -> None:
        super().__init__(module)
        self._on_operation = on_operation

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not Path(frame[0]).is_relative_to(Path(torch.__file__).parent)]
        operation = Operation(
            name := node.target.__name__.partition(".")[0],
            module=next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), ""),
            source=":".join(own[-1][:2]) if own else "",
            code=own[-1][2] if own else "",
            node=node.name,
            quantised="quantize" in name,
        )
        return _reported(operation, node.target, *self.fetch_args_kwargs_from_env(node), self._on_operation)


def _reported(operation: Operation, function: Any, args: Any, kwargs: Any, on_operation: OnOperation) -> Any:
    name = operation.name
    if name == _ATTENTION and (result := _attention(operation, on_operation, *args, **kwargs)) is not None:
        return result
    result = function(*args, **kwargs)
    made = args[0] if name == "__setitem__" else result
    if not (outputs := _tensors_in(made)) or name in ("detach_", "requires_grad_"):
        return result
    read = _tensors_in([*args, *kwargs.values()])
    # These take only a shape, dtype or device from some of their tensors.
    if name.endswith("_like") or name.startswith("new_"):
        read = []
    elif name.endswith("_as") or name == "to":
        read = read[:1]
    replacements = {}
    for old, new in zip(outputs, on_operation(operation, read, outputs), strict=True):
        if new is not old and any(old is tensor for tensor in read):
            old.copy_(new)  # Its caller need not look at what it returns.
        elif new is not old:
            replacements[id(old)] = new
    if isinstance(result, Tensor) or not replacements:
        return replacements.get(id(result), result)
    return type(result)([replacements.get(id(item), item) for item in result])


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _attention(
    operation: Operation,
    on_operation: OnOperation,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute fused attention step by step, so that its intermediate values can match those of an unfused port."""
    if dropout_p or query.dtype.itemsize < 4 or query.is_nested or torch.is_autocast_enabled(query.device.type):
        return None

    def step(part: str, function: Callable[..., Tensor], *inputs: Tensor) -> Any:
        named = dataclasses.replace(operation, name=f"{_ATTENTION} ({part})")
        return on_operation(named, inputs, [function(*inputs)])[0]

    def for_each_head(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) if enable_gqa else tensor

    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = step("scores", lambda q, k: q @ for_each_head(k).mT * factor, query, key)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = step("causal mask", lambda s: s.masked_fill(later, -math.inf), scores)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = step("mask", lambda s, m: s.masked_fill(~m, -math.inf) if is_bool else s + m, scores, attn_mask)
    weights = step("softmax", lambda s: s.softmax(-1).masked_fill(s.isneginf().all(-1, True), 0), scores)
    result: Tensor = step("values", lambda w, v: w @ for_each_head(v), weights, value)
    return result
