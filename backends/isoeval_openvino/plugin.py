"""The entry point of the OpenVINO backend. It does not import the engine."""

from isoeval.plugin_api import BackendSpec, hookimpl


def is_ir(head: bytes) -> bool:
    """Return whether some bytes are the start of OpenVINO's own format, an XML document."""
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<") and b"<net " in head


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="openvino",
        api_version=1,
        requires=("openvino",),
        install='pip install "isoeval[openvino]"',
        capabilities={
            "runners": "isoeval_openvino.runners:OpenVinoRunners",
            "operations": "isoeval_openvino.operations:OpenVinoOperations",
        },
        suffixes=(".xml",),
        recognises=is_ir,
        fallback=True,
    )
