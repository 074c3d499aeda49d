"""The entry point of the PyTorch backend. It does not import the framework."""

from isoeval.plugin_api import BackendSpec, Launcher, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="torch",
        api_version=1,
        requires=("torch",),
        install='pip install "isoeval[torch]"',
        owns=("torch",),
        capabilities={
            "tensors": "isoeval_torch.tensors:TorchTensors",
            "devices": "isoeval_torch.devices:TorchDevices",
            "collectives": "isoeval_torch.collectives:TorchCollectives",
            "modules": "isoeval_torch.modules:TorchModules",
            "loaders": "isoeval_torch.loaders:TorchLoaders",
            "caching": "isoeval_torch.caching:TorchCaching",
            "runners": "isoeval_torch.runners:TorchRunners",
            "metrics": "isoeval_torch.metrics:TorchMetrics",
            "transfers": "isoeval_torch.transfers:TorchTransfers",
            "reductions": "isoeval_torch.reductions:TorchReductions",
            "precision": "isoeval_torch.precision:TorchPrecision",
            "operations": "isoeval_torch.operations:TorchOperations",
            "gradients": "isoeval_torch.gradients:TorchGradients",
            "sharding": "isoeval_torch.sharding:TorchSharding",
        },
        launchers=(Launcher("torchrun", rank="RANK", size="WORLD_SIZE", local_rank="LOCAL_RANK"),),
        engine_priority=30,
        suffixes=(".pt2", ".pt", ".pth", ".ts", ".torchscript"),
        # A zip file whose first member is in a folder, which that of a NumPy file is not.
        recognises=lambda head: (
            head.startswith(b"PK\x03\x04") and b"/" in head[30 : 30 + int.from_bytes(head[26:28], "little")]
        ),
    )
