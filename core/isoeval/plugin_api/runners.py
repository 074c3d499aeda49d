"""The ``runners`` capability: loading and running exported model files."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import Array
from isoeval.base.text import quoted
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.modules import Compiled


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model. An attribute that the model does not declare is None.

    Attributes:
        dtype: A dtype's name, ``"str"``, or the engine's own type name for a non-tensor.
        shape: For each axis its length, or for a dynamic one a name or None.
        optional: Whether an input may be left out.
        quantised: The integer dtype that the runner scales it to or from. An input may also be given as those integers.
    """

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    optional: bool = False
    quantised: str | None = None

    def __str__(self) -> str:
        axes = (
            "" if self.shape is None else f" [{', '.join('*' if axis is None else str(axis) for axis in self.shape)}]"
        )
        quantised = f", quantised to {self.quantised}" if self.quantised else ""
        return f"{self.dtype or 'any'}{axes}{', optional' * self.optional}{quantised}"


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """The options given to ``load_model``. A runner must honour each option that is set, or raise ``ModelError``.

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

    def refuse(self, engine: str, *names: str) -> None:
        """Raise ``ModelError`` if one of the named options is set."""
        if given := [name for name in names if getattr(self, name) != getattr(RunnerOptions(), name)]:
            shown = "options" if given[0] == "engine" else given[0]
            raise ModelError(f"{engine} has no {shown}= for a file. Leave it out.")


class Runner(Protocol):
    """A model file loaded in its engine. One thread uses it at a time, but not always the same thread."""

    @property
    def inputs(self) -> Sequence[TensorSpec]:
        """Its inputs, in order."""

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """Its outputs, in order. Empty if they are only known after a run."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that it was loaded from, including weight files."""

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Mapping[str, Any]:
        """Return at least the requested outputs (all for None), by name. No run may affect another, or its results."""

    def clone(self) -> Runner:
        """Return a runner for another thread, which shares the weights where it can, and outlives this one."""

    @property
    @optional
    def framework(self) -> str:
        """The backend whose tensors it takes: its own, on its device, or by default ``"numpy"``."""
        return "numpy"

    @property
    @optional
    def resizes(self) -> bool:
        """Whether the engine may accept other batch sizes than ``inputs`` declares. By default False."""
        return False

    @property
    @optional
    def ordered(self) -> bool:
        """Whether ``inputs`` is in export order, as by default. If not, multiple inputs can only be passed by name."""
        return True

    @property
    @optional
    def bounds(self) -> Mapping[Any, range]:
        """The lengths that a dynamic axis takes, by its name. By default any."""
        return {}

    @property
    @optional
    def compressed(self) -> Sequence[Array]:
        """The constants that the file stores as floats of 16 bits, unless it is quantised. By default none."""
        return ()

    @optional
    def with_compressed(self, constants: Sequence[Array]) -> Runner:
        """Return a runner with other values for each of ``compressed``. By default this raises ``UnsupportedError``."""
        raise UnsupportedError("This engine cannot replace a file's constants.")

    @property
    @optional
    def compute_dtype(self) -> str | None:
        """The float of 16 bits that the engine is set to compute in, whatever the file says. By default None."""
        return None

    @optional
    def compile(self, options: Mapping[str, Any]) -> Compiled:
        """Return ``run``, compiled. By default this raises ``UnsupportedError``."""
        raise UnsupportedError("This engine has only its one way of running. Leave mode= out, and see optimization=.")

    @optional
    def close(self) -> None:
        """Finish the profile. The runner is dropped afterwards, so by default there is nothing to do."""
        return


class Runners(Protocol):
    """The ``runners`` capability: loading model files."""

    def load(self, source: Path | tuple[bytes, ...], options: RunnerOptions) -> Runner:
        """Load a model from a path, or from the bytes of each of its files. No content may crash the process."""


def checked_options(options: Mapping[str, Any], known: Collection[str], engine: str) -> dict[str, Any]:
    """Return a copy of engine-specific options, or raise ``ModelError`` for an unknown name."""
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), n=8, cutoff=0)
            raise ModelError(
                f"{engine} has no option {name!r} here. The closest that it has: {quoted(close)}. "
                "The device, threads, optimisation and profile have arguments of their own in load_model."
            )
    return dict(options)
