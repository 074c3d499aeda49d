"""A tiny Llama in NumPy, with transformers' names and layouts: the known answer for the ``language`` rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from isoeval.plugin_api import Array

WIDTH, INNER, HEADS, KEY_HEADS, HEAD, BLOCKS, CONTEXT = 64, 96, 4, 2, 16, 2, 256
EPSILON, THETA = 1e-4, 500.0

# A byte-level BPE without a pre-tokenizer's surprises: a token for each byte, one merge, and two special tokens.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
MERGES = [("a", "b")]
TOKENS = [*(chr(byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte)) for byte in range(256)), "ab", "<s>", "<end>"]
BOS, END = 257, 258
TEMPLATE = (
    "<s>{% for m in messages %}{{ m['role'] }}:{{ m['content'] }}<end>{% endfor %}{{ '>' if add_generation_prompt }}"
)


def weights() -> dict[str, Array]:
    """Return seeded weights. Only printable ASCII is likely, so that a server's tokens are whole characters."""
    random, keys = np.random.default_rng(0), KEY_HEADS * HEAD
    block = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(BLOCKS) for name, shape in block.items()}
    shapes.update({"model.embed_tokens": (len(TOKENS), WIDTH), "model.norm": (WIDTH,), "lm_head": (len(TOKENS), WIDTH)})
    found = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    found["lm_head.weight"][:32] = found["lm_head.weight"][127:] = 0
    return found


def logits(own: Mapping[str, Array], tokens: Sequence[int]) -> Array:
    """Return the logits after each token, computed in float64."""

    def normed(x: Array, name: str) -> Array:
        return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * own[f"{name}.weight"])

    def linear(x: Array, name: str) -> Array:
        return np.asarray(x @ own[f"{name}.weight"].T)

    def by_head(x: Array, rotates: bool) -> Array:
        x = x.reshape(len(tokens), -1, HEAD).swapaxes(0, 1)
        if rotates:
            angles = np.arange(len(tokens))[:, None] * THETA ** (-np.arange(0, HEAD, 2) / HEAD)
            turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
            x = np.concatenate([turned.real, turned.imag], -1)
        return np.repeat(x, HEADS // len(x), 0)

    x = own["model.embed_tokens.weight"][list(tokens)].astype(np.float64)
    for block in (f"model.layers.{number}" for number in range(BLOCKS)):
        given = normed(x, f"{block}.input_layernorm")
        q, k, v = (by_head(linear(given, f"{block}.self_attn.{name}_proj"), name != "v") for name in "qkv")
        scores = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(HEAD)))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + linear(mixed, f"{block}.self_attn.o_proj")
        given = normed(x, f"{block}.post_attention_layernorm")
        gate = linear(given, f"{block}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(given, f"{block}.mlp.up_proj"), f"{block}.mlp.down_proj")
    return linear(normed(x, "model.norm"), "lm_head")
