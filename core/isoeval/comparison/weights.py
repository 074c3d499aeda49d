"""``copy_weights``: from a model to its port."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from isoeval.errors import ModelError, UnsupportedError
from isoeval.host import Array, host_dtype, is_float
from isoeval.models.weights import dotted
from isoeval.plugin_api import Weight
from isoeval.plugins.registry import module_backend
from isoeval.tensors.columns import same_row


class _Slot(NamedTuple):
    """A weight, with its name in its own framework. ``dtype`` is None if it has no plain values."""

    name: str
    kind: str
    weight: Weight
    dtype: str | None
    problem: str | None


def copy_weights(source_model: Any, target_model: Any) -> None:
    """Give a model the weights and saved buffers of another, in the same framework or a different one.

    Layers pair by their paths, and each layer's kind says how its weights are laid out. Floats are cast to
    the target's dtype. If anything does not fit, nothing is changed and the error names all of it.

    >>> import paddle, torch
    >>> original, port = torch.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    >>> copy_weights(original, port)
    >>> port.weight.T.tolist() == original.weight.tolist()
    True
    """
    sources, targets = _slots(source_model, "source"), _slots(target_model, "target")
    pairs = [(sources[key], target) for key, target in targets.items() if key in sources]
    problems = [
        *_unpaired(targets, [target for _, target in pairs], "missing: the source has nothing for"),
        *_unpaired(sources, [source for source, _ in pairs], "left over: the target has no place for"),
        *(problem for source, target in pairs if (problem := _misfit(source, target))),
    ]
    plan: dict[int, tuple[_Slot, _Slot]] = {}
    for source, target in [] if problems else pairs:
        first, tied = plan.setdefault(id(target.weight.tensor), (source, target))
        if tied is not target and not same_row(_values(first, tied), _values(source, target)):
            problems.append(f"{tied.name!r} and {target.name!r} are tied in the target, but differ in the source")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise ModelError(
            f"The weights do not fit, and none was copied:{listed}\n"
            "Give the two models the same layers, under the same names."
        )
    for source, target in plan.values():
        target.weight.write(_values(source, target))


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
            slots[dotted(layer.path, key)] = _Slot(dotted(layer.path, weight.name), layer.kind, weight, dtype, problem)
    return slots


def _unpaired(slots: dict[str, _Slot], paired: list[_Slot], words: str) -> Iterator[str]:
    # A tensor that goes by several names needs a partner under only one of them.
    served = {id(slot.weight.tensor) for slot in paired}
    return (f"{words} {slot.name!r}" for slot in slots.values() if id(slot.weight.tensor) not in served)


def _misfit(source: _Slot, target: _Slot) -> str | None:
    if source.dtype is None or target.dtype is None:
        return f"{target.name!r}: {source.problem or target.problem}"
    kinds = {source.kind, target.kind}
    # A layer of the user's own may stand in for a known one, unless frameworks differ on that one's layout.
    if len(kinds) > 1 and ("other" not in kinds or "linear" in kinds):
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
