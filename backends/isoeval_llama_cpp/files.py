"""A GGUF file's settings and weights, by the names and in the layouts of transformers."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from isoeval.plugin_api import Array, Format, ModelError, StoredWeight, UnsupportedError

# The architectures whose conversion is known. Llama's q and k are permuted, and Gemma's norms have one added.
_KNOWN = ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
}
# Tables that the converter makes of the settings. The float32 check covers their values.
_ROPE_TABLES = {
    "rope_freqs.weight": "llama3",
    "rope_factors_long.weight": "longrope",
    "rope_factors_short.weight": "longrope",
}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class GgufFile:
    """One file, or all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _readers(self) -> list[Any]:
        paths = [self._path]
        if part := _PART.fullmatch(self._path.name):
            paths = [self._path.with_name(f"{part[1]}-{n + 1:05}-of-{part[2]}.gguf") for n in range(int(part[2]))]
        try:
            return [gguf.GGUFReader(path) for path in paths]
        except (KeyError, OSError, ValueError) as error:
            raise ModelError(f"The gguf package cannot read {str(self._path)!r} ({error}). Upgrade it.") from None

    @cached_property
    def tensors(self) -> dict[str, Any]:
        return {tensor.name: tensor for reader in self._readers for tensor in reader.tensors}

    @cached_property
    def _architecture(self) -> str:
        return str(self._readers[0].fields["general.architecture"].contents())

    @cached_property
    def settings(self) -> dict[str, Any]:
        prefix, fields = f"{self._architecture}.", self._readers[0].fields
        own = {key.removeprefix(prefix): field.contents() for key, field in fields.items() if key.startswith(prefix)}
        # A shorter context is no other function. The defaults are llama.cpp's.
        own.pop("context_length", None)
        own = {"rope.freq_base": 10000.0, "attention.head_count_kv": own.get("attention.head_count"), **own}
        kind, factor = own.pop("rope.scaling.type", "linear"), own.pop("rope.scaling.factor", 1.0)
        scaling = f"{kind} {factor:g}" if kind != "none" and factor not in (0, 1) else "none"
        scaling = next((name for table, name in _ROPE_TABLES.items() if table in self.tensors), scaling)
        return {**{_SETTINGS.get(key, key): value for key, value in own.items()}, "rope_scaling": scaling}

    def read(self, name: str) -> Array:
        """Return a tensor's values in float32, as it is laid out in the file."""
        tensor = self.tensors[name]
        try:
            return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        except NotImplementedError:
            raise UnsupportedError(f"The gguf package cannot dequantise {tensor.tensor_type.name}.") from None

    def weights(self, names: Collection[str]) -> dict[str, StoredWeight]:
        own = {name: self._weight(name) for name in self.tensors if name not in _ROPE_TABLES}
        if not names or "token_embd.weight" in names:  # The other side is such a file too.
            return own
        if self._architecture not in _KNOWN or self.settings.get("expert_count"):
            raise UnsupportedError(
                f"isoeval knows how dense models of the architectures {', '.join(_KNOWN)} are converted, and "
                f"{str(self._path)!r} is none. Compare it with its own f32 or bf16 file."
            )
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        mapping, found = gguf.get_tensor_name_map(architecture, self.settings["num_hidden_layers"]), {}
        for name in names:
            stored = mapping.get_name(name.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
            if name == "lm_head.weight":
                stored = "output.weight" if "output.weight" in own else "token_embd.weight"
            if stored in own:
                found[name] = self._converted(own[stored])
        paired = {weight.name for weight in found.values()}
        return {**found, **{name: weight for name, weight in own.items() if name not in paired}}

    def _weight(self, name: str) -> StoredWeight:
        kind = self.tensors[name].tensor_type
        block, size = gguf.GGML_QUANT_SIZES[kind]
        form = Format(_FLOATS[kind.name]) if kind.name in _FLOATS else Format(kind.name, 8 * size // block, block)
        return StoredWeight(name, form, partial(self.read, name))

    def _converted(self, weight: StoredWeight) -> StoredWeight:
        """Return a weight in the original's layout."""
        name, form, read = weight.name, weight.format, weight.read
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            mistakes = {"it lacks the 1 that Gemma's norms get added": read}
            return StoredWeight(name, form, lambda: read() - 1, lambda values: values + 1, mistakes)
        if not (part := re.search(r"\.attn_([qk])\.", name)):
            return weight
        heads = self.settings["num_attention_heads" if part[1] == "q" else "num_key_value_heads"]

        def unpermuted() -> Array:
            return _regrouped(read(), (heads, -1, 2))

        if self._architecture != "llama":
            return StoredWeight(name, form, read, mistakes={"it is permuted, as only Llama's are": unpermuted})
        mistakes = {"it is not permuted: llama.cpp's RoPE needs the halves of each head interleaved": read}
        return StoredWeight(name, form, unpermuted, partial(_regrouped, groups=(heads, 2, -1)), mistakes)


def _regrouped(values: Array, groups: tuple[int, int, int]) -> Array:
    return values[np.arange(len(values)).reshape(groups).swapaxes(1, 2).ravel()]
