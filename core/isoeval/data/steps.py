"""Making other batches from one that is ready for the model: a copy, some of its rows, or other inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from isoeval.base.host import Array
from isoeval.base.trees import map_leaves
from isoeval.data.collating import resized
from isoeval.data.options import DataOptions
from isoeval.data.schema import Step
from isoeval.store.sections import MASK_FIELD, OWN_SECTION
from isoeval.tensors.convert import in_place_of
from isoeval.tensors.leaves import copy_tensors, host_array


def copy_of(step: Step) -> Step:
    """Copy a batch, since the data source may reuse a buffer and ``postprocess`` may modify its batch."""
    data, args, kwargs = copy_tensors((step.data, step.args, step.kwargs))
    sections = {name: {key: rows.copy() for key, rows in columns.items()} for name, columns in step.sections.items()}
    return step._replace(data=data, args=args, kwargs=kwargs, sections=sections)


def rows_of(step: Step, picks: Array, options: DataOptions, with_data: bool = True) -> Step:
    """Return a copy of some of a batch's rows, padded as they are."""
    rows = len(step.indices)
    given: dict[Any, Any] = step.kwargs or dict(enumerate(step.args))
    inputs = {
        key: resized(value, rows, picks, options.axes, *options.names_of(key, place))
        for place, (key, value) in enumerate(given.items())
    }
    args, kwargs = ((), inputs) if step.kwargs else (tuple(inputs.values()), {})
    data = resized(step.data, rows, picks, options.axes) if with_data else None
    sections = {name: {key: own.take(picks) for key, own in columns.items()} for name, columns in step.sections.items()}
    return Step(data, step.positions[picks], step.indices[picks], args, kwargs, sections)


def with_inputs(step: Step, change: Callable[[Array], Array]) -> Step:
    """Return a batch with a function applied to the values of each tensor among its inputs."""

    def changed(leaf: Any) -> Any:
        array = host_array(leaf)
        return leaf if array is None or (values := change(array)) is array else in_place_of(leaf, values)

    args, kwargs = map_leaves(changed, (step.args, step.kwargs))
    return step._replace(args=args, kwargs=kwargs)


def padding_of(step: Step) -> Array | None:
    """Return the mask that ``with_masks`` has added to a batch, if it marks any padding."""
    column = step.sections.get(OWN_SECTION, {}).get(MASK_FIELD)
    return None if column is None or column.values.all() else column.values
