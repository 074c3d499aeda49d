"""The ``language`` capability: a causal model of transformers, with its tokenizer and settings."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import transformers

from isoeval.plugin_api import HubTokenizer, ModelError, Pretrained, hub_settings
from isoeval_transformers.loading import Checkpoint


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
    rope = getattr(config, "rope_parameters", None) or {}
    return {
        "tokenizer": partial(_tokenizer_of, model, checkpoint),
        "settings": hub_settings(config, rope.get("full_attention", rope)),
        "context": getattr(config, "max_position_embeddings", None),
    }


def _tokenizer_of(model: Any, checkpoint: Checkpoint | None) -> HubTokenizer | None:
    if checkpoint is None and (name := model.name_or_path):
        is_local = Path(name).is_absolute() or Path(name).is_dir()
        checkpoint = Checkpoint(name if is_local else f"hf:{name}", {})
    tokenizer = checkpoint and checkpoint.tokenizer()
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return None if tokenizer is None else HubTokenizer(tokenizer, [ends] if isinstance(ends, int) else ends or ())
