"""The entry point of the NumPy backend."""

from isoeval.plugin_api import BackendSpec, Launcher, hookimpl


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
            "collectives": "isoeval_numpy.collectives:NumpyCollectives",
        },
        launchers=(
            Launcher("mpiexec", rank="PMI_RANK", size="PMI_SIZE", local_rank="MPI_LOCALRANKID"),
            Launcher(
                "mpiexec",
                rank="OMPI_COMM_WORLD_RANK",
                size="OMPI_COMM_WORLD_SIZE",
                local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
            ),
        ),
        engine_priority=10,
    )
