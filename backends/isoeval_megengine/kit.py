"""The conformance kit for MegEngine."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from isoeval.plugin_api import Array
from isoeval_megengine.framework import float_mode_kept

with float_mode_kept():
    import megengine
    from megengine import functional


class MegEngineKit:
    def model_files(self, weights: Mapping[str, Array], folder: Path) -> dict[str, Path]:
        by_channel = ("conv.bias", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
        w = {n: megengine.Tensor(a.reshape(1, -1, 1, 1) if n in by_channel else a) for n, a in weights.items()}

        def forward(x: Any) -> Any:
            y = functional.conv2d(x, w["conv.weight"], w["conv.bias"])
            y = (y - w["norm.running_mean"]) / functional.sqrt(w["norm.running_var"] + 1e-5)
            y = functional.flatten(y * w["norm.weight"] + w["norm.bias"], 1)
            return functional.linear(y, w["fc.weight"], w["fc.bias"])

        traced = megengine.jit.trace(forward, symbolic=True, capture_as_const=True)
        traced(megengine.Tensor(np.zeros((5, 2, 3, 3), "float32")))
        traced.dump(str(folder / "model.mge"), arg_names=["x"], output_names=["y"], optimize_for_inference=False)
        return {"a .mge file": folder / "model.mge"}
