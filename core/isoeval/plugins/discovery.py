"""Reading the entry points. Each plugin is loaded apart, so that a broken one harms no other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

from isoeval.plugin_api import PLUGIN_API_VERSION, BackendSpec
from isoeval.plugins import hookspecs
from isoeval.plugins.backend import CAPABILITIES, Backend
from isoeval.text import quoted, summary_of

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@dataclass(frozen=True)
class Plugin:
    """An entry point's backend, or why there is none."""

    spec: BackendSpec
    backend: Backend | None = None
    problem: str | None = None
    cause: BaseException | None = None


def discover() -> dict[str, Plugin]:
    """Return the plugins of the installed distributions, by name."""
    from importlib.metadata import entry_points  # Slow to import, and plain NumPy work needs no plugin.

    claims: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group="isoeval"):
        claims.setdefault(entry.name, []).append(entry)
    return {name: _settle(name, claims[name]) for name in sorted(claims)}


def _settle(name: str, entries: list[EntryPoint]) -> Plugin:
    plugins = [_load(entry) for entry in entries]
    if len(plugins) == 1:
        return plugins[0]
    origins = " and ".join(_origin(entry) for entry in entries)
    owns = tuple(module for plugin in plugins for module in plugin.spec.owns)
    return _broken(name, f"the name is registered more than once, by {origins}. Uninstall all but one", owns)


def _load(entry: EntryPoint) -> Plugin:
    manager = pluggy.PluginManager("isoeval")
    manager.add_hookspecs(hookspecs)
    origin = _origin(entry)
    try:
        manager.register(entry.load(), name=entry.name)
        manager.check_pending()
        spec = manager.hook.isoeval_backend()
        problem = _problem_with(spec, entry.name)
    except (Exception, SystemExit) as cause:
        return _broken(entry.name, f"its plugin {origin} failed to load ({summary_of(cause)})", cause=cause)
    return _broken(entry.name, f"its plugin {origin} {problem}") if problem else Plugin(spec, Backend(spec))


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
    for modules in (spec.requires, spec.owns):
        if isinstance(modules, str) or not all(module.isidentifier() for module in modules):
            return f"gives {modules!r} where a tuple of top-level module names belongs"
    if unknown := set(spec.capabilities) - set(CAPABILITIES):
        return f"declares the unknown capabilities {quoted(sorted(unknown))}. There are: {quoted(CAPABILITIES)}"
    return None


def _broken(name: str, problem: str, owns: tuple[str, ...] = (), cause: BaseException | None = None) -> Plugin:
    return Plugin(BackendSpec(name=name, api_version=PLUGIN_API_VERSION, owns=owns), None, problem, cause)


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value} (from {entry.dist.name})" if entry.dist else entry.value
