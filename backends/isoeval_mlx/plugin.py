"""The entry point of the MLX backend. It does not import the framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isoeval.plugin_api import BackendError, BackendSpec, ModelError, hookimpl
from isoeval_mlx.sources import INSTALL, is_name, opens


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="mlx",
        api_version=1,
        requires=("mlx.core",),
        install=INSTALL,
        owns=("mlx",),
        capabilities={
            "tensors": "isoeval_mlx.tensors:MlxTensors",
            "devices": "isoeval_mlx.tensors:MlxDevices",
            "modules": "isoeval_mlx.modules:MlxModules",
            "precision": "isoeval_mlx.precision:MlxPrecision",
            "gradients": "isoeval_mlx.gradients:MlxGradients",
            "language": "isoeval_mlx.language:MlxLanguages",
        },
        opens=opens,
        fallback=True,
    )


@hookimpl
def isoeval_open_model(name: str, options: dict[str, Any], generate: dict[str, Any] | None) -> Callable[[], Any] | None:
    def build() -> Any:
        if options or generate is not None:
            raise ModelError(f"{name!r} takes no options and does not generate. Give a function that calls mlx-lm.")
        try:
            from isoeval_mlx.language import MlxLanguages
        except ModuleNotFoundError as error:
            raise BackendError(f"The model {name!r} needs {error.name}. Install it with: {INSTALL}") from None
        return MlxLanguages().open(name, None)

    return build if is_name(name) else None
