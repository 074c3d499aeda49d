"""The entry point. It describes the backend, and does not import JAX."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="jax",
        api_version=1,
        requires=("jax",),
        install="pip install jax",
        owns=("jax", "jaxlib"),
        capabilities={
            "tensors": "isoeval_jax.tensors:JaxTensors",
            "devices": "isoeval_jax.devices:JaxDevices",
        },
    )
