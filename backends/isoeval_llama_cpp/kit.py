"""The conformance kit of the llama.cpp backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import gguf

from isoeval.plugin_api import Array
from isoeval_conformance import llama


class LlamaKit:
    @contextmanager
    def language_model(self, weights: Mapping[str, Array], folder: Path) -> Iterator[str]:
        writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama")
        writer.add_block_count(llama.BLOCKS)
        writer.add_context_length(llama.CONTEXT)
        writer.add_embedding_length(llama.WIDTH)
        writer.add_feed_forward_length(llama.INNER)
        writer.add_head_count(llama.HEADS)
        writer.add_head_count_kv(llama.KEY_HEADS)
        writer.add_layer_norm_rms_eps(llama.EPSILON)
        writer.add_rope_freq_base(llama.THETA)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(llama.TOKENS)
        writer.add_token_types([gguf.TokenType.NORMAL] * llama.BOS + [gguf.TokenType.CONTROL] * 2)
        writer.add_token_merges([" ".join(pair) for pair in llama.MERGES])
        writer.add_bos_token_id(llama.BOS)
        writer.add_eos_token_id(llama.END)
        writer.add_add_bos_token(True)
        writer.add_chat_template(llama.TEMPLATE)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, llama.BLOCKS)
        for name, values in weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 2, llama.HEAD // 2, llama.WIDTH).swapaxes(1, 2).reshape(values.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield str(path)
