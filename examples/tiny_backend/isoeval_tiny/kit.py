"""What the conformance rules need from tinynn. The tensors are NumPy's, and so is that part of the kit."""

from collections.abc import Mapping
from typing import Any

import tinynn
from isoeval.plugin_api import Array


class TinyKit:
    def model(self, weights: Mapping[str, Array]) -> Any:
        conv, norm, fc = tinynn.Conv(2, 2, 2), tinynn.BatchNorm(2), tinynn.Dense(8, 8)
        conv.kernel.value, conv.bias.value = weights["conv.weight"].transpose(2, 3, 1, 0), weights["conv.bias"]
        norm.scale.value, norm.bias.value = weights["norm.weight"], weights["norm.bias"]
        norm.mean.value, norm.var.value = weights["norm.running_mean"], weights["norm.running_var"]
        fc.kernel.value, fc.bias.value = weights["fc.weight"].T, weights["fc.bias"]
        return tinynn.Sequential(conv=conv, norm=norm, drop=tinynn.Dropout(), flat=tinynn.Flatten(), fc=fc)

    def modes(self, model: Any) -> dict[str, bool]:
        return {name: layer.training for name, layer in model.children().items()}

    def freeze(self, model: Any, path: str) -> None:
        for layer in [getattr(model, path)] if path else model.children().values():
            layer.training = False

    def needs_gradient(self, tensor: Any) -> bool:
        return False

    def process_state(self) -> None:
        return None

    def weight_updates(self) -> dict[str, Any]:
        return {"assigning": lambda model: setattr(model.fc.kernel, "value", 2 * model.fc.kernel.value)}

    def numeric_switches(self) -> dict[str, Any]:
        return {}
