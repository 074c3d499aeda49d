"""Step 4: the candidate decodes with its cache, and in a padded batch, as it computes in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.language.cost import mean_kl, on_shared_tokens
from isoeval.language.function import Function, error_of, on_candidates_weights
from isoeval.language.results import Finding, Greedy, Measured
from isoeval.plugin_api import LanguageModel, Tokenizer, Tokens

_PROMPT, _STEPS = 24, 16
# Each of these widens every weight again.
_FLOAT32_STEPS = 4
# Two runs each have the noise that was measured, and a few tokens may have more than their share of it.
_NOISE_FACTOR, _LEAST_KL = 10, 1e-4
_CHECKS = {
    "cache": "step by step, the logits differ from those of one pass ({}). Check the positions and the cached keys",
    "padded batch": "its logits differ from those of each sample alone ({}). Check the mask and the positions",
}


@dataclass(frozen=True)
class Decoding:
    findings: list[Finding]
    checked: str
    greedy: Greedy


def check_decoding(
    reference: LanguageModel,
    candidate: LanguageModel,
    tokens: Tokens,
    length: int,
    function: Function | None,
    noise: float,
    tokenizer: Tokenizer | None,
) -> Decoding:
    """Decode from the start of some tokens. ``noise`` is the KL that the candidate's rounding was seen to add."""
    steps = min(_STEPS, length // 2)
    prompt = tokens[: min(_PROMPT, length - steps)]
    prompts = [prompt, prompt[-max(len(prompt) // 3, 1) :]]
    runs = _decoded(candidate, prompts, steps)
    limit = max(_NOISE_FACTOR * noise, _LEAST_KL)
    results = {"KL": _measured(runs, mean_kl, limit)}
    if function is not None:
        weights = on_candidates_weights(function.weights.agreeing)[1]
        with suppress(UnsupportedError), candidate.in_float32(weights) as exact:  # Some engines only make one pass.
            exact_runs = _decoded(exact, prompts, min(steps, _FLOAT32_STEPS))
            results = {"error in float32": _measured(exact_runs, error_of, function.float32.limit), **results}
    findings: list[Finding] = []
    parts = []
    for check, cause in _CHECKS.items():
        own = [(name, found[check]) for name, found in results.items() if check in found]
        name, found = min(own, key=lambda pair: pair[1].passed, default=("", None))
        if found is None or (check == "cache" and not candidate.has_cache):
            parts.append(f"{check}: the candidate takes none")
            continue
        figure = f"{name} {found.error:.1e} {'<=' if found.passed else '>'} {found.limit:.1e}"
        parts.append(f"{check}: {figure}")
        if found.passed or findings:  # A batch decodes with the cache too.
            continue
        if check == "padded batch" and _is_as_far_off(reference, prompts, steps, results["KL"][check]):
            parts[-1] += ", as in the reference"
        else:
            findings.append(Finding("decoding", check, cause.format(figure)))
    return Decoding(findings, "; ".join(parts), _greedy(reference, prompt, runs["cache"][0][1], tokenizer))


def _is_as_far_off(reference: LanguageModel, prompts: Sequence[Tokens], steps: int, found: Measured) -> bool:
    """Return whether padding moves the reference as far, as it does a recurrent model that cannot skip it."""
    own = _measured(_decoded(reference, prompts, steps), mean_kl, found.limit).get("padded batch")
    return own is not None and not own.passed and own.error / 2 < found.error < 2 * own.error


def _decoded(model: LanguageModel, prompts: Sequence[Tokens], steps: int) -> dict[str, list[tuple[Array, Array]]]:
    """Return for each check and prompt the logits of one pass, and of the steps that made its tokens."""

    def beside_one_pass(prompts: Sequence[Tokens]) -> list[tuple[Array, Array]]:
        stepped = zip(prompts, model.greedy(prompts, steps), strict=True)
        return [(_one_pass(model, prompt, logits), logits) for prompt, logits in stepped]

    found = {"cache": beside_one_pass(prompts[:1])}
    with suppress(UnsupportedError):  # A module that takes no mask.
        found["padded batch"] = beside_one_pass(prompts)
    return found


def _one_pass(model: LanguageModel, prompt: Tokens, stepped: Array) -> Array:
    return model.logits([*prompt, *stepped[:-1].argmax(-1).tolist()])[len(prompt) - 1 :]


def _measured(
    runs: dict[str, list[tuple[Array, Array]]], measure: Callable[[Array, Array], float], limit: float
) -> dict[str, Measured]:
    return {check: Measured(float(np.max([measure(*pair) for pair in pairs])), limit) for check, pairs in runs.items()}


def _greedy(reference: LanguageModel, prompt: Tokens, stepped: Array, tokenizer: Tokenizer | None) -> Greedy:
    expected, stepped = on_shared_tokens(_one_pass(reference, prompt, stepped), stepped)
    tokens = stepped.argmax(-1)
    margins = expected.max(-1) - expected[np.arange(len(tokens)), tokens]
    first = next(iter(np.flatnonzero(margins).tolist()), len(tokens))
    text = str(tokens.tolist()) if tokenizer is None else tokenizer.decode(tokens.tolist())
    return Greedy(text, len(tokens), first, float(margins[first]) if first < len(tokens) else None)
