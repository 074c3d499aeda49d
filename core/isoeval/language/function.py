"""Step 2: the weights and settings agree, and on the same weights the two compute the same in float32."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.closeness import default_tolerance, limit_for
from isoeval.base.differences import scaled_error
from isoeval.base.errors import ModelError, UnsupportedError
from isoeval.base.host import Array
from isoeval.base.text import counted
from isoeval.language.cost import mean_kl, on_shared_tokens
from isoeval.language.modules import ModuleModel, Readers
from isoeval.language.results import Finding, Measured
from isoeval.language.rounding import diagnosis, within_rounding
from isoeval.plugin_api import LanguageModel, StoredWeight, Tokens

# Each search for a swapped tensor reads all the others.
_DIAGNOSED = 4

Pair = tuple[StoredWeight, StoredWeight]


@dataclass(frozen=True)
class Weights:
    """The two sides' weights.

    Attributes:
        agreeing: The pairs that differ by no more than their formats' rounding.
        differing: The other pairs.
        findings: What is wrong with those, and the weights that one side lacks.
        certain: Those of the findings that no other layout explains.
        is_quantised: Whether either side has a quantised weight.
    """

    agreeing: list[Pair]
    differing: list[Pair]
    findings: list[Finding]
    certain: list[Finding]
    is_quantised: bool


@dataclass(frozen=True)
class Function:
    """The outcome of step 2. ``noise`` is the KL that the candidate's own arithmetic adds to its float32 logits."""

    weights: Weights
    findings: list[Finding]
    float32: Measured
    noise: float

    def __str__(self) -> str:
        formats = Counter(own.format.name for _, own in self.weights.agreeing).most_common()
        kinds = f" ({', '.join(f'{count} {name}' for name, count in formats)})" if formats else ""
        sign = "<=" if self.float32.passed else ">"
        weights = f"{counted(len(self.weights.agreeing), 'tensor')} within rounding{kinds}"
        weights = (
            weights if formats or self.weights.differing else "the weights have other names, and were not compared"
        )
        return f"{weights}; in float32, error {self.float32.error:.1e} {sign} {self.float32.limit:.1e}"


def check_function(reference: LanguageModel, candidate: LanguageModel, windows: Sequence[Tokens]) -> Function:
    """Compare the settings and the weights, and then the logits in float32 on the candidate's weights."""
    weights = compare_weights(reference, candidate)
    for_reference, for_candidate = on_candidates_weights(weights.agreeing)
    with reference.in_float32(for_reference) as exact:
        expected = [exact.logits(tokens) for tokens in windows]
    with candidate.in_float32(for_candidate) as exact:
        found = [exact.logits(tokens) for tokens in windows]
    float32 = Measured(max(map(error_of, expected, found)), default_tolerance("float32"))
    settings = _other_settings(reference.settings, candidate.settings)
    findings = [*settings, *weights.certain]
    if not float32.passed and not findings:
        float32 = float32._replace(limit=limit_for(_rounding_noise(reference, windows), "float32"))
    if not float32.passed and not findings:
        if len(modules := [own for own in (reference, candidate) if isinstance(own, ModuleModel)]) == 1:
            modules[0].check_tables()
        cause = f"on the same weights, the logits have the error {float32.error:.1e} > {float32.limit:.1e}"
        findings = [*weights.findings, Finding("function", "float32 check", f"{cause}. locate names the layer")]
    noise = mean_kl(found[0], candidate.logits(windows[0]))
    return Function(weights, findings, float32, noise)


def error_of(expected: Array, found: Array) -> float:
    """Return the error that ``compare`` gives one sample's logits."""
    expected, found = on_shared_tokens(expected, found)
    return scaled_error(expected[None], found[None])


def on_candidates_weights(pairs: Sequence[Pair]) -> tuple[Readers, Readers]:
    """Return the candidate's weights for the reference and for itself, each in its own layout."""
    return (
        {pair[0].name: partial(_values_for, pair[0], pair[1]) for pair in pairs},
        {pair[1].name: partial(_values_for, pair[1], pair[1]) for pair in pairs},
    )


def _values_for(taker: StoredWeight, giver: StoredWeight) -> Array:
    return taker.as_stored(giver.read())


def compare_weights(reference: LanguageModel, candidate: LanguageModel) -> Weights:
    """Pair the weights by name, and check each pair."""
    theirs = candidate.weights(reference.weights(()))
    ours = reference.weights(theirs)
    is_whole = bool(reference.settings and candidate.settings)
    vocabulary = reference.tokenizer.size if is_whole and reference.tokenizer else None
    agreeing: list[Pair] = []
    differing: list[Pair] = []
    findings, certain = [], []
    for name in (name for name in ours if name in theirs):
        pair = ours[name], theirs[name]
        arrays = pair[0].read(), pair[1].read()
        if _differ_in_padding(*arrays, vocabulary):
            pair = pair[0], dataclasses.replace(pair[1], read=partial(_resized, pair[0].read, pair[1].read))
            arrays = arrays[0], pair[1].read()
        if within_rounding(*arrays, (own.format for own in pair)):
            agreeing.append(pair)
            continue
        cause = diagnosis(*pair, ours if len(differing) < _DIAGNOSED else {})
        if any(other.name == pair[1].name for _, other in agreeing):
            cause = f"it stands for {name} too, which has values of its own in the reference: a tensor is lost"
        if all(other.name != pair[1].name for _, other in differing):
            findings.append(Finding("function", pair[1].name, cause))
            # A port may lay a weight out in its own way, which moves most of its values.
            if arrays[0].shape == arrays[1].shape and np.isclose(*arrays, rtol=0.01).mean() > 0.9:
                certain.append(findings[-1])
        differing.append(pair)
    for role, own, other in (("candidate", ours, theirs), ("reference", theirs, ours)) if is_whole else ():
        findings += [Finding("function", own[name].name, f"the {role} lacks it") for name in own if name not in other]
    is_quantised = [any(weight.format.bits for weight in side.values()) for side in (ours, theirs)]
    unpaired = [
        own.name for a, b in ((ours, theirs), (theirs, ours)) for n, own in a.items() if own.format.bits and n not in b
    ]
    if unpaired and not is_whole:
        raise UnsupportedError(f"The quantised weight {unpaired[0]} has none of its name on the other side.")
    return Weights(agreeing, differing, findings, findings if is_whole else certain, any(is_quantised))


def _differ_in_padding(one: Array, other: Array, vocabulary: int | None) -> bool:
    """Return whether two tables of tokens differ only in rows past the vocabulary, which converters may drop."""
    if vocabulary is None or one.ndim != 2 or one.shape[1:] != other.shape[1:]:
        return False
    return vocabulary <= len(other) < len(one)


def _resized(original: Callable[[], Array], converted: Callable[[], Array]) -> Array:
    values, rows = original().copy(), converted()
    values[: len(rows)] = rows
    return values


def _other_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Finding]:
    return [
        Finding("function", name, f"the candidate has {_shown(theirs[name])}, and the reference {_shown(value)}")
        for name, value in ours.items()
        if name in theirs and not _is_same(value, theirs[name])
    ]


def _is_same(one: Any, other: Any) -> bool:
    are_numbers = isinstance(one, (int, float)) and isinstance(other, (int, float))
    return math.isclose(one, other, rel_tol=1e-6) if are_numbers else bool(one == other)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _rounding_noise(model: LanguageModel, windows: Iterable[Tokens]) -> float:
    """Return how far float32 is from float64 in a module, or zero where that cannot be run."""
    if isinstance(model, ModuleModel):
        with suppress(UnsupportedError, ModelError):  # Not every kernel has float64.
            return max(map(model.rounding_noise, windows))
    return 0.0
