"""A loaded model: one way to call a module of any framework, a plain function, or a model file."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from isoeval.errors import ModelError
from isoeval.models.callees import Args, Callee, Kwargs
from isoeval.models.choosing import Chooser, Decision, warn_of_eager
from isoeval.models.deployed import FileCallee
from isoeval.models.dumping import Dump
from isoeval.models.refitting import in_fixed_batches
from isoeval.plugin_api import TensorSpec
from isoeval.plugins.backend import Backend
from isoeval.tensors.leaves import tensor_backend
from isoeval.trees import map_leaves

Callback = Callable[[dict[str, Any]], object]
# Takes a batch's arguments, and how many more batches there will be if that is known.
BatchCall = Callable[[Args, Kwargs, float | None], Any]


class Model:
    """A model that takes tensors of any framework and runs in inference mode. ``load_model`` makes one.

    As a context manager, it is closed when the block ends.

    Attributes:
        name: Its source string, or the name of its class or function.
        backend: The backend that runs it.
        device: The device that it runs on.
        mode: ``"eager"``, ``"compiled"`` or ``"auto"``.
        inputs: What a file states of its inputs, or the named parameters of a ``forward`` or function.
        outputs: What a file states of its outputs. A module or function states nothing.
    """

    def __init__(
        self,
        name: str,
        callee: Callee,
        mode: str = "eager",
        on_start: Callback | None = None,
        on_finish: Callback | None = None,
        dump: Dump | None = None,
    ) -> None:
        self.name: str = name
        self.backend: Backend = callee.backend
        self.device: str = callee.device
        self.mode: str = mode
        self.inputs: tuple[TensorSpec, ...] = callee.inputs
        self.outputs: tuple[TensorSpec, ...] = callee.outputs
        self._open: Callee | None = callee
        self._on_start = on_start
        self._on_finish = on_finish
        self._dump = dump
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="isoeval-model")
        self._chooser: Chooser | None = None
        # What load_model needs to load it again with other options.
        self._recipe: tuple[Any, dict[str, Any]] = None, {}
        if mode != "eager":
            self._prepare_compiling(callee)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.backend.name} on {self.device}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model once. A module's modes are as before when this returns.

        A module or function returns what it returns. A file returns its only output, or a dict of several.
        """
        with self._lock, self._callee.session():
            return self._callee.present(self._run(args, kwargs, False, None))

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call on the model's own thread, with a copy of the inputs, and return its future."""
        _ = self._callee
        args, kwargs = map_leaves(_copied, (args, kwargs))
        return self._worker.submit(self, *args, **kwargs)

    def clone(self) -> Model:
        """Return a model for another thread, which shares the weights where it can. It profiles and dumps nothing."""
        with self._lock:
            twin = Model(self.name, self._callee.clone(), self.mode, self._on_start, self._on_finish)
        twin._recipe = self._recipe
        return twin

    @property
    def decisions(self) -> tuple[Decision, ...]:
        """Whether it runs eager or compiled, and why, for each shape of input so far. Empty in eager mode."""
        return () if self._chooser is None else self._chooser.decisions

    def close(self) -> None:
        """Wait for the queued calls, finish the profile and the dump, and free the engine."""
        with suppress(RuntimeError):  # From a callback on its own thread, there is no waiting for that thread.
            self._worker.shutdown()
        with self._lock:
            callee, self._open, self._recipe = self._open, None, (None, {})
            if self._chooser is not None:
                self._chooser.release()
            if self._dump is not None:
                self._dump.close()
            if callee is not None:
                callee.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _callee(self) -> Callee:
        if self._open is None:
            raise ModelError(f"The model {self.name!r} is closed. Load it again.")
        return self._open

    @contextmanager
    def _session(self) -> Iterator[BatchCall]:
        """Enter inference mode once, for many batches. Each is copied, since a model may work in place."""
        callee = self._callee

        def call(args: Args, kwargs: Kwargs, calls_left: float | None) -> Any:
            if not isinstance(callee, FileCallee):
                result = self._run(args, kwargs, True, calls_left)
                return callee.name_outputs(result) if callee.outputs else result
            inputs = callee.bind(args, kwargs)

            def once(named: dict[str, Any]) -> dict[str, Any]:
                return callee.name_outputs(self._run((), named, callee.may_write, calls_left))

            size = callee.batch_size
            return once(inputs) if size is None else in_fixed_batches(once, inputs, callee.inputs, size)

        with callee.session():
            yield call

    def _provenance(self, for_resuming: bool) -> dict[str, Any]:
        """Return what a run records of the model. Call it within a session."""
        own = {"model": self.name, "backend": self.backend.name, "device": self.device, "mode": self.mode}
        return {**own, **self._callee.provenance(for_resuming)}

    def _run(self, args: Args, kwargs: Kwargs, copy: bool, calls_left: float | None) -> Any:
        callee = self._callee
        args, kwargs = callee.prepare(args, kwargs, copy)
        if self._on_start is not None:
            self._on_start(callee.name_inputs(args, kwargs))
        dumped = {} if self._dump is None else map_leaves(_copied, callee.name_inputs(args, kwargs))
        result = (
            callee.function(*args, **kwargs) if self._chooser is None else self._chooser.run(args, kwargs, calls_left)
        )
        if self._dump is not None:
            self._dump.add(dumped, callee.name_outputs(result))
        if self._on_finish is not None:
            self._on_finish(callee.name_outputs(result))
        return result

    def _prepare_compiling(self, callee: Callee) -> None:
        def synchronize() -> None:
            if "devices" in callee.backend.capabilities:
                callee.backend.devices.synchronize(callee.device)

        try:
            with callee.session():
                self._chooser = Chooser(self.mode, callee.function, callee.compile(), synchronize)
        except ModelError as error:
            if self.mode != "auto" or error.__cause__ is None:
                raise
            warn_of_eager(f"it cannot be compiled. {error}")


def _copied(leaf: Any) -> Any:
    backend = tensor_backend(leaf)
    return leaf if backend is None else backend.tensors.clone(leaf)
