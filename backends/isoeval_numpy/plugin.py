"""The entry point of the NumPy backend."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="numpy",
        api_version=1,
        requires=("numpy",),
        install="pip install numpy",
        owns=("numpy",),
        capabilities={
            "tensors": "isoeval_numpy.tensors:NumpyTensors",
            "devices": "isoeval_numpy.devices:NumpyDevices",
        },
    )
