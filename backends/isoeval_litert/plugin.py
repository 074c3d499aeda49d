"""The entry point of the LiteRT backend. It does not import the engine."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="litert",
        api_version=1,
        requires=("ai_edge_litert",),
        install='pip install "isoeval[litert]"',
        capabilities={
            "runners": "isoeval_litert.runners:LiteRtRunners",
            "operations": "isoeval_litert.operations:LiteRtOperations",
        },
        suffixes=(".tflite",),
        recognises=lambda head: head[4:8] == b"TFL3",
        fallback=True,
    )
