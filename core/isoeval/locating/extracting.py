"""Writing a reproducer of the first finding: its inputs, weights and outputs, and a script that needs no isoeval."""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.closeness import is_low
from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array, as_numbers, dtype_name, is_float
from isoeval.base.masks import real_places
from isoeval.base.trees import flatten, rebuild
from isoeval.locating.blame import Fault
from isoeval.locating.effects import Case, Findings
from isoeval.locating.results import LayerComparison
from isoeval.locating.search import Search
from isoeval.locating.steps import in_steps
from isoeval.models.callees import Args, Kwargs
from isoeval.models.deployed import FileCallee
from isoeval.models.intercepting import Around, Forward, distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.models.precision import in_float32
from isoeval.models.weights import dotted
from isoeval.plugin_api import Layer, Reproducer
from isoeval.recording.folders import claimed
from isoeval.recording.sides import Running
from isoeval.recording.values import Match, arrays_in, match, snapshot
from isoeval.recording.watching import Recorder, arguments_for
from isoeval.store.files import Folder
from isoeval.tensors.leaves import host_array, tensor_backend
from isoeval.weights.names import is_within

_SCRIPT = '''"""Fails as long as the candidate differs from the reference. finding.txt tells where."""

from pathlib import Path

import numpy as np

folder = Path(__file__).parent
inputs, stored = (dict(np.load(folder / name)) for name in ("inputs.npz", "outputs.npz"))

{code}

expected, actual = stored["reference"].astype(np.float64), np.asarray(outputs[0], np.float64)
assert actual.shape == expected.shape, f"the shape is {{actual.shape}}, and the reference's {{expected.shape}}"
real = stored["is_real"]  # False at padding.
error = np.linalg.norm(np.where(real, actual - expected, 0)) / np.linalg.norm(np.where(real, expected, 0))
assert error <= {tolerance:.3g}, f"the relative error is {{error:.1e}}"
print(f"The two agree: the relative error is {{error:.1e}}.")
'''
_STORED = '# This part could not be saved to run by itself. Put your own call here.\noutputs = [stored["candidate"]]'


@dataclass(frozen=True)
class _Evidence:
    """Both sides' output of one part, and that part of the candidate as far as its backend can save it."""

    expected: Array
    actual: Array
    reproducer: Reproducer


def write_reproducer(folder: Folder, search: Search, case: Case, found: Findings, report: str) -> None:
    """Write a reproducer of the first finding."""
    finding = next(layer for layer in found.layers if not layer.passed)
    if len(search.modules) == 2:
        evidence = _of_layer(search, case, found, finding)
    else:
        evidence = _of_operations(search, case, found.faults.get(finding.layer))
    files = {"finding.txt": f"{report}\n".encode(errors="replace")}
    for role, side, path in zip(
        ("reference", "candidate"), search.sides, (finding.layer, finding.candidate_layer), strict=True
    ):
        with suppress(UnsupportedError):  # A recording need not hold its weights.
            if weights := _weights_within(side.layers, path):
                files[f"{role}_weights.npz"] = _archive(weights)
    if evidence is not None:
        files.update(_files_of(evidence, case, finding.tolerance))
    with claimed(folder):
        for name, content in files.items():
            folder.put(name, content)


def _files_of(evidence: _Evidence, case: Case, tolerance: float) -> dict[str, bytes]:
    expected, actual, reproducer = _plain(evidence.expected), _plain(evidence.actual), evidence.reproducer
    real = None if case.rule.mask is None else real_places(expected.shape, case.rule.mask)
    real = np.isfinite(expected) & (True if real is None else real)
    if expected.shape == actual.shape:  # The finding's measure may weigh small channels more than the script's does.
        gap, size = (np.linalg.norm(np.where(real, own, 0).astype(np.float64)) for own in (actual - expected, expected))
        tolerance = min(tolerance, float(gap / size) / 2) if 0 < gap < np.inf and size else tolerance
    return {
        **reproducer.files,
        "inputs.npz": _archive(reproducer.inputs),
        "outputs.npz": _archive({"reference": expected, "candidate": actual, "is_real": real}),
        "reproduce.py": _SCRIPT.format(code=reproducer.code, tolerance=tolerance).encode(),
    }


def _of_layer(search: Search, case: Case, found: Findings, finding: LayerComparison) -> _Evidence | None:
    """Run both modules, and take the candidate's call of the layer that differs most."""
    verdict = search.verdict.comparison
    is_widened = verdict.float32 is not None and (verdict.passed or not verdict.float32.passed)
    callees = in_float32(search.modules) if is_widened else search.modules
    layers = [distinct_layers(side.layers) for side in search.sides]
    ours, theirs = Recorder({finding.layer}), Recorder(())
    calls: list[tuple[tuple[Args, Kwargs], Any]] = []

    def keep(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if path != finding.candidate_layer:
            return forward(*args, **kwargs)
        calls.append((snapshot((args, kwargs)), None))  # It may raise.
        calls[-1] = calls[-1][0], snapshot(result := theirs(path, forward, args, kwargs))
        return result

    hooks: list[Around] = [ours, keep]
    for callee, own, around in zip(callees, layers, hooks, strict=True):
        with suppress(Exception):  # The calls before a candidate raises are all that there is.
            run_around(callee, own.values(), around, *arguments_for(callee, search.source, case.step))
    steps = in_steps(ours.calls[finding.layer], ours.shapes[finding.layer], theirs.shapes[finding.candidate_layer])
    matches = [
        (one, *own) for call, own in zip(steps, calls, strict=False) for one in match(call.outputs, own[1], case.rule)
    ]
    if not matches:
        outputs = [np.asarray(own) for call in steps[:1] for own in call.outputs.values()]
        given = Reproducer({}, _inputs_of(calls[0][0] if calls else ()), _STORED)
        return _Evidence(outputs[0], np.empty(0), given) if outputs else None
    worst, arguments, result = max(matches, key=lambda own: own[0].error)
    layer = layers[1][finding.candidate_layer]
    # A quantised weight would be saved with its class, and the float32 check is isoeval's own.
    can_run = not (is_widened or found.ranked)
    reproducer = _exported(search.modules[1], layer, arguments, worst, found.is_compiled, can_run)
    return _Evidence(np.asarray(worst.expected), np.asarray(dict(arrays_in(result))[worst.place]), reproducer)


def _exported(
    callee: LiveCallee, layer: Layer, arguments: tuple[Args, Kwargs], output: Match, compiled: bool, can_run: bool
) -> Reproducer:
    """Return a layer with its arguments, as a function from their tensors to the one output that differs."""
    leaves, structure = flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if tensor_backend(leaf) is not None]
    arrays = [np.asarray(host_array(leaves[place])) for place in places]
    inputs, backend = _inputs_of(arguments), callee.backend

    def function(*tensors: Any) -> list[Any]:
        own = [None if place in places else snapshot(leaf) for place, leaf in enumerate(leaves)]
        for place, tensor, array in zip(places, tensors, arrays, strict=True):
            own[place] = tensor if _plain(array) is array else backend.precision.cast(tensor, dtype_name(array.dtype))
        args, kwargs = rebuild(structure, own)
        result = flatten(layer.module(*args, **kwargs))[0][output.place]
        return [backend.precision.cast(result, "float32") if is_low(dtype_name(output.plain.dtype)) else result]

    if can_run:
        with suppress(Exception), callee.session():  # Not every module can be saved.
            return backend.modules.export(layer.module, function, inputs, compiled)
    return Reproducer({}, inputs, _STORED)


def _of_operations(search: Search, case: Case, fault: Fault | None) -> _Evidence | None:
    """Take a file's nodes from the first at fault to the one where that shows."""
    if fault is None or (end := fault.values) is None:
        return None
    live = 1 if isinstance(search.sides[1], Running) else 0
    side, first = search.sides[live], fault.candidate if live else fault.reference
    args, kwargs = arguments_for(side, search.source, case.step)
    if isinstance(side, Running) and isinstance(side.callee, FileCallee):
        with suppress(UnsupportedError):
            return _Evidence(
                end.expected, end.actual, side.callee.subgraph(args, kwargs, first.node, end.operation.node)
            )
    return _Evidence(end.expected, end.actual, Reproducer({}, _inputs_of((args, kwargs)), _STORED))


def _inputs_of(arguments: Any) -> dict[str, Array]:
    arrays = (host_array(leaf) for leaf in flatten(arguments)[0] if tensor_backend(leaf) is not None)
    return {f"input_{number}": _plain(np.asarray(array)) for number, array in enumerate(arrays)}


def _weights_within(layers: list[Layer], path: str) -> dict[str, Array]:
    chosen = [layer for layer in layers if layer.path == path or (path and is_within(layer.path, path))]
    return {dotted(layer.path, role): weight.read() for layer in chosen for role, weight in layer.weights.items()}


def _plain(array: Array) -> Array:
    """Return an array in a dtype that NumPy has by itself."""
    return as_numbers(array) if is_float(dtype_name(array.dtype)) and array.dtype.kind != "f" else array


def _archive(arrays: Mapping[str, Array]) -> bytes:
    file = io.BytesIO()
    plain: dict[str, Any] = {name: _plain(array) for name, array in arrays.items()}
    np.savez(file, **{name: own.astype(str) if own.dtype == object else own for name, own in plain.items()})
    return file.getvalue()
