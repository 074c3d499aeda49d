"""Paddle ports of transformers' models, with other names and layouts."""

import sys
import types
from unittest import mock

import paddle
import torch
import transformers

nn = paddle.nn


class Bert(nn.Layer):
    """BERT from Paddle's own encoder layers."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        sizes = config.vocab_size, config.max_position_embeddings, config.type_vocab_size
        self.words, self.places, self.kinds = (nn.Embedding(size, width) for size in sizes)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        layer = nn.TransformerEncoderLayer(
            width, config.num_attention_heads, config.intermediate_size, activation="gelu", layer_norm_eps=1e-12
        )
        self.blocks, self.pool = nn.TransformerEncoder(layer, config.num_hidden_layers), nn.Linear(width, width)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.places(paddle.arange(input_ids.shape[1])) + self.kinds(input_ids * 0)
        x = self.blocks(self.norm(x), attention_mask.astype("bool")[:, None, None])
        return {"last_hidden_state": x, "pooler_output": paddle.tanh(self.pool(x[:, 0]))}


class Gpt(nn.Layer):
    """GPT-2 from Paddle's own encoder layers, with q, k and v apart and the head tied."""

    def __init__(self, config):
        super().__init__()
        width = config.n_embd
        self.words, self.places = nn.Embedding(config.vocab_size, width), nn.Embedding(config.n_positions, width)
        layer = nn.TransformerEncoderLayer(width, config.n_head, 4 * width, normalize_before=True)
        self.blocks = nn.TransformerEncoder(layer, config.n_layer, nn.LayerNorm(width))
        for block in self.blocks.layers:
            block.activation = lambda x: nn.functional.gelu(x, approximate=True)

    def forward(self, input_ids, attention_mask):
        steps = paddle.arange(input_ids.shape[1])
        seen = (steps[:, None] >= steps)[None, None] & attention_mask.astype("bool")[:, None, None]
        x = self.blocks(self.words(input_ids) + self.places(steps), seen)
        return {"logits": paddle.matmul(x, self.words.weight, transpose_y=True)}


def paddleformers_pair(family):
    """Return a small model of transformers with random weights, and PaddleFormers' own port of it."""
    sizes = {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "use_cache": False,
    }
    torch.manual_seed(0)
    original = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes))
    for name, weight in original.named_parameters():
        torch.nn.init.normal_(weight, mean="norm" in name, std=0.15)
    # It imports these only to download and for clusters.
    for name in ("aistudio_sdk", "aistudio_sdk.errors", "aistudio_sdk.file_download", "aistudio_sdk.hub"):
        sys.modules.setdefault(name, mock.MagicMock(spec=None))
    provider = sys.modules.setdefault("paddleformers.transformers.gpt_provider", types.ModuleType("gpt_provider"))
    provider.GPTModelProvider = object
    with mock.patch("huggingface_hub.repo_type_and_id_from_hf_id", create=True):
        package = f"paddleformers.transformers.{family.lower()}"
        config = getattr(__import__(f"{package}.configuration", fromlist=["_"]), f"{family}Config")(**sizes)
        modeling = __import__(f"{package}.modeling", fromlist=["_"])
    config.fuse_rms_norm, config._attn_implementation = False, "eager"
    name = f"{family}ForCausalLM"
    return original, getattr(modeling, f"{name}Deprecated", getattr(modeling, name))(config)
