"""The ``language`` capability: tokens and log-probabilities, in the dialects of llama-server, vLLM and SGLang."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from isoeval.plugin_api import Generated, Messages, ModelError, Tokens
from isoeval_openai.client import Client, RefusedError


class ServerLanguages:
    def open(self, source: Any, device: str | None) -> ServedModel:
        return ServedModel(Client(source, {}))


class ServedModel:
    def __init__(self, client: Client) -> None:
        self._client, self._dialect = client, client.model.get("owned_by")
        self.tokenizer = ServedTokenizer(client)
        self.context: int | None = client.model.get("max_model_len")
        meta = client.model.get("meta") or {}
        self.is_quantised = meta["size"] < 1.9 * meta["n_params"] if meta.keys() >= {"size", "n_params"} else None
        if self._dialect == "llamacpp":
            self.context = self.tokenizer.properties.get("default_generation_settings", {}).get("n_ctx")

    def generate(self, prompts: Sequence[Tokens], steps: int, top: int) -> list[list[Generated]]:
        # SGLang's /v1/completions names a token only by its text, which several tokens may share.
        generate = self._natively if self._dialect == "sglang" else self._completed
        return self._client.map(partial(generate, steps, top), prompts)

    def close(self) -> None:
        self._client.close()

    def _completed(self, steps: int, top: int, prompt: Tokens) -> list[Generated]:
        body = {"prompt": list(prompt), "max_tokens": steps, "temperature": 0, "logprobs": top}
        try:
            answer = self._client.request("/v1/completions", {**body, "return_tokens_as_token_ids": True})
        except RefusedError as error:
            # llama-server fails on a text that is not UTF-8, as is one that goes on from within a character.
            if error.status == 500 and "Failed to parse input" in str(error):
                return []
            raise
        with self._client.reading("/v1/completions"):
            if not (found := answer["choices"][0]["logprobs"]) and answer["choices"][0]["finish_reason"] == "stop":
                return []
            if "content" not in found:
                pairs = zip(found["tokens"], found["top_logprobs"], strict=True)
                return [
                    Generated(_id(token), {_id(key): float(own) for key, own in top.items()}) for token, top in pairs
                ]
            entries = found["content"]
            if len(entries) < answer["usage"]["completion_tokens"]:
                # llama-server lists no token that ends within a character, so the steps from there on are not known.
                entries = entries[: next((n for n, own in enumerate(entries) if not own["token"].isascii()), None)]
            return [
                Generated(own["id"], {one["id"]: float(one["logprob"]) for one in own["top_logprobs"]})
                for own in entries
            ]

    def _natively(self, steps: int, top: int, prompt: Tokens) -> list[Generated]:
        body = {"input_ids": list(prompt), "return_logprob": True, "top_logprobs_num": top}
        answer = self._client.request(
            "/generate", {**body, "sampling_params": {"temperature": 0, "max_new_tokens": steps}}
        )
        with self._client.reading("/generate"):
            pairs = zip(*(answer["meta_info"][f"output_{key}_logprobs"] for key in ("token", "top")), strict=True)
            return [Generated(own[1], {token: float(value) for value, token, *_ in top}) for own, top in pairs]


def _id(token: str) -> int:
    prefix, number = token.split(":")
    return {"token_id": int(number)}[prefix]


class ServedTokenizer:
    special_tokens: Sequence[str] = ()
    pieces: Sequence[str] = ()

    def __init__(self, client: Client) -> None:
        self._client, self._is_llama = client, client.model.get("owned_by") == "llamacpp"
        self.size: int | None = (client.model.get("meta") or {}).get("n_vocab")

    @cached_property
    def properties(self) -> dict[str, Any]:
        """What llama-server says of its model."""
        return dict(self._client.request("/props")) if self._is_llama else {}

    @cached_property
    def end_tokens(self) -> list[int]:
        return self._tokens({"content": end}) if (end := self.properties.get("eos_token")) else []

    def stops_at(self, token: int) -> bool | None:
        return token in self.end_tokens or None

    def encode(self, text: str) -> list[int]:
        return self._tokens({"content": text, "add_special": True} if self._is_llama else {"prompt": text})

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._is_llama:
            return self._tokens({"messages": messages, "add_generation_prompt": messages[-1]["role"] != "assistant"})
        answer = self._client.request("/apply-template", {"messages": messages})
        with self._client.reading("/apply-template"):
            return self.encode(answer["prompt"])

    def decode(self, tokens: Tokens) -> str:
        answer = self._client.request("/detokenize", {"tokens": list(tokens), "skip_special_tokens": False})
        with self._client.reading("/detokenize"):
            return str(next(iter([answer[key] for key in ("content", "prompt", "text") if key in answer]), ""))

    def _tokens(self, body: dict[str, Any]) -> list[int]:
        try:
            answer = self._client.request("/tokenize", body)
        except RefusedError as error:
            if error.status != 404:
                raise
            raise ModelError(
                f"The server {self._client.url} has no /tokenize, so its tokens cannot be checked. Give the URL of "
                "llama-server, vLLM or SGLang itself, and not of a gateway."
            ) from None
        with self._client.reading("/tokenize"):
            return [int(token) for token in answer["tokens"]]
