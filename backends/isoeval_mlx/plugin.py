"""The entry point of the MLX backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="mlx",
        api_version=1,
        requires=("mlx.core",),
        install='pip install "isoeval[mlx]"',
        owns=("mlx",),
        fallback=True,
    )
