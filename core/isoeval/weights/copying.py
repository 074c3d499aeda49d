"""``copy_weights``: from a model to its port."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from isoeval.errors import ModelError, UnsupportedError
from isoeval.host import Array, host_dtype, is_float
from isoeval.models.weights import dotted
from isoeval.plugin_api import Weight, parts_of
from isoeval.plugins.registry import module_backend
from isoeval.tensors.columns import same_row
from isoeval.weights.names import NameMap, Names


class _Slot(NamedTuple):
    """A weight, with its name in its own framework. ``dtype`` is None if it has no plain values."""

    name: str
    alias: str | None
    kind: str
    weight: Weight
    dtype: str | None
    problem: str | None

    @property
    def identity(self) -> tuple[int, int | None]:
        """What tied weights share."""
        return id(self.weight.tensor), self.weight.part


def copy_weights(source_model: Any, target_model: Any, *, names: Names | None = None) -> None:
    """Give a model the weights and saved buffers of another, in the same framework or a different one.

    Layers pair by their paths, and each layer's kind says how its weights are laid out. Floats are cast to
    the target's dtype. If anything does not fit, nothing is changed and the error names all of it.

    Args:
        source_model: A live module.
        target_model: A live module, whose weights are set in place.
        names: From the source's paths of modules or weights to the target's. ``*`` is any one part of a path,
            None leaves out what either model has there, and a tuple on one side stands for the equal parts of a
            packed layer on the other. Or a function from the name of each source weight to that of its target.

    >>> import paddle, torch
    >>> original, port = torch.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    >>> copy_weights(original, port)
    >>> port.weight.T.tolist() == original.weight.tolist()
    True
    """
    sources, targets = _slots(source_model, "source"), _slots(target_model, "target")
    sources, problems = _renamed(sources, targets, names)
    aliases = {slot.alias: key for key, slot in sources.items() if slot.alias}
    found = {
        key: next((k for k in (key, slot.alias, aliases.get(key)) if k in sources), None)
        for key, slot in targets.items()
    }
    pairs = [(sources[source], targets[key]) for key, source in found.items() if source is not None]
    problems += [
        *_unpaired(targets, [target for _, target in pairs], "missing: the source has nothing for"),
        *_unpaired(sources, [source for source, _ in pairs], "left over: the target has no place for"),
        *(problem for source, target in pairs if (problem := _misfit(source, target))),
    ]
    plan: dict[Any, tuple[_Slot, _Slot]] = {}
    for source, target in [] if problems else pairs:
        first, tied = plan.setdefault(target.identity, (source, target))
        if tied is not target and not _stay_tied((first, tied), (source, target)):
            problems.append(f"{tied.name!r} and {target.name!r} are tied in the target, but differ in the source")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise ModelError(
            f"The weights do not fit, and none was copied:{listed}\n"
            "Give the two models the same layers, and map those that are named otherwise with names=."
        )
    # A source that shares tensors with the target is read whole before any of them changes.
    shared = {id(slot.weight.tensor) for slot in sources.values()} & {id(t.weight.tensor) for t in targets.values()}
    read = ((target, _values(source, target)) for source, target in plan.values())
    for target, values in [(target, values.copy()) for target, values in read] if shared else read:
        target.weight.write(values)


def _slots(model: Any, role: str) -> dict[str, _Slot]:
    backend = module_backend(model)
    if backend is None:
        raise ModelError(
            f"The {role} is a value of type {type(model).__qualname__}. copy_weights takes live modules, "
            "such as a torch.nn.Module or a paddle.nn.Layer."
        )
    slots = {}
    for layer in backend.modules.layers(model):
        for key, weight in layer.weights.items():
            try:
                dtype, problem = backend.tensors.describe(weight.tensor).dtype, None
            except UnsupportedError as error:
                dtype, problem = None, str(error)
            alias = layer.alias and dotted(layer.alias, key)
            slots[dotted(layer.path, key)] = _Slot(
                dotted(layer.path, weight.name), alias, layer.kind, weight, dtype, problem
            )
    return slots


def _renamed(
    sources: dict[str, _Slot], targets: dict[str, _Slot], names: Names | None
) -> tuple[dict[str, _Slot], list[str]]:
    """Return the sources under the targets' names. Targets that are left out or packed are changed in place."""
    joined = (
        {key: value for key, value in names.items() if isinstance(key, tuple)} if isinstance(names, Mapping) else {}
    )
    if joined and isinstance(names, Mapping):
        # Several that go into one: the one is split, under names of our own.
        parts = {target: tuple(f"{target}.#{n}" for n in range(len(keys))) for keys, target in joined.items()}
        split, unused = _renamed(targets, {}, parts)
        if unused:
            return sources, unused
        targets.clear()
        targets.update(split)
        own = {key: part for keys, target in joined.items() for key, part in zip(keys, parts[target], strict=True)}
        names = {**{key: value for key, value in names.items() if key not in joined}, **own}
    mapping, found, problems = NameMap(names, "names"), defaultdict(list), []
    for key, slot in sources.items():
        new = mapping.rename(key)
        if isinstance(new, (tuple, list)) and (slot.weight.shape or (1,))[0] % len(new):
            problems.append(f"{slot.name!r} has shape {slot.weight.shape}, which is not {len(new)} equal parts")
        elif isinstance(new, (tuple, list)):
            for name, weight in zip(new, parts_of(slot.weight, len(new)), strict=True):
                found[name].append(slot._replace(weight=weight))
        elif new is not None:
            found[new].append(slot if new == key else slot._replace(alias=None))
    if isinstance(names, Mapping):
        left_out = NameMap({key: None for key, value in names.items() if value is None}, "names")
        for key in [key for key in targets if left_out.rename(key) is None and key not in found]:
            del targets[key]
        unused_keys = [key for key in mapping.unused() if names[key] is not None or key in left_out.unused()]
        problems += [f"names= has {key!r}, which matches no weight" for key in unused_keys]
    for name, slots in found.items():
        if len({slot.identity for slot in slots}) > 1:
            problems.append(f"names= takes both {slots[0].name!r} and {slots[-1].name!r} to {name!r}")
    return {name: slots[0] for name, slots in found.items()}, problems


def _unpaired(slots: dict[str, _Slot], paired: list[_Slot], words: str) -> Iterator[str]:
    # A tensor that goes by several names needs a partner under only one of them.
    served = {slot.identity for slot in paired}
    return iter(dict.fromkeys(f"{words} {slot.name!r}" for slot in slots.values() if slot.identity not in served))


def _stay_tied(one: tuple[_Slot, _Slot], other: tuple[_Slot, _Slot]) -> bool:
    """Say whether two sources agree on a tied target, which each of its layers may read in its own layout."""
    a, b = _values(*one), _values(*other)
    flipped = one[1].weight.read().strides != other[1].weight.read().strides
    return same_row(a, b.T if flipped else b)


def _misfit(source: _Slot, target: _Slot) -> str | None:
    if source.dtype is None or target.dtype is None:
        return f"{target.name!r}: {source.problem or target.problem}"
    kinds = {source.kind, target.kind}
    # A layer of the user's own may stand in for a known one, unless frameworks differ on that one's layout.
    if len(kinds) > 1 and ("other" not in kinds or ("linear" in kinds and len(source.weight.shape) > 1)):
        return f"{target.name!r} belongs to a layer of kind {source.kind} in the source but {target.kind} in the target"
    if source.weight.shape != target.weight.shape:
        return f"{target.name!r} has shape {source.weight.shape} in the source but {target.weight.shape} in the target"
    if source.dtype != target.dtype and not (is_float(source.dtype) and is_float(target.dtype)):
        return f"{target.name!r} is {source.dtype} in the source but {target.dtype} in the target"
    if (
        source.dtype != target.dtype
        and (np.isfinite(source.weight.read()) > np.isfinite(_values(source, target))).any()
    ):
        return f"{target.name!r} has values that are too large for the target's {target.dtype}"
    return None


def _values(source: _Slot, target: _Slot) -> Array:
    values = source.weight.read()
    if source.dtype == target.dtype:
        return values
    with np.errstate(over="ignore"):
        return values.astype(np.float64).astype(host_dtype(str(target.dtype)))
