"""Discovering plugins from entry points. One that is broken is unregistered, and so affects no other."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

from isoeval.base.errors import BackendError
from isoeval.base.text import quoted, summary_of
from isoeval.plugin_api import PLUGIN_API_VERSION, BackendSpec
from isoeval.plugins.backend import BORROWED, CAPABILITIES, Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


# What each capability cannot work without.
_NEEDS = {
    "modules": "tensors",
    "caching": "modules",
    "precision": "modules",
    "gradients": "modules",
    "sharding": "collectives",
    "metrics": "tensors",
    "transfers": "devices",
    "reductions": "transfers",
}


@dataclass(frozen=True)
class Plugin:
    """An entry point's backend, or the reason that it failed to load."""

    spec: BackendSpec
    backend: Backend | None = None
    problem: str | None = None
    cause: BaseException | None = None


def discover(manager: pluggy.PluginManager, get_backend: Callable[[str], Backend]) -> dict[str, Plugin]:
    """Register the installed plugins, and return the backends and the failures by name.

    Backends look each other up lazily, through ``get_backend``.
    """
    from importlib.metadata import entry_points  # Slow to import, and plain NumPy work needs no plugin.

    claims: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group="isoeval"):
        claims.setdefault(entry.name, []).append(entry)
    plugins = {name: plugin for name in sorted(claims) if (plugin := _settle(manager, name, claims[name]))}
    return {name: _with_lender(plugin, plugins, get_backend) for name, plugin in plugins.items()}


def _with_lender(plugin: Plugin, plugins: dict[str, Plugin], get_backend: Callable[[str], Backend]) -> Plugin:
    spec, source = plugin.spec, plugin.spec.tensors_from
    if source is None:
        return plugin

    def problem_with(name: str) -> str | None:
        if name not in plugins:
            return f"it takes its tensors from {name!r}, and there is no such backend. Install one"
        theirs = plugins[name].spec
        lacking = [c for c in BORROWED if c not in theirs.capabilities and c not in spec.capabilities]
        if lacking and not plugins[name].problem:
            return f"it takes its tensors from {name!r}, which has no {quoted(lacking)} of its own"
        return None

    def lender() -> Backend:
        name = source if isinstance(source, str) else source()
        if problem := problem_with(name):
            raise BackendError(f"The {spec.name} backend is not available: {problem}.")
        return get_backend(name)

    if isinstance(source, str) and (problem := problem_with(source)):
        return Plugin(spec, None, problem)
    return Plugin(spec, Backend(spec, lender))


def _settle(manager: pluggy.PluginManager, name: str, entries: list[EntryPoint]) -> Plugin | None:
    plugins = [plugin for entry in entries if (plugin := _load(manager, entry))]
    preferred = [plugin for plugin in plugins if not plugin.spec.fallback] or plugins
    if len(preferred) <= 1:
        return next(iter(preferred), None)
    origins = " and ".join(_origin(entry) for entry in entries)
    owns = tuple(module for plugin in plugins for module in plugin.spec.owns)
    return _broken(name, f"the name is registered more than once, by {origins}. Uninstall all but one", owns)


def _load(manager: pluggy.PluginManager, entry: EntryPoint) -> Plugin | None:
    """Register a plugin. Return its backend or its failure, and None if it only opens things."""
    origin, cause, spec = _origin(entry), None, None
    try:
        module = entry.load()
        if not manager.is_registered(module):
            manager.register(module, name=origin)
        manager.check_pending()
        hooks = [caller.name for caller in manager.get_hookcallers(module) or ()]
        if hooks and "isoeval_backend" not in hooks:
            return None
        spec = manager.subset_hook_caller("isoeval_backend", manager.get_plugins() - {module})()
        if not (problem := _problem_with(spec, entry.name)):
            return Plugin(spec, Backend(spec))
    except (Exception, SystemExit) as error:
        problem, cause = f"failed to load ({summary_of(error)})", error
    if manager.has_plugin(origin):
        manager.unregister(name=origin)
    # It keeps its claim, so that its modules get this reason and do not run as plain functions.
    owns = spec.owns if isinstance(spec, BackendSpec) and isinstance(spec.owns, (tuple, list)) else ()
    return _broken(entry.name, f"its plugin {origin} {problem}", tuple(owns), cause)


def _problem_with(spec: object, name: str) -> str | None:
    if not isinstance(spec, BackendSpec):
        return "has no isoeval_backend hook that returns a BackendSpec"
    if spec.api_version != PLUGIN_API_VERSION:
        return (
            f"was written for plugin API version {spec.api_version}, and this isoeval has version "
            f"{PLUGIN_API_VERSION}. Install releases of the two that match"
        )
    if spec.name != name:
        return f"calls its backend {spec.name!r}. Give the entry point and the BackendSpec the same name"
    for modules, pattern in ((spec.requires, r"\w+(\.\w+)*"), (spec.owns, r"\w+")):
        if isinstance(modules, str) or not all(re.fullmatch(pattern, module) for module in modules):
            return f"gives {modules!r} where a tuple of top-level module names belongs"
    if unknown := set(spec.capabilities) - set(CAPABILITIES):
        return f"declares the unknown capabilities {quoted(sorted(unknown))}. There are: {quoted(CAPABILITIES)}"
    return _problem_with_capabilities(spec)


def _problem_with_capabilities(spec: BackendSpec) -> str | None:
    declared = set(spec.capabilities)
    for capability, target in spec.capabilities.items():
        if not isinstance(target, str) or not re.fullmatch(r"[^:]+:\w+", target):
            return f"gives {target!r} for {capability!r}, where 'module:Class' belongs"
    if spec.tensors_from is not None:
        if not (isinstance(spec.tensors_from, str) or callable(spec.tensors_from)):
            return f"gives {spec.tensors_from!r} for tensors_from, where a backend's name belongs"
        if "tensors" in declared:
            return "declares both 'tensors' and tensors_from. Leave one out"
        declared.update(BORROWED)
    if "language" in declared and not callable(spec.opens):
        return "declares 'language' without opens=, the function that says which models are its own"
    for capability, needed in _NEEDS.items():
        if capability in declared and needed not in declared:
            fix = (
                "Declare it too, or name another backend's in tensors_from" if needed in BORROWED else "Declare it too"
            )
            return f"declares {capability!r}, which cannot work without {needed!r}. {fix}"
    return None


def _broken(name: str, problem: str, owns: tuple[str, ...] = (), cause: BaseException | None = None) -> Plugin:
    return Plugin(BackendSpec(name=name, api_version=PLUGIN_API_VERSION, owns=owns), None, problem, cause)


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value} (from {entry.dist.name})" if entry.dist else entry.value
