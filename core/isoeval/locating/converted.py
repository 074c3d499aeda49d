"""``locate`` for a language model's file: the setting, tensor or node that was converted wrongly, or the costs."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from isoeval.base.closeness import default_tolerance
from isoeval.base.errors import ModelError
from isoeval.base.host import Array
from isoeval.language.compare import compare_tokens, vocabulary_misfit
from isoeval.language.cost import mean_kl
from isoeval.language.function import Function, Pair, check_function, error_of, on_candidates_weights
from isoeval.language.results import Finding
from isoeval.language.sides import opened
from isoeval.locating.results import LayerComparison, Location
from isoeval.plugin_api import LanguageModel, Operation, Server, Tokens

# Ranking takes one pass over them for each tensor.
_TOKENS = 128
_LIMIT = default_tolerance("float32")


def locate_in_language_model(reference: Any, candidate: Any, text: Any, device: object) -> Location:
    """Return what ``compare_lm``'s first two steps find, with the first node that differs, or else a ranking."""
    with opened((reference, candidate), text, None, None, device) as sides:
        if any(isinstance(model, Server) for model in sides.models):
            raise ModelError("A server does not show its layers. Give the file that it serves, or use compare_lm.")
        findings = list(compare_tokens(sides).findings)
        result = Location(sides.titles[0], sides.titles[1], 1, (), (), (), float("inf"))
        if (misfit := vocabulary_misfit(sides)) is not None:
            return dataclasses.replace(result, layers=tuple(map(_as_layer, [*findings, misfit])))
        original, converted = sides.models
        tokens = sides.first_windows(_TOKENS)[0]
        function = check_function(original, converted, [tokens])
        error = error_of(original.logits(tokens), converted.logits(tokens))
        result = dataclasses.replace(result, output_error=error, float32_error=function.float32.error)
        findings += function.findings
        if not findings and function.weights.is_quantised:
            note = f"each figure is the KL that quantising this tensor alone costs, on {len(tokens)} tokens"
            return dataclasses.replace(result, layers=_ranking(original, function, tokens), notes=(note,), ranked=True)
        nodes = _nodes(original, converted, function, tokens)
        if any(not node.passed for node in nodes):
            findings = [finding for finding in findings if finding.place != "float32 check"]
        return dataclasses.replace(result, layers=(*map(_as_layer, findings), *nodes))


def _as_layer(finding: Finding) -> LayerComparison:
    return LayerComparison(finding.place, finding.place, None, _LIMIT, (finding.cause,))


def _nodes(
    reference: LanguageModel, candidate: LanguageModel, function: Function, tokens: Tokens
) -> list[LayerComparison]:
    """Compare the input of each matrix, and give it the reference's, so that no difference is passed on."""
    fitting = [pair for pair in function.weights.differing if pair[0].read().shape == pair[1].read().shape]
    pairs: list[Pair] = [*function.weights.agreeing, *fitting]
    for_reference, for_candidate = on_candidates_weights(pairs)
    inputs: dict[str, Array] = {}
    layers: list[LayerComparison] = []

    def record(name: str, node: str, values: Array) -> Array:
        return inputs.setdefault(name, values.copy())

    def replace(name: str, node: str, values: Array) -> Array:
        if name not in names or inputs[names[name]].shape != values.shape:
            return values
        expected = inputs[names[name]]
        error = float(np.linalg.norm(values - expected) / max(float(np.linalg.norm(expected)), 1e-30))
        # A fault in the residual stream, or in a setting, shows again in each later block.
        is_first = not function.float32.passed and all(layer.passed for layer in layers)
        is_faulty = is_first and not error <= function.float32.limit / 4
        causes = (f"the input of {name} is the first value that differs",) if is_faulty else ()
        operation = Operation(node.rpartition("-")[0] or node, node=node)
        layer, block = names[name].removesuffix(".weight"), name.removesuffix(".weight")
        layers.append(LayerComparison(layer, block, error, function.float32.limit / 4, causes, None, operation))
        return expected

    with reference.in_float32(for_reference, record) as exact:
        exact.logits(tokens)
    names = {theirs.name: ours.name for ours, theirs in pairs if ours.name in inputs}
    with candidate.in_float32(for_candidate, replace) as exact:
        exact.logits(tokens)
    return layers


def _ranking(reference: LanguageModel, function: Function, tokens: Tokens) -> tuple[LayerComparison, ...]:
    def logits(pairs: list[Pair]) -> Array:
        with reference.in_float32(on_candidates_weights(pairs)[0]) as exact:
            return exact.logits(tokens)

    by_tensor: dict[str, list[Pair]] = {}
    for pair in function.weights.agreeing:
        if pair[1].format.bits:
            by_tensor.setdefault(pair[1].name, []).append(pair)
    expected, layers = logits([]), []
    for name, pairs in by_tensor.items():
        kl, operation = mean_kl(expected, logits(pairs)), Operation(pairs[0][1].format.name)
        layers.append(LayerComparison(name, name, kl, float("inf"), (), None, operation))
    return tuple(sorted(layers, key=lambda layer: -(layer.error or 0)))
