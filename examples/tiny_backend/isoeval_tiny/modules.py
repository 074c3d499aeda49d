"""tinynn's models, as isoeval sees them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tinynn
from isoeval.plugin_api import Array, Layer, Weight, canonical_settings, rearranged

KINDS = {tinynn.Dense: "linear", tinynn.Conv: "conv", tinynn.BatchNorm: "batch_norm"}
ROLES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
KERNEL_AXES = {"linear": (1, 0), "conv": (3, 2, 0, 1)}


class TinyModules:
    def is_module(self, value: object) -> bool:
        return isinstance(value, tinynn.Module)

    def forward_of(self, module: Any) -> Any:
        return module.forward

    @contextmanager
    def inference(self, module: Any) -> Iterator[None]:
        modes = [] if module is None else [(inner, inner.training) for _, inner in walk("", module)]
        try:
            for inner, _ in modes:
                inner.training = False
            yield
        finally:
            for inner, training in modes:
                inner.training = training

    def layers(self, module: Any) -> list[Layer]:
        return [describe(path, inner) for path, inner in walk("", module)]


def walk(path: str, module: Any) -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, inner in module.children().items():
        yield from walk(f"{path}.{name}" if path else name, inner)


def describe(path: str, module: Any) -> Layer:
    kind = KINDS.get(type(module), "other")
    weights = {}
    for name, value in vars(module).items():
        if isinstance(value, tinynn.Variable):
            weight = weight_of(name, value)
            weights[ROLES.get(name, name)] = rearranged(weight, KERNEL_AXES[kind]) if name == "kernel" else weight
    settings = canonical_settings(epsilon=getattr(module, "epsilon", None))
    if kind == "conv":
        settings = canonical_settings(kernel_size=module.size, stride=1, padding="valid", dilation=1, groups=1)
    return Layer(path, kind, weights, module, type(module).__name__.lower(), settings)


def weight_of(name: str, variable: Any) -> Weight:
    def write(array: Array) -> None:
        variable.value = array.copy()

    return Weight(name, variable.value, variable.value.shape, lambda: variable.value, write, variable=variable)
