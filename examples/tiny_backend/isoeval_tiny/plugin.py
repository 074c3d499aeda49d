"""The entry point. It describes the backend and opens its model names, and does not import the framework."""

from collections.abc import Callable
from typing import Any

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="tiny",
        api_version=1,
        requires=("tinynn",),
        install="pip install isoeval-tiny",
        owns=("tinynn",),
        capabilities={"modules": "isoeval_tiny.modules:TinyModules"},
        tensors_from="numpy",
    )


@hookimpl
def isoeval_open_model(name: str) -> Callable[[], Any] | None:
    if not name.startswith("tiny:"):
        return None

    def build() -> Any:
        import tinynn

        return tinynn.load(name.removeprefix("tiny:"))

    return build
