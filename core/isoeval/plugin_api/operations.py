"""The ``operations`` capability: observing the individual operations within a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from isoeval.base.errors import UnsupportedError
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
