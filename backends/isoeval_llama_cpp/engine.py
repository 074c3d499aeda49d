"""A model in llama.cpp, through the C interface that llama-cpp-python exposes."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from isoeval.plugin_api import Array, DeviceError, ModelError, Tokens

_ERROR_LEVEL = 4
_LEAST_CELLS = 256

_lock = threading.RLock()
_errors: list[str] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: Any) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


@contextmanager
def quietly() -> Iterator[None]:
    """Keep llama.cpp's log off the terminal for a while, and its errors for a message."""
    with _lock:
        callback, data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
        llama_cpp.llama_log_get(ctypes.byref(callback), ctypes.byref(data))
        _errors.clear()
        llama_cpp.llama_log_set(_on_log, None)
        try:
            yield
        finally:
            llama_cpp.llama_log_set(callback, data)


class Engine:
    """A loaded file. A ``plain`` one keeps its weights as stored, on the CPU, where a callback can read the nodes."""

    def __init__(self, path: Path, device: str | None, plain: bool = False) -> None:
        self._path, self._contexts = path, dict[tuple[int, int], Any]()
        self._params = llama_cpp.llama_context_default_params()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._params.n_threads = self._params.n_threads_batch = min(cores, 16)
        params = llama_cpp.llama_model_default_params()
        with quietly():
            llama_cpp.llama_backend_init()
            if device in (None, "cpu") or plain:
                params.n_gpu_layers, self._params.op_offload, self._params.offload_kqv = 0, False, False
            elif not llama_cpp.llama_supports_gpu_offload():
                raise DeviceError(f"This build of llama-cpp-python cannot use {device!r}. Leave the device out.")
            params.use_extra_bufts = not plain
            self.model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
            if not self.model:
                raise self._failure("load")
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.vocab)

    def observe(self, callback: Any) -> None:
        """Have a callback see each node, with the cache and the attention in float32. Call it before any run."""
        self._params.cb_eval = callback
        self._params.type_k = self._params.type_v = llama_cpp.GGML_TYPE_F32
        self._params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED

    def logits(self, tokens: Tokens) -> Array:
        return self._decode(self._context(1, len(tokens)), [(0, 0, tokens)], every_token=True)

    def greedy(self, prompts: Sequence[Tokens], steps: int) -> Array:
        context = self._context(len(prompts), max(map(len, prompts)) + steps)
        found = [self._decode(context, [(number, 0, prompt) for number, prompt in enumerate(prompts)])]
        for step in range(steps - 1):
            tokens = found[-1].argmax(-1).tolist()
            found.append(self._decode(context, [(n, len(own) + step, [tokens[n]]) for n, own in enumerate(prompts)]))
        return np.stack(found, 1)

    def close(self) -> None:
        with quietly():
            self._free_contexts()
            llama_cpp.llama_model_free(self.model)
        self.model = None

    def _context(self, sequences: int, length: int) -> Any:
        """Return an empty context that takes the sequences in one batch."""
        cells = -(-length // _LEAST_CELLS) * _LEAST_CELLS
        with quietly():
            if not (
                context := next(
                    (own for key, own in self._contexts.items() if key[0] == sequences and key[1] >= cells), None
                )
            ):
                self._free_contexts()
                params = self._params
                params.n_ctx = params.n_batch = sequences * cells
                params.n_ubatch, params.n_seq_max = (
                    params.n_batch if params.cb_eval else min(params.n_batch, 512),
                    sequences,
                )
                if not (context := llama_cpp.llama_init_from_model(self.model, params)):
                    raise self._failure("start")
                self._contexts[sequences, cells] = context
            if not (memory := llama_cpp.llama_get_memory(context)):
                raise ModelError(f"{str(self._path)!r} is no causal language model. Give one.")
            llama_cpp.llama_memory_clear(memory, False)
        return context

    def _free_contexts(self) -> None:
        while self._contexts:
            llama_cpp.llama_free(self._contexts.popitem()[1])

    def _decode(self, context: Any, parts: Sequence[tuple[int, int, Tokens]], every_token: bool = False) -> Array:
        """Feed each sequence some tokens from a position on. Return the logits of each one's last token, or of all."""
        rows = [
            (sequence, first + place, token, every_token or place == len(tokens) - 1)
            for sequence, first, tokens in parts
            for place, token in enumerate(tokens)
        ]
        batch = llama_cpp.llama_batch_init(len(rows), 0, 1)
        try:
            batch.n_tokens = len(rows)
            for n, (sequence, position, token, is_wanted) in enumerate(rows):
                batch.token[n], batch.pos[n], batch.logits[n] = token, position, is_wanted
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, sequence
            with quietly():
                if llama_cpp.llama_decode(context, batch):
                    raise self._failure("run")
        finally:
            llama_cpp.llama_batch_free(batch)
        shape = (sum(row[-1] for row in rows), self.size)
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape))

    def _failure(self, verb: str) -> ModelError:
        reason = next(iter(_errors), "it gives no reason")[:300]
        return ModelError(
            f"llama.cpp cannot {verb} {str(self._path)!r}: {reason}. Check that the file is whole, and that "
            "the text is in its vocabulary."
        )
