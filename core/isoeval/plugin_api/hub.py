"""The conventions of checkpoints on the Hugging Face Hub, which several engines load: settings and tokenizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from isoeval.base.errors import ModelError
from isoeval.plugin_api.language import Messages, Tokens

_SETTINGS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "sliding_window",
)


def hub_settings(config: Any, rope: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``LanguageModel.settings`` for an object with the attributes of a config, and its ``rope_parameters``."""
    settings = {name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)}
    if "rope_theta" in rope:
        kind = rope.get("rope_type") or rope.get("type", "default")
        scaling = f"{kind} {rope['factor']:g}" if kind in ("linear", "yarn") else kind
        # Dynamic scaling starts only past the model's own context.
        settings.update(
            rope_theta=rope["rope_theta"], rope_scaling="none" if kind in ("default", "dynamic") else scaling
        )
    return {"model_type": config.model_type, **settings}


class HubTokenizer:
    """A Hub checkpoint's tokenizer object as a ``Tokenizer``. ``ends`` are the model's end tokens, if there is one."""

    def __init__(self, tokenizer: Any, ends: Iterable[int] | None) -> None:
        self._tokenizer, self._knows_ends = tokenizer, ends is not None
        self.size = len(tokenizer)
        self.end_tokens = {*(ends or ()), tokenizer.eos_token_id} - {None}

    @cached_property
    def pieces(self) -> list[str | None]:
        added, pieces = self._tokenizer.added_tokens_decoder, self._tokenizer.convert_ids_to_tokens(range(self.size))
        return [None if token in added else piece for token, piece in enumerate(pieces)]

    @cached_property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    def stops_at(self, token: int) -> bool | None:
        return token in self.end_tokens or (False if self._knows_ends else None)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(self, messages: Messages) -> list[int] | None:
        if not getattr(self._tokenizer, "has_chat_template", self._tokenizer.chat_template):
            return None
        text = chat_text(self._tokenizer, messages)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(list(tokens)))


def chat_text(tokenizer: Any, messages: Messages) -> str:
    """Return a chat in a tokenizer's template, which includes the special tokens."""
    try:
        asks = messages[-1]["role"] != "assistant"
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=asks, tokenize=False))
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # A template is a program, and its engine has errors of its own.
        raise ModelError(f"The chat template refuses a chat: {error}") from None
