"""The one list of rules, which feeds the command, the functions, pytest and the docs."""

from importlib import import_module

from isoeval_conformance.rule import REGISTERED, Rule

_MODULES = (
    "plugin",
    "tensors",
    "hashing",
    "devices",
    "accelerators",
    "modules",
    "layers",
    "intercepting",
    "operations",
    "gradients",
    "precision",
    "loaders",
    "metrics",
    "cross",
    "accumulator",
    "writer",
    "cache",
    "caching",
    "runners",
    "language",
    "collectives",
    "sharding",
)


def all_rules() -> list[Rule]:
    """Return every rule, in the order in which they run."""
    names = [import_module(f"{__name__}.{module}").__name__ for module in _MODULES]
    return sorted(REGISTERED.values(), key=lambda rule: (names.index(rule.function.__module__), rule.id))
