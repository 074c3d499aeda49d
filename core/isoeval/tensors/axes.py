"""The batch axis of each tensor."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isoeval.base.errors import DataError
from isoeval.base.trees import map_leaves
from isoeval.tensors.leaves import host_array, shape_of

BatchAxis = int | Mapping[str, int]


@dataclass(frozen=True)
class BatchAxes:
    """Batch axes: ``named`` gives them for some inputs and outputs. The rest use ``default`` if it fits, else 0."""

    default: int | None = None
    named: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, option: BatchAxis | None) -> BatchAxes:
        """Parse the ``batch_axis=`` option."""
        given = option.values() if isinstance(option, Mapping) else [0 if option is None else option]
        if not all(isinstance(axis, numbers.Integral) and not isinstance(axis, bool) for axis in given):
            raise DataError(f"batch_axis= takes an axis, such as 1, or a dict of axes by name, not {option!r}.")
        if isinstance(option, Mapping):
            return cls(None, {str(name): int(axis) for name, axis in option.items()})
        return cls(None if option is None else int(option))

    def __bool__(self) -> bool:
        return bool(self.default) or any(self.named.values())

    def stated_name(self, *names: str) -> str | None:
        """Return the entry of ``named`` that covers one of a tensor's names: ``state`` covers ``state.0``."""
        covering = (key for key in self.named for name in names if name == key or name.startswith(f"{key}."))
        return max(covering, key=len, default=None)

    def axis_of(self, shape: Sequence[Any], rows: int | None, *names: str) -> int:
        """Return the batch axis of a tensor with these names, in a batch of ``rows`` samples if that is known."""
        if (name := self.stated_name(*names)) is not None:
            axis = self.named[name]
            if not -len(shape) <= axis < len(shape):
                raise DataError(f"batch_axis= gives {name!r} the axis {axis}, but its shape is {tuple(shape)}.")
            return axis % len(shape)
        axis = self.default or 0
        return axis % len(shape) if -len(shape) <= axis < len(shape) and rows in (None, shape[axis]) else 0

    def settled(self, values: Mapping[str, Any], rows: int) -> BatchAxes:
        """Fix the axes found in one batch for all batches, since in another batch two axes may fit by chance."""
        shapes = {name: shape for name, value in values.items() if (shape := shape_of(value))}
        return BatchAxes(
            self.default, {**self.named, **{n: self.axis_of(shape, rows, n) for n, shape in shapes.items()}}
        )

    def to_first(self, tree: Any, rows: int, *names: str) -> Any:
        """Return a tree with each tensor's batch axis first."""

        def moved(leaf: Any) -> Any:
            axis = self.axis_of(shape, rows, *names) if (shape := shape_of(leaf)) else 0
            return np.moveaxis(np.asarray(host_array(leaf)), axis, 0) if axis else leaf

        return map_leaves(moved, tree) if self else tree

    def from_first(self, tree: Any, *names: str) -> Any:
        """Return a tree with each tensor's first axis moved to its batch axis."""

        def moved(leaf: Any) -> Any:
            axis = self.axis_of(shape, None, *names) if (shape := shape_of(leaf)) else 0
            return np.ascontiguousarray(np.moveaxis(np.asarray(host_array(leaf)), 0, axis)) if axis else leaf

        return map_leaves(moved, tree) if self else tree
