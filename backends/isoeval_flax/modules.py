"""Flax NNX modules: modes, replicas and compiling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from flax import nnx

from isoeval.plugin_api import Around, Compiled, Layer, Modules, UnsupportedError, checked_options
from isoeval_flax.intercepting import intercept
from isoeval_flax.layers import describe

_MODES = ("deterministic", "use_running_average")


class FlaxModules(Modules):
    def is_module(self, value: object) -> bool:
        return isinstance(value, nnx.Module)

    def forward_of(self, module: Any) -> Callable[..., Any]:
        call: Callable[..., Any] = module.__call__
        return call

    @contextmanager
    def inference(self, module: Any | None) -> Iterator[None]:
        modules = [] if module is None else [inner for _, inner in nnx.iter_modules(module)]
        modes = [(inner, name, vars(inner)[name]) for inner in modules for name in _MODES if name in vars(inner)]
        # Attention refuses to run until it is told whether it decodes.
        undecided = [m for m in modules if isinstance(m, nnx.MultiHeadAttention) and m.decode is None]
        # A model's own code may still ask for the batch's statistics, or sow.
        variables = [(inner, name, value) for inner in modules for name, value in vars(inner).items()]
        kept = [(v, v.get_value()) for _, _, v in variables if isinstance(v, (nnx.BatchStat, nnx.Intermediate))]
        known = {(id(inner), name) for inner, name, _ in variables}
        try:
            if module is not None:
                module.eval()
            for inner in undecided:
                inner.decode = False
            yield
        finally:
            for variable, before in kept:
                if variable.get_value() is not before:
                    variable.set_value(before)
            for inner in modules:
                for name, value in list(vars(inner).items()):
                    if isinstance(value, nnx.Intermediate) and (id(inner), name) not in known:
                        delattr(inner, name)
            if module is not None and any(value is False for _, _, value in modes):
                module.train()  # A module may override it, to undo what its eval() did.
            for inner, name, value in (*modes, *((inner, "decode", None) for inner in undecided)):
                setattr(inner, name, value)

    def layers(self, module: Any) -> list[Layer]:
        return list(describe("", module))

    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        return intercept(module, around)

    def replicate(self, module: Any) -> Any:
        return nnx.clone(module, variables=False)

    def numeric_state(self) -> dict[str, Any]:
        precision = jax.config.jax_default_matmul_precision
        return {
            "x64": bool(jax.config.jax_enable_x64),
            "matmul_precision": precision,
            "tf32": [precision not in ("highest", "float32")],  # On a GPU.
        }

    def layer_by_layer(self) -> AbstractContextManager[None]:
        eager: AbstractContextManager[None] = jax.disable_jit()
        return eager

    def copy_to(self, module: Any, device: str) -> Any:
        kind, _, number = device.partition(":")
        copied, place = nnx.clone(module), jax.local_devices(backend=kind)[int(number or 0)]
        nnx.update(copied, jax.device_put(nnx.state(copied), place))
        return copied

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        checked_options(options, (), "nnx.jit")
        module = getattr(function, "__self__", function)
        if not self.is_module(module):
            raise UnsupportedError("nnx.jit would freeze the weights that a function uses. Give the module itself.")
        name, counts = "__call__" if module is function else function.__name__, {"graphs": 0}

        def run(module: Any, args: Any, kwargs: Any) -> Any:
            counts["graphs"] += 1
            return getattr(module, name)(*args, **kwargs)

        compiled = nnx.jit(run)
        return Compiled(lambda *args, **kwargs: compiled(module, args, kwargs), counts.copy, seconds=0.5)
