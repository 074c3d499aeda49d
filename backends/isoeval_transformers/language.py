"""The ``language`` capability: a causal model of transformers, with its tokenizer and settings."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2
import transformers

from isoeval.plugin_api import Messages, ModelError, Pretrained, Tokens
from isoeval_transformers.loading import Checkpoint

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


class TransformersLanguages:
    gives_modules = True

    def open(self, source: Any, device: str | None) -> Pretrained:
        checkpoint = Checkpoint(source, {}) if isinstance(source, str) else None
        # The checkpoint's own bfloat16 would add its rounding to the other side's cost.
        model = source if checkpoint is None else checkpoint.model(dtype="float32")
        if not isinstance(model, transformers.PreTrainedModel):
            raise ModelError("A tokenizer is no model. Give it as tokenizer=.")
        if model.config.is_encoder_decoder or not model.can_generate():
            raise ModelError(f"A {type(model).__name__} is no causal language model. Give one, or use compare.")
        return Pretrained(model=model, **described(model, checkpoint))

    def open_tokenizer(self, source: Any) -> HubTokenizer:
        tokenizer = Checkpoint(source, {}).tokenizer() if isinstance(source, str) else source
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise ModelError(f"{source!r:.80} has no tokenizer. Give tokenizer= one that has.")
        return HubTokenizer(tokenizer, None)


def described(model: Any, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Return the parts of a ``Pretrained`` that ``compare_lm`` reads."""
    config = model.config.get_text_config()
    return {
        "tokenizer": partial(_tokenizer_of, model, checkpoint),
        "settings": _settings_of(config),
        "context": getattr(config, "max_position_embeddings", None),
    }


def _tokenizer_of(model: Any, checkpoint: Checkpoint | None) -> HubTokenizer | None:
    if checkpoint is None and (name := model.name_or_path):
        is_local = Path(name).is_absolute() or Path(name).is_dir()
        checkpoint = Checkpoint(name if is_local else f"hf:{name}", {})
    tokenizer = checkpoint and checkpoint.tokenizer()
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return None if tokenizer is None else HubTokenizer(tokenizer, [ends] if isinstance(ends, int) else ends or ())


def _settings_of(config: Any) -> dict[str, Any]:
    settings = {name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)}
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in (rope := rope.get("full_attention", rope)):
        kind = rope.get("rope_type", "default")
        scaling = f"{kind} {rope['factor']:g}" if kind in ("linear", "yarn") else kind
        # Dynamic scaling starts only past the model's own context.
        settings.update(
            rope_theta=rope["rope_theta"], rope_scaling="none" if kind in ("default", "dynamic") else scaling
        )
    return {"model_type": config.model_type, **settings}


class HubTokenizer:
    """A tokenizer of transformers. ``ends`` are those of the generation config, if there is a model."""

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
        return list(self._tokenizer(text, verbose=False)["input_ids"])

    def encode_chat(self, messages: Messages) -> list[int] | None:
        if not self._tokenizer.chat_template:
            return None
        return list(
            self._tokenizer(chat_text(self._tokenizer, messages), add_special_tokens=False, verbose=False)["input_ids"]
        )

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(list(tokens)))


def chat_text(tokenizer: Any, messages: Messages) -> str:
    """Return a chat in a tokenizer's template, which includes the special tokens."""
    try:
        asks = messages[-1]["role"] != "assistant"
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=asks, tokenize=False))
    except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"The chat template refuses a chat: {error}") from None
