"""The ``operations`` capability: observing the individual operations within a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.text import first_line
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.reproducers import Reproducer


@dataclass(frozen=True)
class Operation:
    """One operation in a model's computation. Unknown attributes are empty.

    Attributes:
        name: The framework's name for it, such as ``softmax`` or ``MatMul``.
        module: The path of the module that it belongs to.
        source: Where the user's code calls it, as ``file:line``.
        code: The text of that line.
        node: Its name in a model file.
        quantised: Whether it quantises, or computes with quantised values.
        caveat: Why it is less exact on this machine than elsewhere.
    """

    name: str
    module: str = ""
    source: str = ""
    code: str = ""
    node: str = ""
    quantised: bool = False
    caveat: str = ""


OnOperation = Callable[[Operation, Sequence[Any], Sequence[Any]], Sequence[Any]]
Stepper = Callable[[Mapping[str, Any], OnOperation], Mapping[str, Any]]


class Step(NamedTuple):
    """A node of a model file. ``run`` takes the values whose keys are in ``reads``, and returns those of ``makes``."""

    operation: Operation
    reads: Sequence[Hashable]
    makes: Sequence[Hashable]
    run: Callable[[Sequence[Any]], Sequence[Any]]


def step_through(
    steps: Sequence[Step], inputs: Mapping[Any, Any], outputs: Mapping[str, Hashable], on_operation: OnOperation
) -> dict[str, Any]:
    """Run a file's nodes in order for a ``Stepper``, on the inputs by key. Return the named keys' values."""
    values, kept = dict(inputs), set(outputs.values())
    last_reader = {key: place for place, step in enumerate(steps) for key in step.reads}
    for place, (operation, reads, makes, run) in enumerate(steps):
        read = [values[key] for key in reads]
        try:
            made = run(read)
        except Exception as cause:
            raise ModelError(f"The node {operation.node!r} ({operation.name}) fails: {first_line(cause)}") from cause
        values.update(zip(makes, on_operation(operation, read, made), strict=True))
        for key in {*reads, *makes} - kept:
            if last_reader.get(key, place) == place:
                del values[key]
    return {name: values[key] for name, key in outputs.items()}


class Operations(Protocol):
    """The ``operations`` capability: the intermediate values of a model.

    After each operation that gives tensors, ``on_operation(operation, inputs, outputs)`` is called with the tensors
    whose values it read and those that it made or changed. The model continues with the returned tensors.
    A tensor is the same object wherever it is passed, since that shows what depends on what.
    """

    @optional
    def watch(self, on_operation: OnOperation) -> AbstractContextManager[None]:
        """Report this thread's operations to ``on_operation``, except the callback's own. By default unsupported."""
        raise UnsupportedError("This backend cannot show the operations of a module.")

    @optional
    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        """Return a function that runs a model file on its runner's inputs and reports each operation.

        By default unsupported.
        """
        raise UnsupportedError("This backend cannot show the values within a model file.")

    @optional
    def subgraph(
        self, source: Path | tuple[bytes, ...], inputs: Mapping[str, Any], first: str, last: str
    ) -> Reproducer:
        """Return a file's nodes from one to another, with what they get when the file is run on some inputs.

        By default unsupported.
        """
        raise UnsupportedError("This backend cannot cut a part out of a model file.")
