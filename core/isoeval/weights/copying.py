"""``copy_weights``: copying a model's weights to its port."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from isoeval.base.closeness import is_low
from isoeval.base.errors import DataError, IsoevalWarning, ModelError, UnsupportedError
from isoeval.base.text import some_quoted
from isoeval.data.options import DataOptions
from isoeval.data.padding import DEFAULT_MASK, mask_of
from isoeval.data.schema import check_arguments
from isoeval.data.sources import EMPTY_DATA
from isoeval.evaluation.picking import first_steps
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import loaded_of
from isoeval.models.precision import in_float32, stated_precision
from isoeval.plugin_api import Layer
from isoeval.recording.folders import is_recording
from isoeval.recording.watching import Recorder
from isoeval.weights.assigning import TOLERANCE, Assigner, Side
from isoeval.weights.finding import find_matching
from isoeval.weights.maps import map_of
from isoeval.weights.moves import Slot, layers_of, slots_of
from isoeval.weights.names import NameMap, Names
from isoeval.weights.planning import plan_moves

_SAMPLES = 8


def copy_weights(
    source_model: Any, target_model: Any, *, names: Names | str | None = None, data: Any = None
) -> dict[Any, Any] | None:
    """Copy the weights and saved buffers of one model to another, in the same framework or a different one.

    Layers are paired by path, and each layer's kind determines its weight layout. Floats are cast to the target's
    dtype. If anything does not fit, nothing is changed.

    Args:
        source_model: A framework module, or the folder of a recording that has weights.
        target_model: A framework module, whose weights are set in place.
        names: A map from the source's module or weight paths to the target's. ``*`` matches one path component, None
            skips that path in both models, a tuple on one side lists the parts of a packed layer on the other, and
            ``(target, function)`` transforms the values. Or a function from each source weight's name to its target's
            name. Or ``"auto"``, to infer the map by running both models.
        data: For ``"auto"``: a batch, or anything else that ``evaluate`` accepts.

    Returns:
        For ``"auto"``, the map that was found, which ``names=`` and ``locate``'s ``pairs=`` take.

    >>> import paddle, torch
    >>> original, port = torch.nn.Linear(3, 2), paddle.nn.Linear(3, 2)
    >>> copy_weights(original, port)
    >>> port.weight.T.tolist() == original.weight.tolist()
    True
    """
    if isinstance(names, str) and names != "auto":
        raise DataError(f'names= takes a dict, a function or "auto", not {names!r}.')
    if isinstance(names, str) == (data is None):
        raise DataError('names="auto" runs both models on data=, which has no other use. Give both, or neither.')
    if isinstance(names, str) and is_recording(source_model):
        raise DataError('names="auto" has to run the source, and a recording cannot be run. Give names= a dict.')
    models = source_model, target_model
    layers = [layers_of(model, role) for model, role in zip(models, ("source", "target"), strict=True)]
    mapping = NameMap(names if isinstance(names, Mapping) else None, "names")
    for own, role in zip(layers, ("source", "target"), strict=True):
        if hidden := [layer.path for layer in own if layer.quantised and mapping.resolve(layer.path).targets]:
            raise ModelError(
                f"No weights were copied: the {role}'s {some_quoted(hidden)} are quantised. "
                "Copy between the models before quantising them, or leave those layers out with None in names=."
            )
    sources, targets = map(slots_of, models, layers)
    if isinstance(names, str):
        return _copy_as_found(models, layers, (sources, targets), data)
    if isinstance(names, Mapping):  # Quantised layers that are left out have no weights to match.
        skipped = {layer.path for own in layers for layer in own if layer.quantised}
        names = {key: value for key, value in names.items() if key not in skipped}
    _copy(sources, targets, names)
    return None


def _copy(sources: Mapping[str, Slot], targets: Mapping[str, Slot], names: Names | None) -> None:
    read = (
        pair for move in plan_moves(sources, targets, names) for pair in zip(move.targets, move.values(), strict=True)
    )
    # A source that shares tensors with the target is read whole before any of them changes.
    for target, values in [(target, values.copy()) for target, values in read] if _share(sources, targets) else read:
        target.weight.write(values)


def _share(sources: Mapping[str, Slot], targets: Mapping[str, Slot]) -> bool:
    return bool({id(s.weight.holder) for s in sources.values()} & {id(t.weight.holder) for t in targets.values()})


def _copy_as_found(
    models: Sequence[Any], layers: Sequence[Sequence[Layer]], slots: Sequence[Mapping[str, Slot]], data: Any
) -> dict[Any, Any]:
    if unreadable := next((slot for side in slots for slot in side.values() if slot.problem), None):
        raise ModelError(f"No weights were copied. {unreadable.name!r}: {unreadable.problem}")
    if _share(*slots):
        raise ModelError('The two models share weights, so names="auto" would change the source. Give names= a dict.')
    callees = [callee for model in models if isinstance(callee := loaded_of(load_model(model)).callee, LiveCallee)]
    step = next(first_steps(data, DataOptions.of(callees[0], allow_gaps=True), _SAMPLES).steps, None)
    if step is None:
        raise DataError(EMPTY_DATA)
    if callees[0].signature is not None:
        check_arguments(step, callees[0].signature)
    with suppress(UnsupportedError):  # Rounding would hide a wrong choice.
        callees = in_float32(callees) if any(is_low(stated_precision(callee)) for callee in callees) else callees
    source, target = map(Side, callees, layers, slots)
    assigner = Assigner(source, target, step, mask_of(step, DEFAULT_MASK, is_stated=False))
    try:
        found = find_matching(assigner)
        names = map_of(found.choices, *slots)
        _copy(source.slots, target.slots, names)
        if found.faults and assigner.worst_output(Recorder(()))[1] > TOLERANCE:
            message = (
                f"All weights were copied, but the target computes something else: {found.faults[0].text}. "
                "To find the fault, call locate with the returned map as pairs=."
            )
            warnings.warn(message, IsoevalWarning, stacklevel=3)
    except BaseException:
        assigner.restore()
        raise
    return names
