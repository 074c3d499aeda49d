"""The tokenizer and chat template of a GGUF file, as llama.cpp applies them."""

from __future__ import annotations

import ctypes
from functools import cached_property

import jinja2
import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from isoeval.plugin_api import Messages, ModelError, Tokens
from isoeval_llama_cpp.engine import Engine, quietly

_LONGEST_PIECE = 1024


class LlamaTokenizer:
    def __init__(self, engine: Engine) -> None:
        self._vocab, self.size = engine.vocab, engine.size
        self._template = llama_cpp.llama_model_chat_template(engine.model, None)
        self._bos, self._eos = llama_cpp.llama_vocab_bos(self._vocab), llama_cpp.llama_vocab_eos(self._vocab)
        self.end_tokens = [self._eos] if self._eos >= 0 else []

    @cached_property
    def pieces(self) -> list[str | None]:
        return [
            llama_cpp.llama_vocab_get_text(self._vocab, token).decode(errors="replace")
            if llama_cpp.llama_vocab_get_attr(self._vocab, token) & llama_cpp.LLAMA_TOKEN_ATTR_NORMAL
            else None
            for token in range(self.size)
        ]

    @cached_property
    def special_tokens(self) -> list[str]:
        return [self.decode([own]) for own in range(self.size) if llama_cpp.llama_vocab_is_control(self._vocab, own)]

    def stops_at(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self._vocab, token))

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        with quietly():
            room = -llama_cpp.llama_tokenize(self._vocab, data, len(data), None, 0, True, True)
            tokens = (llama_cpp.llama_token * room)()
            return list(tokens[: llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, True, True)])

    def encode_chat(self, messages: Messages) -> list[int] | None:
        if not self._template:
            return None
        bos, asks = self.decode([self._bos]), messages[-1]["role"] != "assistant"
        try:
            formatter = Jinja2ChatFormatter(self._template.decode(), self.decode([self._eos]), bos, asks)
            text: str = formatter(messages=list(messages)).prompt
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ModelError(f"The chat template refuses a chat: {error}") from None
        # As llama-server does, so that a template's own BOS is not doubled.
        return self.encode(text.removeprefix(bos) if llama_cpp.llama_vocab_get_add_bos(self._vocab) else text)

    def decode(self, tokens: Tokens) -> str:
        buffer, pieces = ctypes.create_string_buffer(_LONGEST_PIECE), []
        for token in (token for token in tokens if 0 <= token < self.size):
            length = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, _LONGEST_PIECE, 0, True)
            pieces.append(buffer.raw[: max(length, 0)])
        return b"".join(pieces).decode(errors="replace")
