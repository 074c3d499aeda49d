"""The conformance kit of the transformers backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import tokenizers
import torch
import transformers

from isoeval.plugin_api import Array
from isoeval_conformance import llama


class TransformersKit:
    @contextmanager
    def language_model(self, weights: Mapping[str, Array], folder: Path) -> Iterator[str]:
        config = transformers.LlamaConfig(
            vocab_size=len(llama.TOKENS),
            hidden_size=llama.WIDTH,
            intermediate_size=llama.INNER,
            num_hidden_layers=llama.BLOCKS,
            num_attention_heads=llama.HEADS,
            num_key_value_heads=llama.KEY_HEADS,
            max_position_embeddings=llama.CONTEXT,
            rms_norm_eps=llama.EPSILON,
            rope_parameters={"rope_type": "default", "rope_theta": llama.THETA},
            bos_token_id=llama.BOS,
            eos_token_id=llama.END,
        )
        model = transformers.LlamaForCausalLM(config)
        model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
        model.save_pretrained(folder)
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE({own: n for n, own in enumerate(llama.TOKENS)}, llama.MERGES))
        bpe.pre_tokenizer, bpe.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
        bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", llama.BOS)])
        special = {"bos_token": "<s>", "eos_token": "<end>", "chat_template": llama.TEMPLATE}
        transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, **special).save_pretrained(folder)
        yield str(folder)
