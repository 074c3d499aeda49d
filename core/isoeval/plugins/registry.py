"""The plugin manager: asking plugins to open things, and looking up backends by name or by a value's type."""

from __future__ import annotations

import importlib.util
import sys
import threading
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

import pluggy

from isoeval.base.errors import BackendError, IsoevalError
from isoeval.base.text import quoted, summary_of
from isoeval.plugin_api import BackendSpec
from isoeval.plugins import hookspecs
from isoeval.plugins.backend import Backend
from isoeval.plugins.discovery import Plugin, discover

_manager = pluggy.PluginManager("isoeval")
_manager.add_hookspecs(hookspecs)
_lock = threading.RLock()
_plugins: dict[str, Plugin] | None = None
_discovering = False


@dataclass(frozen=True)
class BackendInfo:
    """A registered backend. ``reason`` says why it is not available, and is None if it is."""

    name: str
    available: bool
    reason: str | None
    capabilities: tuple[str, ...]


def register_built_in(plugin: ModuleType) -> None:
    """Register one of the core's own plugins."""
    _manager.register(plugin)


def opened_by_plugin(hook: str, **arguments: Any) -> Any:
    """Return what the first plugin that knows a model's name, some data or a URL makes of it, or None."""
    _registered()
    for own in reversed(getattr(_manager.hook, hook).get_hookimpls()):
        try:
            found = own.function(*(arguments[name] for name in own.argnames))
        except (IsoevalError, MemoryError):
            raise
        except Exception as cause:
            raise BackendError(f"The plugin {own.plugin_name} failed in {hook} with {summary_of(cause)}") from cause
        if found is not None:
            return found
    return None


def list_backends() -> list[BackendInfo]:
    """Return every registered backend, by name. No framework is imported.

    >>> [info.available for info in list_backends() if info.name == "numpy"]
    [True]
    """
    infos = []
    for name, plugin in _registered().items():
        reason = _reason(plugin)
        infos.append(BackendInfo(name, not reason, reason, plugin.backend.capabilities if plugin.backend else ()))
    return infos


def available_backends() -> list[Backend]:
    """Return the backends whose plugins loaded and whose frameworks are installed."""
    return [plugin.backend for plugin in _registered().values() if plugin.backend and not _reason(plugin)]


def is_imported(backend: Backend) -> bool:
    """Return whether the program has imported a backend's framework."""
    return all(sys.modules.get(module) for module in _registered()[backend.name].spec.requires)


def imported_backends(capability: str) -> list[Backend]:
    """Return the backends with a capability whose frameworks the program has imported, by name."""
    found = (plugin.backend for plugin in _registered().values() if plugin.backend and not plugin.problem)
    return sorted((b for b in found if capability in b.capabilities and is_imported(b)), key=lambda b: b.name)


def registered_specs() -> list[BackendSpec]:
    """Return each plugin's ``BackendSpec``, whether or not its framework is installed."""
    return [plugin.spec for plugin in _registered().values()]


def get_backend(name: str) -> Backend:
    """Return a backend by name.

    >>> get_backend("numpy").devices.available()
    ['cpu']
    """
    plugins = _registered()
    if not isinstance(name, str) or name not in plugins:
        raise BackendError(f"There is no backend {name!r}. The known ones are: {quoted(plugins)}.")
    plugin = plugins[name]
    reason = _reason(plugin)
    if reason or plugin.backend is None:
        raise BackendError(f"The {name} backend is not available: {reason}") from plugin.cause
    return plugin.backend


def backend_of(tensor_or_model: object) -> Backend:
    """Return the backend of a tensor, of a framework's module, or of a loaded ``Model``.

    >>> import numpy as np
    >>> backend_of(np.zeros(3)).name
    'numpy'
    """
    backend = module_backend(tensor_or_model) or owner_of(tensor_or_model) or getattr(tensor_or_model, "backend", None)
    if not isinstance(backend, Backend):
        raise BackendError(
            f"No backend knows the type {type(tensor_or_model).__qualname__}. "
            f"Give a tensor or module of one of: {quoted(_registered())}. A backend that should know it must list "
            f"{type(tensor_or_model).__module__.partition('.')[0]!r} in its 'owns'."
        )
    return backend


def owner_of(value: object, capability: str | None = None) -> Backend | None:
    """Return the backend that owns a value's type or its nearest base, if any does.

    A backend that takes its tensors from another counts only for a ``capability`` that it declares. For all else,
    its framework's objects are plain Python, or whatever their other bases make them.
    """
    kind: Any = type(value)
    return _owner_of_type(kind, capability)


def module_backend(value: object, capability: str = "modules") -> Backend | None:
    """Return the backend of a framework's module, and None for anything else."""
    backend = owner_of(value, capability)
    if backend is not None and "modules" in backend.capabilities and backend.modules.is_module(value):
        return backend
    return None


def language_backend(source: object) -> Backend | None:
    """Return the backend that opens a name or an object as a language model, if any does. Names break a tie."""
    specs = [spec for spec in registered_specs() if spec.opens is not None and spec.opens(source)]
    return get_backend(min(specs, key=lambda spec: (spec.fallback, spec.name)).name) if specs else None


@lru_cache(maxsize=1024)
def _owner_of_type(kind: type, capability: str | None) -> Backend | None:
    specs = [s for s in registered_specs() if s.tensors_from is None or capability in s.capabilities]
    for base in kind.__mro__:
        top = str(base.__module__).partition(".")[0]
        if top == "builtins":
            continue
        claims = [spec for spec in specs if top in spec.owns]
        if any(not _registered()[spec.name].problem and top in spec.owns for spec in registered_specs()):
            claims = [spec for spec in claims if not _registered()[spec.name].problem]
        owners = [spec.name for spec in claims if not spec.fallback] or [spec.name for spec in claims]
        # Where an add-on claims a framework's types too, the backend named after the framework has them.
        if top in owners or len(owners) == 1:
            return get_backend(top if top in owners else owners[0])
        if owners:
            raise BackendError(f"The backends {quoted(owners)} all claim the types of {top}. Uninstall all but one.")
    return None


def _registered() -> dict[str, Plugin]:
    global _plugins, _discovering
    if _plugins is None:
        with _lock:
            if _discovering:
                raise BackendError("A plugin asked for the backends while it was being loaded. Ask later.")
            if _plugins is None:
                _discovering = True
                try:
                    _plugins = discover(_manager, get_backend)
                finally:
                    _discovering = False
    return _plugins


def _reason(plugin: Plugin) -> str | None:
    if plugin.problem:
        return plugin.problem
    if missing := [module for module in plugin.spec.requires if not _installed(module)]:
        fix = f". Install it with: {plugin.spec.install}" if plugin.spec.install else ""
        return f"{' and '.join(missing)} is not installed{fix}"
    if isinstance(lender := plugin.spec.tensors_from, str) and (reason := _reason(_registered()[lender])):
        return f"it takes its tensors from {lender!r}, and {reason}"
    return None


def _installed(module: str) -> bool:
    if getattr(sys.modules.get(module), "__file__", None):
        return True
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    # A stray folder with the framework's name would import, as a namespace package with no origin.
    return spec is not None and spec.origin is not None
