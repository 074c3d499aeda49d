"""The entry point of the Paddle backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, Launcher, hookimpl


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
            "collectives": "isoeval_paddle.collectives:PaddleCollectives",
            "modules": "isoeval_paddle.modules:PaddleModules",
            "loaders": "isoeval_paddle.loaders:PaddleLoaders",
            "caching": "isoeval_paddle.caching:PaddleCaching",
        },
        launchers=(
            Launcher(
                "paddle.distributed.launch",
                rank="PADDLE_TRAINER_ID",
                size="PADDLE_TRAINERS_NUM",
                local_rank="PADDLE_LOCAL_RANK",
            ),
        ),
        engine_priority=20,
    )
