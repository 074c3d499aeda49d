"""The kit's model files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from isoeval.plugin_api import Array
from isoeval_torch.framework import torch
from isoeval_torch.kit.caching import on_each_operation
from isoeval_torch.kit.modules import ModulesKit
from isoeval_torch.kit.tensors import TensorsKit


class RunnersKit(ModulesKit):
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        model, x, jit = self.model(weights).eval(), torch.zeros(5, 2, 3, 3), import_module("torch.jit")
        torch.export.save(torch.export.export(model, (x,)), folder / "fixed.pt2")
        torch.export.save(
            torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n", max=1000)}]), folder / "any.pt2"
        )
        jit.save(jit.script(model.train()), folder / "script.pt")
        kinds = {"fixed.pt2": "a program with a fixed batch", "any.pt2": "a program", "script.pt": "TorchScript"}
        return {kind: folder / name for name, kind in kinds.items()}

    def two_input_files(self, folder: Path) -> dict[str, Path]:
        inputs, jit = (torch.ones(5, 3), torch.zeros(5, 3)), import_module("torch.jit")
        torch.export.save(torch.export.export(_TwoInputs(), inputs), folder / "two.pt2")
        jit.save(jit.script(_TwoInputs()), folder / "two.pt")
        return {"a program": folder / "two.pt2", "TorchScript": folder / "two.pt"}

    def typed_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        for dtype, array in weights.items():
            weight = TensorsKit().tensor(array)
            torch.export.save(torch.export.export(_Joining(weight), (weight.new_ones(5, 3),)), folder / f"{dtype}.pt2")
        return {dtype: folder / f"{dtype}.pt2" for dtype in weights}

    def bounded_files(self, folder: Path) -> dict[str, Path]:
        shapes = [{0: torch.export.Dim("n", min=3, max=9)}]
        torch.export.save(
            torch.export.export(_Doubling(), (torch.ones(5, 3),), dynamic_shapes=shapes), folder / "n.pt2"
        )
        return {"a program": folder / "n.pt2"}

    def threads_used(self, run: Callable[[], Any]) -> int:
        counts: list[int] = []
        with on_each_operation(lambda name: counts.append(torch.get_num_threads()) if "conv" in name else None):
            run()
        return counts[-1]


class _TwoInputs(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, z: torch.Tensor, a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return z - a, self.factor * z + a


class _Joining(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.weight, x])


class _Doubling(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 2 * x
