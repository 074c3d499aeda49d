"""A server as a model for ``evaluate``: prompts or chats in, text out."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from isoeval.plugin_api import DataError, ModelError, Pretrained
from isoeval_openai.client import Client

NEW_TOKENS = 256


def open_pretrained(url: str, options: Mapping[str, Any], generate: Mapping[str, Any]) -> Pretrained:
    """Return a function that generates a text for each prompt. ``generate`` goes into each request."""
    request = dict(generate)
    is_chat = request.pop("chat", False)
    if unusable := [key for key in ("model", "prompt", "messages", "stream", "n") if key in request]:
        raise ModelError(f"isoeval sets {unusable[0]!r} in a request itself. Leave it out of generate=.")
    request = {"temperature": 0, "max_tokens": request.pop("max_new_tokens", NEW_TOKENS), **request}
    client = Client(url, options)

    def complete(prompt: Any) -> str:
        if isinstance(prompt, str) and not is_chat:
            answer = client.request(path := "/v1/completions", {**request, "prompt": prompt})
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            answer = client.request(path := "/v1/chat/completions", {**request, "messages": messages})
        with client.reading(path):
            choice = answer["choices"][0]
            return str(choice["text"] if "text" in choice else choice["message"]["content"] or "")

    def generate_text(prompts: Any) -> dict[str, list[str]]:
        if not isinstance(prompts, (list, tuple)) or not all(isinstance(row, (str, list)) for row in prompts):
            raise DataError("A server takes one column of prompts or of chats. Name it with inputs= or --input.")
        return {"text": client.map(complete, prompts)}

    weakref.finalize(generate_text, client.close)
    origin = {"served_model": client.model["id"], "generate": dict(generate)}
    return Pretrained(model=generate_text, preprocessor=lambda *_: lambda prompts: prompts, origin=origin)
