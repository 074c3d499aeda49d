"""How a backend describes itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launcher:
    """A launcher, and its environment variables for a process's rank, world size, local rank and perhaps device."""

    name: str
    rank: str
    size: str
    local_rank: str
    device: str | None = None


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """A backend, described without importing its framework.

    Attributes:
        name: What users pass as ``backend=``. It is also the name of the entry point.
        api_version: The plugin API version that the backend was written for, as a literal number.
        requires: The top-level modules that must be installed. Of a namespace package, a module within it.
        install: The command that installs them.
        owns: The top-level modules whose types (tensors, modules, loaders) belong to this backend.
        capabilities: For each capability, ``"module:Class"``. The class is imported, and called without
            arguments, when the capability is first used.
        launchers: With ``collectives``, the launchers that belong to its engine.
        engine_priority: Where any engine would do, the installed engine with the highest priority is used.
        suffixes: With ``runners``, the file extensions of its model files, such as ``".onnx"``.
        recognises: Returns whether some bytes are the start of one of its model files.
        opens: With ``language``, returns whether a name or an object is one of its models. It imports nothing.
        tensors_from: The backend whose ``tensors`` and ``devices`` it uses, if it has none of its own. Where the
            framework chooses that at startup, a function that returns the name.
        fallback: Whether it gives way to another plugin that has its name or owns the same modules.
    """

    name: str
    api_version: int
    requires: tuple[str, ...] = ()
    install: str = ""
    owns: tuple[str, ...] = ()
    capabilities: Mapping[str, str] = field(default_factory=dict)
    launchers: tuple[Launcher, ...] = ()
    engine_priority: int = 0
    suffixes: tuple[str, ...] = ()
    recognises: Callable[[bytes], bool] | None = None
    opens: Callable[[object], bool] | None = None
    tensors_from: str | Callable[[], str] | None = None
    fallback: bool = False
