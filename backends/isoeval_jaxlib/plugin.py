"""The entry point of the JAX backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="jax",
        api_version=1,
        requires=("jax",),
        install='pip install "isoeval[jax]"',
        owns=("jax", "jaxlib"),
        capabilities={
            "tensors": "isoeval_jaxlib.tensors:JaxTensors",
            "devices": "isoeval_jaxlib.devices:JaxDevices",
        },
        fallback=True,
    )
