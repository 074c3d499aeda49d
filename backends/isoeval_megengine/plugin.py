"""The entry point of the MegEngine Lite backend. It does not import the engine."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="megengine",
        api_version=1,
        requires=("megenginelite",),
        install='pip install "isoeval[megengine]", on Python 3.10',
        capabilities={
            "devices": "isoeval_megengine.devices:MegEngineDevices",
            "runners": "isoeval_megengine.runners:MegEngineRunners",
        },
        suffixes=(".mge",),
        recognises=lambda head: any(
            mark in head[:24] for mark in (b"mgv2", b"mgb0", b"mgs1", b"MGBS", b"packed_model")
        ),
    )
