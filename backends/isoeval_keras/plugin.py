"""The entry point of the Keras backend. It does not import the framework."""

from importlib import import_module

from isoeval.plugin_api import BackendSpec, hookimpl


@hookimpl
def isoeval_backend() -> BackendSpec:
    return BackendSpec(
        name="keras",
        api_version=1,
        requires=("keras",),
        install='pip install "isoeval[keras]"',
        owns=("keras",),
        capabilities={
            "modules": "isoeval_keras.modules:KerasModules",
            "gradients": "isoeval_keras.gradients:KerasGradients",
            "precision": "isoeval_keras.precision:KerasPrecision",
            "runners": "isoeval_keras.runners:KerasRunners",
        },
        suffixes=(".keras",),
        # A zip file with this first member.
        recognises=lambda head: head.startswith(b"PK\x03\x04") and head[30:].startswith(b"metadata.json"),
        tensors_from=lambda: import_module("isoeval_keras.framework").checked_engine(),
        fallback=True,
    )
