"""The conformance kit for MLX."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers

from isoeval.plugin_api import Array, host_dtype
from isoeval_conformance import llama

_NAMES = {"q_proj": "query_proj", "k_proj": "key_proj", "v_proj": "value_proj"}


class MlxKit:
    mutable = channels_last = True

    def tensor(self, array: Array) -> Any:
        if array.dtype.name == "bfloat16":
            return mx.array(array.view(np.uint16)).view(mx.bfloat16)
        return mx.array(array, mx.float64 if array.dtype == np.float64 else None)

    def values(self, tensor: Any) -> Array:
        if tensor.dtype == mx.bfloat16:
            return np.array(tensor.view(mx.uint16)).view(host_dtype("bfloat16"))
        return np.array(tensor)

    def view(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return tensor[index]

    def transpose(self, tensor: Any) -> Any:
        return tensor.T

    def address(self, tensor: Any) -> int:
        return int(np.asarray(tensor.view(mx.uint16) if tensor.dtype == mx.bfloat16 else tensor).ctypes.data)

    def state(self, tensor: Any) -> Any:
        return tensor.shape, str(tensor.dtype)

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor[...] = mx.array(array)

    def oddities(self) -> dict[str, tuple[Any, Array]]:
        row = np.arange(3, dtype=np.float32)
        return {
            "a lazy array": (mx.array(row) + 1, row + 1),
            "a broadcast array": (mx.broadcast_to(mx.array(row), (2, 3)), np.stack([row, row])),
            "a reversed array": (mx.array(row)[::-1], row[::-1].copy()),
        }

    def unreadables(self) -> dict[str, Any]:
        return {}

    def model(self, weights: Mapping[str, Array]) -> Any:
        return _filled(_Model(), weights)

    def sgd(self, parameters: Any) -> Any:
        return optimizers.SGD(0.5)

    def nested_model(self, weights: Mapping[str, Array]) -> Any:
        return _filled(_Nested(), weights)

    def typed_model(self, weight: Array) -> Any:
        model = nn.Module()
        model.block = nn.Module()
        model.block.fc = self._linear(weight)
        return model

    def quantised_linear(self, weight: Array) -> Any:
        return self._linear(weight).to_quantized(group_size=32, bits=8)

    def _linear(self, weight: Array) -> Any:
        return nn.Linear(*weight.shape[::-1], bias=False).update({"weight": self.tensor(weight)})

    def modes(self, model: Any) -> dict[str, bool]:
        return {path: module.training for path, module in model.named_modules()}

    def freeze(self, model: Any, path: str) -> None:
        (model[path] if path else model).eval()

    def needs_gradient(self, tensor: Any) -> bool:
        return False

    def process_state(self) -> Any:
        calls: list[None] = []

        @mx.compile
        def compiled(x: Any) -> Any:
            calls.append(None)
            return x

        compiled(compiled(mx.zeros(1)))
        return {"compiles": len(calls) == 1, "device": str(mx.default_device()), "class": set(vars(nn.Module))}

    def weight_updates(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "weight[...] = x": lambda model: model.fc.weight.__setitem__(..., 2 * model.fc.weight),
            "update()": lambda model: model.update({"fc": {"weight": 2 * model.fc.weight}}),
            "load_weights()": lambda model: model.load_weights([("fc.weight", 2 * model.fc.weight)], strict=False),
        }

    def numeric_switches(self) -> dict[str, Callable[[], Any]]:
        return {"the default device": lambda: mx.stream(mx.cpu)} if mx.default_device().type == mx.gpu else {}

    def adapter(self) -> tuple[Any, Callable[[], bool]]:
        adapter = _Adapter()
        return adapter, lambda: not adapter.is_merged

    def can_train_with(self, tensor: Any) -> bool:
        return bool(mx.grad(lambda factor: (factor * tensor).sum())(mx.array(1.0)) != 0)

    def shortcuts(self) -> dict[str, tuple[Any, str]]:
        return {"a module whose call is under mx.compile": (_Compiled(), "inner")}

    def layer_samples(self) -> dict[str, Any]:
        shared, buffers, own = nn.Linear(3, 3, bias=False), nn.Module(), Flatten()
        own.stride = 2
        buffers.kept, buffers._unsaved, buffers.empty = mx.zeros(3), mx.zeros(2), None
        return {
            "linear": nn.Linear(3, 4, bias=False),
            "grouped conv": nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2),
            "depthwise conv": nn.Conv2d(4, 8, (3, 2), groups=4),
            "transposed conv": nn.ConvTranspose2d(4, 3, (3, 2), stride=2),
            "output padding": nn.ConvTranspose1d(2, 3, 3, stride=2, output_padding=1),
            "group norm": nn.GroupNorm(2, 4, eps=0.1, pytorch_compatible=True),
            "instance norm": nn.InstanceNorm(4, eps=0.1, affine=True),
            "batch statistics": nn.BatchNorm(4, track_running_stats=False),
            "embedding": nn.Embedding(5, 3),
            "prelu": nn.PReLU(),
            "bilinear": nn.Bilinear(2, 3, 4),
            "cross-attention": nn.MultiHeadAttention(4, 2, key_input_dims=3, value_input_dims=5, bias=True),
            "encoder layer": nn.TransformerEncoderLayer(4, 2, 8, activation=nn.gelu, norm_first=True),
            "average pool": nn.AvgPool2d(3, padding=1),
            "gelu": nn.GELU(),
            "tanh gelu": nn.GELU("tanh"),
            "leaky relu": nn.LeakyReLU(0.25),
            "elu": nn.ELU(0.5),
            "upsample": nn.Upsample((2, 2), "linear", align_corners=True),
            "shared": nn.Sequential(shared, shared),
            "buffers": buffers,
            "conv 1d": nn.Conv1d(2, 3, 4, stride=3, padding=1),
            "transposed conv 3d": nn.ConvTranspose3d(2, 3, (1, 2, 3), padding=(0, 1, 2)),
            "batch norm": nn.BatchNorm(4, eps=0.1, momentum=0.25),
            "plain embedding": nn.Embedding(7, 2),
            "dropout": nn.Dropout(0.25),
            "channel dropout": nn.Dropout2d(0.25),
            "channel dropout 3d": nn.Dropout3d(0.75),
            "pool without a divisor": nn.AvgPool3d((1, 2, 3)),
            "upsample by factors": nn.Upsample((2, 3)),
            "soft shrink": nn.Softshrink(0.25),
            "hard shrink": nn.HardShrink(0.75),
            "own class": own,
        }

    @contextmanager
    def language_model(self, weights: Mapping[str, Array], folder: Path) -> Iterator[str]:
        import tokenizers  # It comes with mlx-lm, and only these rules need it.

        config = {
            "model_type": "llama",
            "vocab_size": len(llama.TOKENS),
            "hidden_size": llama.WIDTH,
            "intermediate_size": llama.INNER,
            "num_hidden_layers": llama.BLOCKS,
            "num_attention_heads": llama.HEADS,
            "num_key_value_heads": llama.KEY_HEADS,
            "max_position_embeddings": llama.CONTEXT,
            "rms_norm_eps": llama.EPSILON,
            "rope_theta": llama.THETA,
            "tie_word_embeddings": False,
            "eos_token_id": llama.END,
        }
        special = {"bos_token": "<s>", "eos_token": "<end>", "chat_template": llama.TEMPLATE}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special})
        )
        arrays = {name: mx.array(values) for name, values in weights.items()}
        mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
        bpe = tokenizers.ByteLevelBPETokenizer({own: n for n, own in enumerate(llama.TOKENS)}, llama.MERGES)
        bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", llama.BOS)])
        bpe.save(str(folder / "tokenizer.json"))
        yield str(folder)


def _filled(model: Any, weights: Mapping[str, Array]) -> Any:
    def own(name: str, array: Array) -> tuple[str, Any]:
        path = ".".join(_NAMES.get(part, part) for part in name.split("."))
        return path, mx.array(np.ascontiguousarray(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array))

    return model.load_weights([own(*item) for item in weights.items()])


class Flatten(nn.Module):
    def __call__(self, x: Any) -> Any:
        return x.transpose(0, 3, 1, 2).flatten(1)


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(2, 2, 2), nn.BatchNorm(2), nn.Dropout(0.5)
        self.flat, self.fc = Flatten(), nn.Linear(8, 8)

    def __call__(self, x: Any) -> Any:
        return self.fc(self.flat(self.drop(self.norm(self.conv(mx.moveaxis(x, 1, -1))))))


class _Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, (3, 2), stride=2)

    def __call__(self, image: Any) -> Any:
        return self.conv(mx.moveaxis(image, 1, -1)).mean((1, 2))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(4, eps=1e-3), nn.MultiHeadAttention(4, 2, bias=True)

    def __call__(self, x: Any) -> Any:
        normal = self.norm(x)
        return x + self.attn(normal, normal, normal)


class _Nested(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.embed, self.block, self.head = _Stem(), nn.Embedding(11, 4), _Block(), nn.Linear(4, 3)

    def __call__(self, image: Any, tokens: Any) -> Any:
        return self.head(self.block(self.stem(image)[:, None] + self.embed(tokens)))


class _Compiled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.run = mx.compile(lambda x: self.inner(x))

    def __call__(self, x: Any) -> Any:
        return self.run(x)


class _Adapter(nn.Module):
    is_merged = False

    def train(self, mode: bool = True) -> Any:
        self.is_merged = not mode
        return super().train(mode)
