"""``compare_lm``: the entry point, which runs the four steps."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any

from isoeval.base.errors import DataError, ModelError, UnsupportedError
from isoeval.language.cost import mean_kl, on_generated_tokens, teacher_forced
from isoeval.language.decoding import check_decoding
from isoeval.language.function import Function, check_function
from isoeval.language.results import Cost, Finding, LanguageComparison
from isoeval.language.sides import Sides, opened
from isoeval.language.tokens import check_tokens
from isoeval.plugin_api import Server

# The default limits on the KL where the function cannot be checked, and for a server that is known not to quantise.
UNCHECKED_KL, UNQUANTISED_SERVER_KL = 0.01, 0.001
# With no quantised weight: so many times the KL of the window that passed in float32, within these bounds.
_KL_FACTOR, _LEAST_KL, _MOST_KL = 100, 1e-4, 0.05


def compare_lm(
    reference: Any,
    candidate: Any,
    text: Any = None,
    *,
    max_kl: float | None = None,
    context: int | None = None,
    tokenizer: Any = None,
    device: object = None,
    check_float32: bool = True,
) -> LanguageComparison:
    """Check that a converted, quantised or served language model still is its original, and measure what it costs.

    The steps are the tokens, the function in float32 on the same weights, the KL divergence as both really run, and
    decoding. Neither model is modified.

    Args:
        reference: ``"hf:NAME"``, a folder, a ``.gguf`` file, a server's URL, a module, or ``"file.py:name"`` of one.
        candidate: The model to check, in any of the same forms. At most one side is a server.
        text: A string, a text file, JSON Lines, or a list of strings, chats or lists of token ids. By default a short
            text of isoeval's own.
        max_kl: The largest mean KL that passes. By default any for quantised weights that pass the float32 check, what
            rounding explains for other weights, and at most 0.01 where that check is not made.
        context: The most tokens that the models see at once. By default 512, or fewer if a model takes fewer.
        tokenizer: For modules that bring none: a Hub name, a folder, or a tokenizer of transformers.
        device: The device to run both models on.
        check_float32: Whether to compare the weights, and the function in float32.

    >>> import copy, torch
    >>> original = torch.nn.Sequential(torch.nn.Embedding(10, 8), torch.nn.Linear(8, 10))
    >>> result = compare_lm(original, copy.deepcopy(original).bfloat16(), [[1, 2, 3, 4, 5]])
    >>> result.passed, result.causes, result.kl < 1e-3
    (True, (), True)
    """
    if max_kl is not None and not (isinstance(max_kl, numbers.Real) and 0 <= max_kl < math.inf):
        raise DataError(f"max_kl must be a finite number of at least 0, such as 0.05, not {max_kl!r}.")
    with opened((reference, candidate), text, tokenizer, context, device) as sides:
        servers = [isinstance(model, Server) for model in sides.models]
        if all(servers):
            raise ModelError("Neither server can score the other's tokens. Compare each with the model that it serves.")
        result = compare_tokens(sides)
        if (misfit := vocabulary_misfit(sides)) is not None:
            return dataclasses.replace(result, findings=(*result.findings, misfit))
        if any(servers):
            return _with_server(result, sides, servers[0], max_kl)
        return _with_local_steps(result, sides, max_kl, check_float32)


def compare_tokens(sides: Sides) -> LanguageComparison:
    """Return the result of step 1 alone."""
    reference, candidate = (model.tokenizer for model in sides.models)
    reference = reference or (None if sides.tokenizer is candidate else sides.tokenizer)
    findings: list[Finding] = []
    checked = "both get the same ids, since they have no two tokenizers"
    if reference is not None and candidate is not None:
        findings, checked = check_tokens(reference, candidate, sides.text)
    return LanguageComparison(sides.titles[0], sides.titles[1], tuple(findings), {"tokens": checked})


def vocabulary_misfit(sides: Sides) -> Finding | None:
    """Return a finding if the candidate cannot take the reference's tokens."""
    sizes = [own and own.size for own in (sides.tokenizer, sides.models[1].tokenizer)]
    if sizes[0] and sizes[1] and sizes[1] < sizes[0] and any(max(tokens) >= sizes[1] for tokens in sides.windows()):
        return Finding("tokens", "vocabulary", f"the candidate has {sizes[1]:,} tokens, and the reference {sizes[0]:,}")
    return None


def _with_local_steps(
    result: LanguageComparison, sides: Sides, max_kl: float | None, check_float32: bool
) -> LanguageComparison:
    reference, candidate = sides.models
    windows = sides.first_windows(sides.length)
    function = _function(sides, windows) if check_float32 else None
    cost = teacher_forced(reference, candidate, sides.windows(), sides.length)
    assert cost is not None
    if function is None:
        result = _with_cost(result, cost, max_kl, UNCHECKED_KL)
    else:
        result = dataclasses.replace(
            result,
            findings=(*result.findings, *function.findings),
            checked={**result.checked, "function": str(function)},
            float32_error=function.float32.error,
        )
        limit = None
        if not function.weights.is_quantised:
            known = mean_kl(reference.logits(windows[0]), candidate.logits(windows[0]))
            limit = float(f"{min(max(_KL_FACTOR * known, _LEAST_KL), _MOST_KL):.1g}")
        result = _with_cost(result, cost, max_kl, limit)
    noise = cost.kl if function is None else function.noise
    decoding = check_decoding(reference, candidate, windows[0], sides.length, function, noise, sides.tokenizer)
    return dataclasses.replace(
        result,
        findings=(*result.findings, *decoding.findings),
        checked={**result.checked, "decoding": decoding.checked},
        greedy=decoding.greedy,
    )


def _function(sides: Sides, windows: list[list[int]]) -> Function:
    try:
        return check_function(sides.models[0], sides.models[1], windows)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"The float32 check cannot be made. {error} To judge by the KL alone, give check_float32=False or "
            "--no-check-float32."
        ) from None


def _with_server(
    result: LanguageComparison, sides: Sides, is_reference: bool, max_kl: float | None
) -> LanguageComparison:
    model, server = sides.models[:: -1 if is_reference else 1]
    cost = on_generated_tokens(model, server, is_reference, sides.windows(), sides.length)
    if cost is None:
        raise DataError("The server generated no token after the text. Give a longer one.")
    note = (
        f"the server gave its {cost.top_k} likeliest tokens, on its own greedy text. So the KL is a lower bound, "
        "and is blind to how the other tokens share the rest"
    )
    return _with_cost(
        dataclasses.replace(result, notes=(note,)),
        cost,
        max_kl,
        UNQUANTISED_SERVER_KL if server.is_quantised is False else UNCHECKED_KL,
    )


def _with_cost(
    result: LanguageComparison, cost: Cost, max_kl: float | None, default: float | None
) -> LanguageComparison:
    limit, findings, notes = default if max_kl is None else float(max_kl), result.findings, result.notes
    is_checked = "function" in result.checked
    if not is_checked:
        notes += (
            "the weights and the function were not checked, so a fault that costs less than the KL's limit passes",
        )
    if not math.isfinite(cost.kl):
        findings += (Finding("cost", "KL", "it is not finite: some logits are NaN or infinite"),)
    elif limit is not None and cost.kl > limit and (max_kl is not None or not findings):
        cause = f"{cost.kl:.3g} is above the limit {limit:g}"
        if max_kl is None:
            cause += ", though no weight is quantised" if is_checked else ", from a fault or from quantisation"
            cause += ". To accept it, give max_kl= or --max-kl"
        findings += (Finding("cost", "KL", cause),)
    return dataclasses.replace(result, findings=findings, cost=cost, max_kl=limit, notes=notes)
