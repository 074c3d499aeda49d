"""A loaded model: one way to call a module of any framework, a plain function, or a model file."""

from __future__ import annotations

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from isoeval.base.trees import flatten
from isoeval.models.callees import Callee
from isoeval.models.choosing import Decision
from isoeval.models.loaded import LoadedModel
from isoeval.plugin_api import TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import copy_tensors, tensor_backend


class Model:
    """A model that takes tensors of any framework and runs in inference mode. ``load_model`` makes one.

    As a context manager, it is closed when the block ends.

    Attributes:
        name: Its source string, or the name of its class or function.
        backend: The backend that runs it.
        device: The device that it runs on.
        mode: ``"eager"``, ``"compiled"`` or ``"auto"``.
        inputs: A file's declared inputs, or the named parameters of a ``forward`` or function.
        outputs: A file's declared outputs. A module or function declares none.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.name: str = loaded.name
        self.backend: Backend = loaded.callee.backend
        self.device: str = loaded.callee.device
        self.mode: str = loaded.mode
        self.inputs: tuple[TensorSpec, ...] = loaded.callee.inputs
        self.outputs: tuple[TensorSpec, ...] = loaded.callee.outputs
        self._loaded = loaded
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="isoeval-model")

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.backend.name} on {self.device}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model once. A module's train/eval modes are restored afterwards.

        A module's or function's result is returned unchanged. A file returns its only output, or a dict of several.
        """
        with self._lock, self._callee.session():
            return self._callee.present(self._loaded.run(*self._callee.prepare(args, kwargs, False)))

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call on the model's own thread, with a copy of the inputs, and return its future."""
        _ = self._callee
        args, kwargs = copy_tensors((args, kwargs))
        return self._worker.submit(self._for_another_thread, *args, **kwargs)

    def _for_another_thread(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self(*args, **kwargs)
        for leaf in flatten(result)[0]:
            if backend := tensor_backend(leaf):
                backend.tensors.compute(leaf)
        return result

    def clone(self) -> Model:
        """Return a copy for another thread, sharing the weights where possible. The copy does not profile or dump."""
        with self._lock:
            return Model(self._loaded.clone())

    @property
    def decisions(self) -> tuple[Decision, ...]:
        """Whether it runs eager or compiled, and why, for each shape of input so far. Empty in eager mode."""
        return self._loaded.decisions

    def close(self) -> None:
        """Wait for the queued calls, finish the profile and the dump, and free the engine."""
        with suppress(RuntimeError):  # From a callback on its own thread, there is no waiting for that thread.
            self._worker.shutdown()
        with self._lock:
            self._loaded.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _callee(self) -> Callee:
        return self._loaded.callee


def loaded_of(model: Model) -> LoadedModel:
    """Return a model's internal ``LoadedModel``."""
    return model._loaded
