"""Rules for language models."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from isoeval.language.cost import log_probabilities
from isoeval.language.sides import open_side
from isoeval.plugin_api import Array, Server
from isoeval.plugins.registry import language_backend
from isoeval_conformance import llama
from isoeval_conformance.expectations import NotApplicable, expect_close, expect_equal
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_PROMPTS = [[llama.BOS, *b"The tide turns at six."], [llama.BOS, *b"Why?"]]
# As a model really runs, it may keep its cache in float16.
_AS_RUN, _EXACT = 2e-2, 2e-5


@contextmanager
def _opened(subject: Subject, served: bool | None = None) -> Iterator[Any]:
    subject.given("the Llama of isoeval_conformance.llama")
    with subject.kit.language_model(llama.weights(), subject.folder()) as source:
        expect_equal({"opened by": getattr(language_backend(source), "name", None)}, {"opened by": subject.name})
        with closing(open_side(source, "model", None if subject.device == "cpu" else subject.device)) as model:
            if served is not None and isinstance(model, Server) != served:
                raise NotApplicable(f"its models are {'not ' if served else ''}servers")
            yield model


@rule("LANGUAGE-001", "language", call="model.tokenizer")
def tokens_are_the_engines(subject: Subject) -> None:
    """The tokenizer adds one BOS, reads special tokens, fills in the chat template, and knows the end token."""
    with _opened(subject) as model:
        tokenizer = model.tokenizer
        subject.given("the texts '' and 'cab é<end>'")
        expect_equal(tokenizer.encode(""), [llama.BOS])
        expect_equal(tokens := tokenizer.encode("cab é<end>"), [llama.BOS, ord("c"), 256, *" é".encode(), llama.END])
        expect_equal(tokenizer.decode(tokens[1:]), "cab é<end>")
        subject.given("a chat with one question")
        chat = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
        expect_equal(chat, [llama.BOS, *b"user:Hi", llama.END, ord(">")])
        subject.given("the end token, and a letter")
        expect_equal((list(tokenizer.end_tokens), tokenizer.stops_at(llama.END)), ([llama.END], True))
        expect_equal(bool(tokenizer.stops_at(ord("a"))), False)
        subject.given("the vocabulary, if it is known")
        expect_equal(list(tokenizer.pieces), [*llama.TOKENS[:-2], None, None][: len(tokenizer.pieces)])
        expect_equal((tokenizer.size or len(llama.TOKENS), model.context), (len(llama.TOKENS), llama.CONTEXT))


@rule("LANGUAGE-002", "language", call="model.logits(tokens)")
def logits_are_each_tokens(subject: Subject) -> None:
    """One pass gives the logits after each token. No call depends on an earlier one, or changes its result."""
    with _opened(subject, served=False) as model:
        found = [model.logits(tokens) for tokens in _PROMPTS]
        for tokens, logits in zip(_PROMPTS, found, strict=True):
            subject.given(f"the tokens {tokens}")
            expect_close(logits, llama.logits(llama.weights(), tokens), _AS_RUN)


@rule("LANGUAGE-003", "language", call="model.greedy(prompts, 5)")
def decoding_is_greedy(subject: Subject) -> None:
    """Decoding prompts of two lengths together gives the logits of one pass over each and its likeliest tokens."""
    with _opened(subject, served=False) as model:
        for prompt, logits in zip(_PROMPTS, model.greedy(_PROMPTS, 5), strict=True):
            subject.given(f"the prompt {prompt}")
            tokens = [*prompt, *logits[:-1].argmax(-1).tolist()]
            expect_close(logits, llama.logits(llama.weights(), tokens)[-5:], _AS_RUN)


@rule("LANGUAGE-004", "language", call="model.weights(names), and model.settings")
def weights_and_settings_are_the_originals(subject: Subject) -> None:
    """The weights come under the original's names and in its layouts, and the settings under transformers' names."""
    with _opened(subject, served=False) as model:
        expected = llama.weights()
        found = model.weights(expected)
        expect_equal(sorted(found), sorted(expected))
        for name, weight in found.items():
            subject.given(name)
            expect_close(weight.read(), expected[name], 0)
        subject.given("the settings")
        settings = {"rope_theta": llama.THETA, "rms_norm_eps": llama.EPSILON, "num_key_value_heads": llama.KEY_HEADS}
        expect_close(np.array([model.settings[name] for name in settings]) / list(settings.values()), np.ones(3), 1e-6)


@rule("LANGUAGE-005", "language", call="model.in_float32(weights, on_input)")
def float32_takes_other_weights(subject: Subject) -> None:
    """In float32 the logits are exact, with the given weights and inputs in place of its own, until the block ends."""
    with _opened(subject, served=False) as model:
        weights, tokens = llama.weights(), _PROMPTS[0]
        stored, block = model.weights(weights), "model.layers.1"
        names = ("model.embed_tokens", f"{block}.self_attn.k_proj", f"{block}.input_layernorm")
        changed = {f"{name}.weight": weights[f"{name}.weight"][::-1].copy() for name in names}
        given = {stored[name].name: stored[name].as_stored(values).copy for name, values in changed.items()}
        down = f"{block}.mlp.down_proj.weight"

        def doubled(name: str, node: str, values: Array) -> Array:
            return 2 * values if name == stored[down].name else values

        subject.given("an embedding, a projection and a norm with their rows reversed, and one input doubled")
        with model.in_float32(given, doubled) as exact:
            expected = llama.logits({**weights, **changed, down: 2 * weights[down]}, tokens)
            expect_close(exact.logits(tokens), expected, _EXACT)
        subject.given("the model after the block")
        expect_close(model.logits(tokens), llama.logits(weights, tokens), _AS_RUN)


@rule("LANGUAGE-006", "language", call="server.generate(prompts, 5, 4)")
def servers_give_the_likeliest_tokens(subject: Subject) -> None:
    """A server generates greedily, in the prompts' order, with the log-probabilities of the likeliest tokens."""
    with _opened(subject, served=True) as server:
        for prompt, steps in zip(_PROMPTS, server.generate(_PROMPTS, 5, 4), strict=True):
            subject.given(f"the prompt {prompt}")
            expect_equal(
                [(len(step.top), max(step.top, key=step.top.get)) for step in steps], [(4, s.token) for s in steps]
            )
            tokens = [*prompt, *(step.token for step in steps[:-1])]
            expected = log_probabilities(llama.logits(llama.weights(), tokens)[len(prompt) - 1 :])
            expect_equal({"steps": len(steps)}, {"steps": 5})
            for step, own in zip(steps, expected, strict=True):
                expect_close(np.array(list(step.top.values())), own[list(step.top)], _AS_RUN)
