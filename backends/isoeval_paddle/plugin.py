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
            "runners": "isoeval_paddle.runners:PaddleRunners",
            "metrics": "isoeval_paddle.metrics:PaddleMetrics",
            "transfers": "isoeval_paddle.transfers:PaddleTransfers",
            "reductions": "isoeval_paddle.reductions:PaddleReductions",
            "precision": "isoeval_paddle.precision:PaddlePrecision",
            "operations": "isoeval_paddle.operations:PaddleOperations",
            "gradients": "isoeval_paddle.gradients:PaddleGradients",
            "sharding": "isoeval_paddle.sharding:PaddleSharding",
        },
        launchers=(
            Launcher(
                "paddle.distributed.launch",
                rank="PADDLE_TRAINER_ID",
                size="PADDLE_TRAINERS_NUM",
                local_rank="PADDLE_LOCAL_RANK",
                device="FLAGS_selected_gpus",
            ),
        ),
        engine_priority=20,
        suffixes=(".json", ".pdmodel"),
        # The older format starts with its first block, whose number is 0 and whose parent is -1.
        recognises=lambda head: b'"base_code"' in head[:32] or b"\x08\x00\x10\xff\xff\xff" in head[:16],
    )
