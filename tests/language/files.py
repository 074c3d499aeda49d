"""Tiny language models, their conversion to GGUF, and the faults that can be planted in it."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers

from isoeval.language.texts import SAMPLE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<bos>"]
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": False}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {}),
    "gemma": ("Gemma", {}),
    "gemma2": ("Gemma2", {"query_pre_attn_scalar": 64, "sliding_window": 48}),
    "gemma3": ("Gemma3Text", {"query_pre_attn_scalar": 64, "sliding_window": 48, "num_hidden_layers": 6}),
}


def save_tiny(folder, family, **changes):
    """Save a model with random weights, and a tokenizer that adds a BOS. Its rows fit the k-quants."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train([str(SAMPLE)], vocab_size=448, special_tokens=SPECIAL, show_progress=False)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=trained.get_vocab(), merges=merges, bos_token="<bos>", eos_token="<|im_end|>", add_bos_token=True
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    name, own = FAMILIES[family]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 64}
    sizes.update(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=1024, vocab_size=len(tokenizer))
    config = getattr(transformers, f"{name}Config")(**{**sizes, **own, **changes}, bos_token_id=3, eos_token_id=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        is_norm = "norm" in key
        torch.nn.init.normal_(weight, mean=is_norm and "gemma" not in family, std=0.1 if is_norm else 0.06)
    model.save_pretrained(folder)
    return str(folder)


def permuted(values, heads):
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def converted(source):
    """Return a checkpoint's architecture, and its metadata and tensors as a right GGUF file has them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(source), model.config
    family, rope = config.model_type.removesuffix("_text"), config.rope_parameters
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.freq_base": float(rope.get("full_attention", rope)["rope_theta"]),
    }
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    metadata = {
        **{f"{family}.{key}": value for key, value in own.items() if value is not None},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if source == SMOL else "qwen2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "tokenizer.ggml.token_type": [3 if number in special else 1 for number in range(len(tokenizer))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": bool(tokenizer.encode("")),
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers), {}
    for key, weight in model.named_parameters():
        name, values = names.get_name(key, try_suffixes=(".weight", ".bias")), weight.detach().numpy()
        if family == "llama" and re.search(r"attn_[qk]\.", name):
            values = permuted(values, len(values) // config.head_dim)
        tensors[name] = values + 1 if "gemma" in family and name.endswith("norm.weight") else values
    return family, metadata, tensors


def write(path, conversion, kind="F32", fault=None):
    """Write a GGUF file with a fault, and have llama-quantize bring it to a type."""
    family, metadata, tensors = conversion[0], dict(conversion[1]), dict(conversion[2])
    if fault is not None:
        (FAULTS[fault][0] if isinstance(fault, str) else fault)(family, metadata, tensors)
    path = Path(path)
    plain = path if kind == "F32" else path.with_suffix(".f32")
    writer = gguf.GGUFWriter(plain, family)
    for key, value in metadata.items():
        kinds = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
        getattr(writer, f"add_{kinds[type(value)]}")(key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if kind != "F32":
        subprocess.run(["llama-quantize", plain, path, kind, "2"], check=True, capture_output=True)
        plain.unlink()
    return str(path)


def setting(key, change):
    def plant(family, metadata, tensors):
        name = key if key.startswith("tokenizer") else f"{family}.{key}"
        metadata[name] = change(metadata.get(name))

    return plant


def tensor(name, change):
    return lambda family, metadata, tensors: tensors.update({name: change(tensors[name])})


def other_q_layout(family, metadata, tensors):
    values, heads = tensors["blk.1.attn_q.weight"], metadata[f"{family}.attention.head_count"]
    undone = values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    tensors["blk.1.attn_q.weight"] = undone if family == "llama" else permuted(values, heads)


def swapped(family, metadata, tensors):
    gate, up = "blk.2.ffn_gate.weight", "blk.2.ffn_up.weight"
    tensors[gate], tensors[up] = tensors[up], tensors[gate]


def scaled_rope(family, metadata, tensors):
    metadata.update({f"{family}.rope.scaling.type": "linear", f"{family}.rope.scaling.factor": 2.0})


def lost_special_token(family, metadata, tensors):
    metadata["tokenizer.ggml.token_type"] = [3, 1, *metadata["tokenizer.ggml.token_type"][2:]]


def one_row_lost(values):
    return np.where(np.arange(len(values))[:, None] == 300, 0, values)


# For each fault, how it is planted, and the start of the cause that names it.
FAULTS = {
    "Q unpermuted in one block": (other_q_layout, r"blk\.1\.attn_q\.weight: it is (not )?permuted"),
    "RoPE base halved": (setting("rope.freq_base", lambda base: base / 2), "rope_theta: the candidate has"),
    "RoPE scaled by 2": (scaled_rope, "rope_scaling: the candidate has linear 2"),
    "norm epsilon 1e-3": (setting("attention.layer_norm_rms_epsilon", lambda _: 1e-3), "rms_norm_eps: .* 0.001"),
    "gate and up swapped": (swapped, r"blk\.2\.ffn_gate\.weight: it holds the values of .*2\.mlp\.up_proj"),
    "a matrix transposed": (
        tensor("blk.0.attn_output.weight", np.transpose),
        r"blk\.0\.attn_output\.weight: it is transposed",
    ),
    "a matrix times 1.05": (
        tensor("blk.1.ffn_down.weight", lambda w: w * 1.05),
        r"blk\.1\.ffn_down\.weight: it is the original times 1\.0[45]",
    ),
    "a norm off by one": (
        tensor("blk.2.attn_norm.weight", lambda w: w - 1),
        r"blk\.2\.attn_norm\.weight: it (lacks the 1|is the original plus -1)",
    ),
    "one embedding lost": (tensor("token_embd.weight", one_row_lost), r"token_embd\.weight: .* most in row 300"),
    "wrong BOS flag": (
        setting("tokenizer.ggml.add_bos_token", lambda adds: not adds),
        "BOS or EOS flag: the candidate adds",
    ),
    "wrong chat template": (
        setting("tokenizer.chat_template", lambda text: text.replace("assistant\n", "assistant:")),
        "chat template: from token",
    ),
    "another end token": (
        setting("tokenizer.ggml.eos_token_id", lambda _: 0),
        r"end token: the candidate ends at '<\|endoftext",
    ),
    "a special token lost": (lost_special_token, r"special token: .* where the reference has \['<\|im_start"),
}
