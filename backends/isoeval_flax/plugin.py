"""The entry point of the Flax backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="flax",
        api_version=1,
        requires=("flax", "jax"),
        install='pip install "isoeval[flax]"',
        owns=("flax",),
        capabilities={
            "modules": "isoeval_flax.modules:FlaxModules",
            "gradients": "isoeval_flax.gradients:FlaxGradients",
            "precision": "isoeval_flax.precision:FlaxPrecision",
        },
        tensors_from="jax",
        fallback=True,
    )
