"""The entry point. It describes the backend, and does not import the framework."""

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
