"""A model's weights by name, and moves, which copy source weights into target weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import Array, dtype_name, host_dtype, is_float
from isoeval.base.text import first_line, quoted
from isoeval.models.weights import dotted
from isoeval.plugin_api import Layer, Weight
from isoeval.plugins.registry import get_backend, module_backend
from isoeval.recording.folders import Recording, is_recording
from isoeval.tensors.leaves import host_array


class Slot(NamedTuple):
    """A weight under its canonical name. If its values cannot be read, ``dtype`` is None and ``problem`` says why."""

    key: str
    role: str
    layer: Layer
    weight: Weight
    dtype: str | None
    problem: str | None

    @property
    def name(self) -> str:
        """The weight's name in its framework."""
        return dotted(self.layer.path, self.weight.name)

    @property
    def alias(self) -> str | None:
        return self.layer.alias and dotted(self.layer.alias, self.role)

    @property
    def identity(self) -> tuple[int, int | None]:
        """A key that is equal for tied weights."""
        return id(self.weight.holder), self.weight.part


class Misfit(Exception):
    """Raised with the reason why a move cannot be made."""


class Move(NamedTuple):
    """A copy of weights. Without a function, the sources are concatenated and split into the targets along axis 0."""

    sources: tuple[Slot, ...]
    targets: tuple[Slot, ...]
    function: Callable[..., Any] | None = None

    def check(self) -> None:
        """Raise ``Misfit`` unless the move can be made."""
        for slot in (*self.sources, *self.targets):
            if slot.dtype is None:
                raise Misfit(f"{slot.name!r}: {slot.problem}")
        if self.function is None:
            self.turns()
        if self.function is not None or len({slot.dtype for slot in (*self.sources, *self.targets)}) > 1:
            self.values()

    def values(self) -> list[Array]:
        """Return each target's values, in its dtype and canonical layout. They may be views of a source."""
        arrays = [slot.weight.read() for slot in self.sources]
        if self.function is not None:
            arrays = self._computed(self.function, arrays)
        else:
            turn_sources, turn_targets = self.turns()
            arrays = [array.T if turn_sources else array for array in arrays]
            if len(arrays) + len(self.targets) > 2:
                rows = [slot.weight.shape[-turn_targets] for slot in self.targets]
                arrays = np.split(np.concatenate(arrays), list(itertools.accumulate(rows))[:-1])
            arrays = [array.T if turn_targets else array for array in arrays]
        return [_cast(array, slot) for array, slot in zip(arrays, self.targets, strict=True)]

    def turns(self) -> tuple[bool, bool]:
        """Return whether the sources and the targets need transposing: ``[in, out]`` opposite a linear layer."""
        sides, name = (self.sources, self.targets), quoted(slot.name for slot in self.targets)
        kinds = [side[0].layer.kind for side in sides]
        options = [(False, False)]
        if kinds[0] != kinds[1] and "other" not in kinds:
            raise Misfit(f"{name} belongs to a layer of kind {kinds[0]} in the source but {kinds[1]} in the target")
        # A layer of the user's own may stand in for a known one, but frameworks differ on a linear one's layout.
        if set(kinds) == {"linear", "other"} and all(len(side[0].weight.shape) == 2 for side in sides):
            turned = (kinds[0] == "other", kinds[1] == "other")
            options = [turned] if sides[turned[1]][0].weight.transposed else [(False, False), turned]
        fitting = [pair for pair in options if _joined(sides[0], pair[0]) == _joined(sides[1], pair[1]) is not None]
        if len(fitting) > 1:
            raise Misfit(
                f"{name} is square, and on one side of no known kind, so it may be [in, out] or [out, in]. "
                "Give its entry a function: numpy.transpose or numpy.asarray"
            )
        if not fitting:
            shapes = (" + ".join(str(slot.weight.shape) for slot in side) for side in sides)
            raise Misfit("{} has shape {} in the source but {} in the target".format(name, *shapes))
        return fitting[0]

    def _computed(self, function: Callable[..., Any], arrays: list[Array]) -> list[Array]:
        name = quoted(slot.name for slot in self.targets)
        try:
            result = function(*map(np.array, arrays))  # Copies, since it may work in place.
            parts = list(result) if len(self.targets) > 1 else [result]
            found = [np.asarray(part) if (array := host_array(part)) is None else array for part in parts]
        except Exception as cause:
            raise Misfit(f"the function for {name} raises {first_line(cause)}") from cause
        shapes = [array.shape for array in found], [slot.weight.shape for slot in self.targets]
        if shapes[0] != shapes[1]:
            raise Misfit(f"the function for {name} gives the shapes {shapes[0]!s:.100}, and the target has {shapes[1]}")
        return found


def layers_of(model: Any, role: str) -> list[Layer]:
    """Return a model's layers. Raise unless it is a module or, for the source, a recording with weights."""
    if role == "source" and is_recording(model):
        if not (recording := Recording(model)).has_weights:
            raise ModelError(f"{str(model)!r} holds no weights. Record it with weights=True, or --weights.")
        return recording.layers
    backend = module_backend(model)
    if backend is None:
        raise ModelError(
            f"The {role} is a value of type {type(model).__qualname__}. copy_weights takes live modules, "
            "such as a torch.nn.Module or a paddle.nn.Layer. The source may also be a recording's folder."
        )
    return backend.modules.layers(model)


def slots_of(model: Any, layers: Sequence[Layer]) -> dict[str, Slot]:
    """Return a module's weights by their canonical names."""
    backend, slots = module_backend(model) or get_backend("numpy"), {}
    for layer in layers:
        for role, weight in layer.weights.items():
            try:
                dtype, problem = backend.tensors.describe(weight.tensor).dtype, None
            except UnsupportedError as error:
                dtype, problem = None, str(error)
            key = dotted(layer.path, role)
            slots[key] = Slot(key, role, layer, weight, dtype, problem)
    return slots


def _joined(slots: Sequence[Slot], turned: bool) -> tuple[int, ...] | None:
    shapes = [slot.weight.shape[:: -1 if turned else 1] for slot in slots]
    if len(shapes) == 1:
        return shapes[0]
    is_alike = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if is_alike else None


def _cast(values: Array, target: Slot) -> Array:
    dtype = dtype_name(values.dtype)
    if dtype == target.dtype:
        return values
    if not (is_float(dtype) and is_float(str(target.dtype))):
        raise Misfit(f"{target.name!r} is {dtype} in the source but {target.dtype} in the target")
    with np.errstate(over="ignore"):
        cast = values if dtype == "float64" else values.astype(np.float32)
        cast = cast.astype(host_dtype(str(target.dtype)))
    if (np.isfinite(values) > np.isfinite(cast)).any():
        raise Misfit(f"{target.name!r} has values that are too large for the target's {target.dtype}")
    return cast
