"""The capability ``runners``."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from isoeval.errors import ModelError
from isoeval.plugin_api.modules import Compiled
from isoeval.text import quoted


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. What the model does not state is None.

    Attributes:
        dtype: A dtype's name, ``"str"``, or the engine's own word for what is no tensor.
        shape: For each axis its length, or for a dynamic one a name or None.
        optional: Whether an input may be left out.
    """

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    optional: bool = False

    def __str__(self) -> str:
        axes = (
            "" if self.shape is None else f" [{', '.join('*' if axis is None else str(axis) for axis in self.shape)}]"
        )
        return f"{self.dtype or 'any'}{axes}{', optional' * self.optional}"


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """What ``load_model`` was given. A runner obeys each option that is set, or raises ``ModelError``.

    Attributes:
        device: One of the backend's available devices.
        optimization: From 0, for none, to 3, for all that the engine has.
        keep_on_device: Whether outputs stay on the device, in the engine's own type.
        profile: The file for the engine's profile, which is complete once the runner is closed.
        save_optimized: The file to save the optimised model to, at loading.
        engine: The engine's own options.
    """

    device: str = "cpu"
    threads: int | None = None
    optimization: int | None = None
    keep_on_device: bool = False
    profile: Path | None = None
    save_optimized: Path | None = None
    engine: Mapping[str, Any] = field(default_factory=dict)


class Runner(Protocol):
    """A model file in its engine. It is used by one thread at a time, which may change.

    It may also have ``bounds``: a dict from the name of a dynamic axis to the ``range`` of lengths that it takes.
    """

    @property
    def framework(self) -> str:
        """The backend whose tensors it takes: its own, on its device, or ``"numpy"``."""

    @property
    def inputs(self) -> Sequence[TensorSpec]:
        """Its inputs, in order."""

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """Its outputs, in order. Empty if only running it tells."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that it was read from, those with its weights included."""

    @property
    def resizes(self) -> bool:
        """Whether the engine may take other lengths than its inputs state, which are then only an example's."""

    @property
    def ordered(self) -> bool:
        """Whether ``inputs`` is in the order in which they were exported. If not, several go only by name."""

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Mapping[str, Any]:
        """Return at least the wanted outputs, or with None all, by name. Later runs do not change them."""

    def clone(self) -> Runner:
        """Return a runner for another thread, which shares the weights where it can, and outlives this one."""

    def compile(self, options: Mapping[str, Any]) -> Compiled:
        """Return ``run``, compiled, or raise ``UnsupportedError``."""

    def close(self) -> None:
        """Finish the profile and free the engine."""


class Runners(Protocol):
    """The capability ``runners``: model files."""

    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> Runner:
        """Load a file, or the bytes of each of a model's files. Whatever they hold, the process must survive."""


def checked_options(options: Mapping[str, Any], known: Collection[str], engine: str) -> dict[str, Any]:
    """Return a copy of an engine's own options, having checked their names."""
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), n=8, cutoff=0)
            raise ModelError(
                f"{engine} has no option {name!r} here. The closest that it has: {quoted(close)}. "
                "The device, threads, optimisation and profile have arguments of their own in load_model."
            )
    return dict(options)
