"""The entry point of the Paddle backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="paddle",
        api_version=1,
        requires=("paddle",),
        install='pip install "isoeval[paddle]"',
        owns=("paddle",),
        capabilities={
            "tensors": "isoeval_paddle.tensors:PaddleTensors",
            "devices": "isoeval_paddle.devices:PaddleDevices",
            "modules": "isoeval_paddle.modules:PaddleModules",
            "loaders": "isoeval_paddle.loaders:PaddleLoaders",
        },
    )
