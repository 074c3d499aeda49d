"""The ``language`` capability: a model of mlx-lm, behind the arguments and the names of transformers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from isoeval.plugin_api import (
    Array,
    HubTokenizer,
    ModelError,
    Pretrained,
    UnsupportedError,
    hub_settings,
    intercept_method,
)
from isoeval_mlx.loading import folder_of, mlx_lm, model_in, tokenizer_in

# The architectures whose weights keep their names and layouts. Settings are a promise that each has its pair.
_KNOWN = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2")
_HEADS = {nn.Embedding: nn.Linear, nn.QuantizedEmbedding: nn.QuantizedLinear}


class MlxLanguages:
    gives_modules = True

    def open(self, source: Any, device: str | None) -> Pretrained:
        if isinstance(source, str):
            folder = folder_of(source)
            return _pretrained(model_in(folder), partial(tokenizer_in, folder))
        model, tokenizer = source[:2] if isinstance(source, tuple) else (source, None)
        if not isinstance(model, nn.Module):
            raise ModelError("A tokenizer is no model. Give it as tokenizer=, or give the pair from mlx_lm.load.")
        return _pretrained(model, lambda: tokenizer)

    def open_tokenizer(self, source: Any) -> HubTokenizer:
        if isinstance(source, str):
            tokenizer = tokenizer_in(folder_of(source, with_weights=False))
        else:
            tokenizer = source[1] if isinstance(source, tuple) else source
        if not hasattr(tokenizer, "encode"):
            raise ModelError(f"{source!r:.80} has no tokenizer. Give tokenizer= one that has.")
        return _described(tokenizer)


class CausalModel(nn.Module):  # type: ignore[misc]
    """Calls a model of mlx-lm with its own cache. It holds the model's layers, under the same paths."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        dict.update(self, model)
        embedding = getattr(model.get("model"), "embed_tokens", None)
        is_tied = "lm_head" not in model and type(embedding) in _HEADS
        # As plain attributes, and not as items, which would count as layers.
        self.__dict__.update(_model=model, _training=model.training, _tied=embedding if is_tied else None)
        if is_tied:
            self.lm_head = _head_of(embedding)

    def __call__(
        self, input_ids: Any, attention_mask: Any = None, cache: Any = None, use_cache: bool = False
    ) -> dict[str, Any]:
        mask = None if attention_mask is None or cache is not None else np.asarray(attention_mask != 0)
        if not use_cache and cache is None:
            return {"logits": self._logits(input_ids, None) if mask is None else self._masked(input_ids, mask)}
        if mask is not None and not mask.all():
            logits, cache = self._prefilled(input_ids, mask)
            return {"logits": logits, "cache": cache}
        cache = self._new_cache() if cache is None else cache
        return {"logits": self._logits(input_ids, cache), "cache": cache}

    def _logits(self, ids: Any, cache: Any) -> Any:
        with ExitStack() as undo:
            if self._tied is not None:
                undo.callback(intercept_method(self._tied, "as_linear", lambda _, args, __: self.lm_head(*args)))
            return self._model(ids, cache=cache)

    def _masked(self, ids: Any, mask: Array) -> Any:
        """Return the logits of a padded batch. One pass is best, since its layers pair with the other side's."""
        if (mask[:, :-1] >= mask[:, 1:]).all():  # No token looks at the padding after it.
            return self._logits(ids, None)
        caches, layers = mlx_lm().models.cache, self._new_cache()
        if (mask[:, :-1] <= mask[:, 1:]).all() and all(type(layer) is caches.KVCache for layer in layers):
            return self._logits(ids, [caches.BatchKVCache((~mask).sum(1).tolist()) for _ in layers])
        return self._row_by_row(ids, mask, [None] * len(mask))

    def _prefilled(self, ids: Any, mask: Array) -> tuple[Any, Any]:
        """Return the logits of padded prompts, and their caches merged into one that masks the padding."""
        caches = [self._new_cache() for _ in mask]
        if not all(hasattr(layer, "merge") for layer in caches[0]):
            raise UnsupportedError("mlx-lm cannot decode a batch with this model's cache.")
        logits = self._row_by_row(ids, mask, caches)
        return logits, [layers[0].merge(list(layers)) for layers in zip(*caches, strict=True)]

    def _row_by_row(self, ids: Any, mask: Array, caches: list[Any]) -> Any:
        rows = []
        for row, kept, cache in zip(ids, mask, caches, strict=True):
            logits = self._logits(row[mx.array(np.flatnonzero(kept))][None], cache)[0]
            rows.append(logits[mx.array(np.maximum(kept.cumsum() - 1, 0))])
        return mx.stack(rows)

    def _new_cache(self) -> Any:
        return mlx_lm().models.cache.make_prompt_cache(self._model)

    def _set_training_mode(self, mode: bool) -> None:
        super()._set_training_mode(mode)
        self._model._set_training_mode(mode)


def masked_logits(model: Any, input_ids: Any, attention_mask: Any = None) -> Any:
    """Call a model of mlx-lm on what a tokenizer gives."""
    return model(input_ids) if attention_mask is None else CausalModel(model)(input_ids, attention_mask)["logits"]


def _head_of(embedding: Any) -> Any:
    """Return an embedding's ``as_linear`` as a layer on the same arrays, which pairs with a tied head."""
    cls = _HEADS[type(embedding)]
    head = cls.__new__(cls)
    dict.update(head, embedding)
    vars(head).update(vars(embedding))
    return head


def _pretrained(model: Any, tokenizer: Callable[[], Any]) -> Pretrained:
    args, settings = getattr(model, "args", None), {}
    # From the arguments that the model was built with, and not from its config, of which mlx-lm may ignore a part.
    if args is not None and _type_of(model) in _KNOWN:
        rope = {**(getattr(args, "rope_scaling", None) or {}), "rope_theta": args.rope_theta}
        settings = {name: value for name, value in hub_settings(args, rope).items() if value is not None}
    return Pretrained(
        model=CausalModel(model),
        tokenizer=lambda: None if (own := tokenizer()) is None else _described(own),
        settings=settings,
        context=getattr(args, "max_position_embeddings", None),
    )


def _type_of(model: Any) -> str | None:
    return getattr(getattr(model, "args", None), "model_type", None)


def _described(tokenizer: Any) -> HubTokenizer:
    return HubTokenizer(tokenizer, getattr(tokenizer, "eos_token_ids", None))
