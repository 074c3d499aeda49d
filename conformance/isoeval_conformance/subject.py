"""The subject under test, which each rule receives."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array, Launch, Reproducer, Tensors
from isoeval.plugins.backend import CAPABILITIES
from isoeval_conformance import inputs
from isoeval_conformance.expectations import NotApplicable, expect_bits, expect_equal, shown
from isoeval_conformance.kit import CheckedKit


def read_run(folder: Path) -> dict[str, Any]:
    """Return a run folder in the form that the writer rules check."""
    run = isoeval.open_run(folder)
    return {"complete": run.complete, "index": run.index, **{name: run.read(name) for name in run.fields}}


@dataclass
class Subject:
    """A backend on a device, and the protocol implementations that are tested with its tensors."""

    name: str
    device: str = "cpu"
    make_accumulator: Callable[[int], Any] = isoeval.ResultsAccumulator
    make_writer: Callable[[Path], Any] = isoeval.NpzWriter
    read: Callable[[Path], Mapping[str, Any]] = read_run
    make_cache: Callable[[], Any] = isoeval.MemoryCache
    on_input: Callable[[str], None] = lambda text: None
    nproc: int = 2
    run_on_ranks: Callable[[Subject, str], None] | None = None
    # Within a rank: its place, and a folder that all ranks see.
    launch: Launch | None = None
    shared: Path | None = None
    # Set by a rule whose rank has to exit while the others go on.
    leaves_early: bool = False
    scratch: Path | None = None
    input: str = field(default="", init=False)

    @cached_property
    def backend(self) -> isoeval.Backend:
        return isoeval.get_backend(self.name)

    @cached_property
    def kit(self) -> Any:
        return CheckedKit(self.name, self.backend.tensor_owner.name)

    @cached_property
    def model_files(self) -> Mapping[str, Path]:
        """The kit's model in each file format. The files are written once, since exporting is slow."""
        self._kept = tempfile.TemporaryDirectory(prefix="isoeval-conformance-")
        return dict(self.kit.model_files(inputs.model_weights(), Path(self._kept.name)))

    @property
    def tensors(self) -> Tensors:
        return self.backend.tensors

    @property
    def dtypes(self) -> list[str]:
        """The dtypes that the backend declares, and that the installed ml_dtypes lets NumPy hold."""
        return [dtype for dtype in inputs.host_dtypes() if dtype in self.tensors.dtypes]

    def given(self, text: str) -> None:
        """Record the rule's current input, for the report of a failure, a crash or a hang."""
        self.input = text
        self.on_input(text)

    def folder(self) -> Path:
        """Return a new, empty folder that is removed after the rule."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def tensor(self, array: Array) -> Any:
        """Return a tensor that the kit made, on the device."""
        tensor = self.kit.tensor(np.array(array, order="C"))
        return tensor if self.device == "cpu" else self.backend.devices.move(tensor, self.backend.device(self.device))

    def expect_tensor(self, tensor: Any, expected: Array) -> None:
        """Fail unless a value is one of the backend's tensors, and the kit reads exactly the expected bits from it."""
        self.expect_own(tensor)
        expect_bits(self.kit.values(tensor), expected)

    def expect_own(self, tensor: Any) -> None:
        expect_equal({"backend": isoeval.backend_of(tensor).name}, {"backend": self.backend.tensor_owner.name})

    def run(self, model: Any, *arrays: Array) -> Any:
        """Return a module's output in inference mode."""
        with self.backend.modules.inference(model):
            return self.backend.modules.as_function(model)(*map(self.tensor, arrays))

    def require_mutable(self) -> None:
        if not self.kit.mutable:
            raise NotApplicable("its tensors cannot change in place")

    def require_member(self, capability: str, name: str) -> None:
        """Make the rule unsupported if the backend leaves an optional method to its default."""
        method = getattr(getattr(self.backend, capability), name)
        if getattr(method, "__func__", None) is getattr(CAPABILITIES[capability], name):
            raise NotApplicable(f"it has no {capability}.{name}()")

    def outputs_of(self, reproducer: Reproducer) -> list[Array]:
        """Run a reproducer's code on its files and inputs."""
        folder = self.folder()
        for name, data in reproducer.files.items():
            (folder / name).write_bytes(data)
        variables: dict[str, Any] = {"np": np, "folder": folder, "inputs": dict(reproducer.inputs)}
        exec(reproducer.code, variables)
        return [np.asarray(output) for output in variables["outputs"]]

    def plain_tensors(self, dtypes: list[str] | None = None) -> Iterator[tuple[Any, Array]]:
        """Yield contiguous tensors of each dtype and shape, with their values."""
        for dtype in dtypes or self.dtypes:
            for shape in inputs.SHAPES:
                array = inputs.array_of(dtype, shape)
                self.given(shown(array))
                yield self.tensor(array), array
            array = inputs.special_values(dtype)
            self.given(shown(array))
            yield self.tensor(array), array

    def views(self) -> Iterator[tuple[Any, Array]]:
        """Yield strided and offset views of each dtype, with their values."""
        for dtype in self.dtypes:
            array = inputs.array_of(dtype, (4, 6))
            tensor = self.tensor(array)
            for text, index in inputs.VIEWS.items():
                self.given(f"{text}, where x is {shown(array)}")
                if index is None:
                    yield self.kit.transpose(tensor), array.T
                else:
                    yield self.kit.view(tensor, index), array[(*index, ...)]

    def random_views(self) -> Iterator[tuple[Any, Array]]:
        """Yield seeded random views, with their values."""
        for array, index, transposed in inputs.random_views(self.dtypes):
            self.given(f"x[{index}]{', transposed' if transposed else ''}, where x is {shown(array)}")
            tensor, part = self.kit.view(self.tensor(array), index), array[(*index, ...)]
            yield (self.kit.transpose(tensor), part.T) if transposed else (tensor, part)

    def oddities(self) -> Iterator[tuple[Any, Array]]:
        """Yield the kit's unusual tensors, with their values."""
        for text, (tensor, array) in self.kit.oddities().items():
            self.given(f"{text}: {shown(array)}")
            yield tensor, array

    def all_tensors(self) -> Iterator[tuple[Any, Array]]:
        """Yield the plain tensors, the views and the unusual tensors."""
        yield from self.plain_tensors()
        yield from self.views()
        yield from self.oddities()
