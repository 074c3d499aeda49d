"""A checkpoint as a model for ``evaluate``: what it returns for each task."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
import transformers

from isoeval.plugin_api import ModelError, Pretrained
from isoeval_transformers.inputs import WORD_STARTS, Inputs
from isoeval_transformers.language import described
from isoeval_transformers.loading import Checkpoint

NEW_TOKENS = 256

_POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "mean_tokens": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "cls_token": lambda states, mask: states[:, 0],
    "max_tokens": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "lasttoken": lambda states, mask: states[torch.arange(len(states)), mask.cumsum(1).argmax(1)],
}
_SHORT_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}


def open_pretrained(name: str, options: Mapping[str, Any], generate: Mapping[str, Any] | None) -> Pretrained:
    """Load a checkpoint, with its default ``preprocess``."""
    options = dict(options)
    pools = options.pop("pooling", True)
    checkpoint = Checkpoint(name, options)
    model = checkpoint.model()
    origin = {} if checkpoint.commit is None else {"revision": checkpoint.commit}
    if generate is not None:
        return _generating(checkpoint, model, dict(generate), origin)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    task, longest = "classification", None
    if type(model).__name__.endswith("ForTokenClassification"):
        task = "tokens"
        model.register_forward_hook(_by_word, with_kwargs=True)
    elif model.can_generate():
        task = "seq2seq" if model.config.is_encoder_decoder else "causal"
        model.register_forward_pre_hook(_without_own_labels, with_kwargs=True)
    elif model.base_model is model and (modules := checkpoint.read_json("modules.json")):
        task, longest = "embedding", (checkpoint.read_json("sentence_bert_config.json") or {}).get("max_seq_length")
        if pools:
            model.register_forward_hook(partial(_pooled, *_pooling_of(checkpoint, modules)), with_kwargs=True)
    preprocessor = Inputs(checkpoint, model, task, longest).preprocessor
    return Pretrained(model=model, preprocessor=preprocessor, origin=origin, **described(model, checkpoint))


def _by_word(model: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """Where the data has words, return the scores of each word's first token."""
    if WORD_STARTS not in kwargs:
        return result
    return {"logits": [row[starts > 0] for row, starts in zip(result.logits, kwargs[WORD_STARTS], strict=True)]}


def _without_own_labels(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Spare a causal model its loss, which is no sample's output. A decoder makes its inputs of the labels."""
    return args, {name: value for name, value in kwargs.items() if name != "labels" or model.config.is_encoder_decoder}


def _pooling_of(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> tuple[str, bool]:
    """Return how a sentence-transformers model pools its tokens, and whether it normalises the result."""
    kinds = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    config = (checkpoint.read_json(f"{kinds['Pooling']}/config.json") if "Pooling" in kinds else None) or {}
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = modes or [_SHORT_POOLINGS.get(mode := str(config.get("pooling_mode")), mode)]
    if len(modes) > 1 or modes[0] not in _POOLINGS or kinds.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{checkpoint.name!r} makes its embedding with {', '.join([*kinds, *modes])}, which isoeval does not "
            "repeat. Give a function that calls sentence-transformers, or the option pooling=false for the tokens."
        )
    return modes[0], "Normalize" in kinds


def _pooled(mode: str, normalises: bool, model: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    states = result.last_hidden_state
    mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    embedding = _POOLINGS[mode](states, torch.ones_like(states[..., 0]) if mask is None else mask)
    return {"embedding": torch.nn.functional.normalize(embedding, dim=-1) if normalises else embedding}


def _generating(checkpoint: Checkpoint, model: Any, options: dict[str, Any], origin: dict[str, Any]) -> Pretrained:
    if not model.can_generate():
        raise ModelError(f"{checkpoint.name!r} is a {type(model).__name__}, which makes no text. Leave generate= out.")
    stated = dict(options)
    inputs = Inputs(checkpoint, model, "generation", is_chat=bool(options.pop("chat", False)))
    known = transformers.GenerationConfig().to_dict()
    # Such as Whisper's language.
    named = inspect.signature(model.generate).parameters
    own = {name: options.pop(name) for name in list(options) if name in named and name not in known}
    if not model.config.is_encoder_decoder and (counted := options.keys() & {"max_length", "min_length"}):
        raise ModelError(f"{min(counted)} counts a batch's padding too. Give max_new_tokens or min_new_tokens.")
    if unknown := [name for name in options if name not in known]:
        raise ModelError(
            f"generate= has no option {unknown[0]!r}. See transformers' GenerationConfig: max_new_tokens, for example."
        )
    if options.get("num_return_sequences", 1) != 1:
        raise ModelError("A run has one text for each sample. Leave num_return_sequences out.")
    config, tokenizer = copy.deepcopy(model.generation_config), inputs.tokenizer
    defaults = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id, "return_dict_in_generate": False}
    if "max_length" not in options:
        defaults.update(max_length=None, max_new_tokens=NEW_TOKENS)
    try:
        config.update(**{**defaults, **options})
    except (TypeError, ValueError) as error:
        raise ModelError(f"generate= has a wrong option: {error}") from None
    if config.stop_strings:
        own["tokenizer"] = tokenizer

    def generate_text(self: Any, **given: Any) -> dict[str, list[str]]:
        tokens = self.generate(**given, **own, generation_config=config)
        start = 0 if self.config.is_encoder_decoder else given["input_ids"].shape[1]
        return {"text": tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)}

    # As a method, it brings its module along: to another device, and into the run's fingerprint.
    model.generate_text = MethodType(generate_text, model)
    return Pretrained(
        model=model.generate_text, preprocessor=inputs.preprocessor, origin={**origin, "generate": stated}
    )
