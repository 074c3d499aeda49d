"""MLX modules: modes, interception and compiling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any, cast

import mlx.core as mx
from mlx import nn

from isoeval.plugin_api import (
    Around,
    Compiled,
    Layer,
    UnsupportedError,
    checked_options,
    intercept_call,
    watching_calls,
)
from isoeval_mlx.language import masked_logits
from isoeval_mlx.layers import DROPOUTS, describe
from isoeval_mlx.replicas import catch_up, replicate
from isoeval_mlx.sources import opens
from isoeval_mlx.substituting import substituting
from isoeval_mlx.switches import NO_COMPILER
from isoeval_mlx.walking import arrays_in, modules_in, uncompiled


class MlxModules:
    def is_module(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def forward_of(self, module: Any) -> Callable[..., Any]:
        call: Callable[..., Any] = uncompiled(module).__call__
        return self.as_function(module) if opens(module) else call

    def as_function(self, module: Any) -> Callable[..., Any]:
        # The second argument of mlx-lm's models is the cache, which must not get a tokenizer's mask by its position.
        return MethodType(masked_logits, module) if opens(module) else cast(Callable[..., Any], module)

    @contextmanager
    def inference(self, module: Any | None) -> Iterator[None]:
        if module is not None:
            catch_up(module)
        training = [] if module is None else [inner for inner in modules_in(module) if inner.training]
        if any(isinstance(inner, nn.QQLinear) for inner in training):
            raise UnsupportedError("Evaluation mode rounds a QQLinear's weight for good. Call model.eval() first.")
        # A class may override these to do more than set the flag, such as merging an adapter.
        overriding = [m for m in training if (type(m).train, type(m).eval) != (nn.Module.train, nn.Module.eval)]
        modes = [(inner, inner.training) for outer in overriding for inner in modules_in(outer)]
        try:
            for inner in overriding:
                inner.eval()
            _set_modes([(inner, False) for inner in training])
            yield
        finally:
            for inner in overriding:
                inner.train()
            _set_modes([*modes, *((inner, True) for inner in training)])

    def layers(self, module: Any) -> list[Layer]:
        mx.eval(arrays_in(module))  # A new model's weights are lazy, so no other thread could read them.
        return list(describe(uncompiled(module)))

    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        return intercept_call(module, around)

    @contextmanager
    def watch_training_calls(self, on_call: Callable[[Any], None]) -> Iterator[None]:
        def report(module: Any, *args: Any) -> None:
            if module.training:
                on_call(module)

        # Modules have no __call__ in common. These are the layers that the mode changes.
        with ExitStack() as stack:
            for cls in (nn.BatchNorm, *DROPOUTS):
                stack.enter_context(watching_calls(cls, "__call__", report))
            yield

    def replicate(self, module: Any) -> Any:
        return replicate(module)

    def numeric_state(self) -> dict[str, Any]:
        return {"default_device": "gpu" if mx.default_device().type == mx.gpu else "cpu"}

    def layer_by_layer(self) -> AbstractContextManager[None]:
        return NO_COMPILER.on()

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        checked_options(options, ("shapeless",), "mx.compile")
        module, counts = getattr(function, "__self__", function), {"graphs": 0}
        if not self.is_module(module):
            raise UnsupportedError("mx.compile would freeze the weights that a function uses. Give the module itself.")

        def traced(arrays: list[Any], args: Any, kwargs: Any) -> Any:
            counts["graphs"] += 1
            substitutes = dict(zip(map(id, arrays_in(module)), arrays, strict=True))
            with substituting(module, lambda array: substitutes[id(array)]):
                return function(*args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            catch_up(module)
            return compiled(arrays_in(module), args, kwargs)

        compiled = mx.compile(traced, **options)
        return Compiled(run, counts.copy, seconds=0.5)


def _set_modes(modes: list[tuple[Any, bool]]) -> None:
    """Set each module's own mode. ``train`` would set those within it too."""
    for module, is_training in modes:
        if module.training != is_training:
            module._set_training_mode(is_training)
