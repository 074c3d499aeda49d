"""Runs, comparisons and backends, as text and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from isoeval.base.text import aligned, counted, metric_text, printable, speed_text

if TYPE_CHECKING:
    from isoeval import BackendInfo, Comparison, LanguageComparison, Location, Model, Run

JSON_VERSION = 1

# Parts of the provenance that are there for resuming or comparing, or that have a line of their own.
_NOT_SHOWN = (
    "speed",
    "input_stage",
    "samples",
    "captured",
    "weight_digests",
    "held_weights",
    "padded_axes",
    "float32_check",
    "labels_that_are_inputs",
    "settings",
    "unchecked",
    "file_without_links",
    "schema",
    "metrics",
    "columns",
)


def backends_text(backends: Sequence[BackendInfo]) -> str:
    rows = [
        (
            info.name,
            *(("available", ", ".join(info.capabilities)) if info.available else ("unavailable", str(info.reason))),
        )
        for info in backends
    ]
    return "\n".join(aligned(rows))


def run_text(run: Run, title: str, origin: bool, columns: bool) -> str:
    state = "complete" if run.complete else "INCOMPLETE"
    rows = [(name, str(field)) for name, field in run.fields.items()]
    rows += [(name, metric_text(value)) for name, value in run.metrics.items()]
    if origin:
        rows += [(name, _flat(value)) for name, value in run.provenance.items() if value and name not in _NOT_SHOWN]
    if origin and "speed" in run.provenance:
        rows.append(("speed", speed_text(run.provenance["speed"])))
    lines = [f"{title}: {counted(len(run), 'sample')}, {state}"]
    if columns and "columns" in run.provenance:
        lines.append(run.provenance["columns"])
    return "\n".join([*map(printable, lines), *aligned(rows)])


def run_json(run: Run) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "path": str(run.path),
        "samples": len(run),
        "complete": run.complete,
        "fields": run.fields,
        "metrics": run.metrics,
        "provenance": run.provenance,
    }


def model_text(model: Model) -> str:
    sides = (("input", model.inputs), ("output", model.outputs))
    rows = [(side, spec.name, str(spec)) for side, specs in sides for spec in specs]
    return "\n".join([printable(f"{model.name}: a model for the {model.backend.name} backend"), *aligned(rows)])


def model_json(model: Model) -> dict[str, Any]:
    specs = {"inputs": model.inputs, "outputs": model.outputs}
    return {"version": JSON_VERSION, "path": model.name, "backend": model.backend.name, **specs}


def comparison_json(result: Comparison) -> dict[str, Any]:
    fields = {name: {"passed": field.passed, **vars(field)} for name, field in result.fields.items()}
    gates = {name: _gate_json(gate) for name, gate in result.gates.items()}
    parts = {
        "fields": fields,
        "gates": gates,
        "float32": None if result.float32 is None else comparison_json(result.float32),
        "shapes": {name: comparison_json(own) for name, own in result.shapes.items()},
    }
    return {"version": JSON_VERSION, "passed": result.passed, **vars(result), **parts}


def _gate_json(gate: Any) -> dict[str, Any]:
    slices = [{"value": key, **_gate_json(own)} for key, own in gate.slices.items()]
    derived = {"passed": gate.passed, "difference": gate.difference, "beyond_chance": gate.beyond_chance}
    return {**derived, **vars(gate), "slices": slices}


def location_json(result: Location) -> dict[str, Any]:
    layers = [{"passed": layer.passed, **vars(layer)} for layer in result.layers]
    summary = {"version": JSON_VERSION, "passed": result.passed, "first": result.first}
    return {**summary, "findings": [layer for layer in layers if not layer["passed"]], **vars(result), "layers": layers}


def language_json(result: LanguageComparison) -> dict[str, Any]:
    derived = ("passed", "kl", "top1_agreement", "perplexity_ratio", "causes")
    return {"version": JSON_VERSION, **{name: getattr(result, name) for name in derived}, **vars(result)}


def _flat(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_flat(item)}" for key, item in value.items() if item not in ({}, None))
    if isinstance(value, list):
        return ("; " if value and isinstance(value[0], dict) else "/").join(map(_flat, value))
    return metric_text(value) if isinstance(value, float) else str(value)
