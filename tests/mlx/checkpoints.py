"""Tiny checkpoints of transformers, and their conversions by mlx-lm."""

import json

import tokenizers
import torch
import transformers

from isoeval_conformance import llama
from isoeval_mlx.loading import mlx_lm

TEXT = "The quick brown fox jumps over the lazy dog, and runs away."


def checkpoint(folder, architecture, *, old_config=True, **options):
    """Save a seeded model. mlx-lm reads RoPE's base only where transformers 4 wrote it, as ``old_config`` does."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(llama.TOKENS) + 5,
        num_hidden_layers=2,
        max_position_embeddings=128,
        initializer_range=0.1,
        bos_token_id=llama.BOS,
        eos_token_id=llama.END,
        pad_token_id=None,
        **{**sizes, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, **options},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if old_config:
        rope = dict(config.rope_parameters)
        edit_config(
            folder,
            rope_theta=rope.pop("rope_theta"),
            rope_scaling=rope if len(rope) > 1 else None,
            rope_parameters=None,
        )
    bpe = tokenizers.ByteLevelBPETokenizer({own: n for n, own in enumerate(llama.TOKENS)}, llama.MERGES)
    special = {"bos_token": "<s>", "eos_token": "<end>", "chat_template": llama.TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **special).save_pretrained(folder)
    return str(folder)


def converted(original, folder, **options):
    mlx_lm().convert(original, str(folder), **options)
    return str(folder)


def edit_config(folder, file="config.json", **changes):
    """Change a config's entries. None removes one."""
    config = {**json.loads((folder / file).read_text()), **changes}
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / file).write_text(json.dumps(kept))
