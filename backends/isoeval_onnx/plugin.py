"""The entry point of the ONNX Runtime backend. It does not import the engine."""

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="onnx",
        api_version=1,
        requires=("onnxruntime",),
        install='pip install "isoeval[onnx]"',
        capabilities={
            "devices": "isoeval_onnx.devices:OnnxDevices",
            "runners": "isoeval_onnx.runners:OnnxRunners",
            "operations": "isoeval_onnx.operations:OnnxOperations",
        },
        suffixes=(".onnx",),
        # The first field of the protocol buffer is the format's version, a small number.
        recognises=lambda head: len(head) > 2 and head[0] == 8 and head[1] < 64 and head[2] & 7 in (0, 2),
    )
