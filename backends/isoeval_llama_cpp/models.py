"""The ``language`` capability: a GGUF file as a language model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp

from isoeval.plugin_api import Array, ModelError, OnInput, StoredWeight, Tokens, UnsupportedError
from isoeval_llama_cpp.engine import Engine
from isoeval_llama_cpp.exact import Float32Graph
from isoeval_llama_cpp.files import GgufFile
from isoeval_llama_cpp.tokenizers import LlamaTokenizer


class LlamaLanguages:
    def open(self, source: Any, device: str | None) -> GgufModel:
        if not (path := Path(source).expanduser().absolute()).is_file():
            raise ModelError(f"The file {source!r} does not exist. Check the path.")
        return GgufModel(path, device)


class GgufModel:
    has_cache = True

    def __init__(self, path: Path, device: str | None) -> None:
        self._path, self._file, self._engine = path, GgufFile(path), Engine(path, device)
        self._graph: Float32Graph | None = None
        self.tokenizer = LlamaTokenizer(self._engine)
        self.context: int = llama_cpp.llama_model_n_ctx_train(self._engine.model)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._file.settings

    def logits(self, tokens: Tokens) -> Array:
        logits = self._engine.logits(tokens)
        if self._graph is not None:
            self._graph.raise_failure()
        return logits

    def greedy(self, prompts: Sequence[Tokens], steps: int) -> Array:
        if self._graph is not None:
            raise UnsupportedError("Each step in float32 would dequantise the whole file.")
        return self._engine.greedy(prompts, steps)

    def weights(self, names: Collection[str]) -> Mapping[str, StoredWeight]:
        return self._file.weights(names)

    @contextmanager
    def in_float32(
        self, weights: Mapping[str, Callable[[], Array]], on_input: OnInput | None = None
    ) -> Iterator[GgufModel]:
        twin = copy.copy(self)
        twin._graph = Float32Graph(self._file, weights, on_input)
        with closing(Engine(self._path, None, plain=True)) as twin._engine:
            twin._engine.observe(twin._graph.callback)
            yield twin

    def close(self) -> None:
        self._engine.close()
