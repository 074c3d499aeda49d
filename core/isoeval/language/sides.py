"""Opening the two sides of ``compare_lm``: each a plugin's language model, or a framework's module."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from isoeval.base.errors import DataError, ModelError
from isoeval.base.paths import is_url
from isoeval.base.redacting import redacted
from isoeval.base.sizes import whole_number
from isoeval.comparison.sides import ROLES
from isoeval.language.modules import ModuleModel
from isoeval.language.texts import Text, windows_of
from isoeval.models.live import LiveCallee
from isoeval.models.loading import load_model
from isoeval.models.model import loaded_of
from isoeval.models.spreading import in_lockstep
from isoeval.plugin_api import LanguageModel, Pretrained, Server, Tokenizer
from isoeval.plugins.registry import language_backend
from isoeval.ranks.group import Group

CONTEXT = 512
_MOST_WINDOWS = 8


@dataclass(frozen=True)
class Sides:
    """Two language models and a text.

    Attributes:
        tokenizer: What makes the tokens that both get: the reference's, else the user's, else the candidate's.
        length: The most tokens in a window.
    """

    titles: list[str]
    models: list[Any]
    text: Text
    tokenizer: Tokenizer | None
    length: int

    def windows(self) -> Iterator[list[int]]:
        return windows_of(self.text, self.tokenizer, self.length)

    def first_windows(self, tokens: int) -> list[list[int]]:
        """Return about so many tokens, the longest window first. Our own text fills up a short one."""
        length = min(tokens, self.length)
        found = list(itertools.islice(windows_of(self.text, self.tokenizer, length), _MOST_WINDOWS))
        if not found:
            raise DataError("The text has no two tokens in a row, so there is nothing to predict. Give a longer one.")
        if max(map(len, found)) < length // 2 and self.tokenizer is not None:
            found.append(next(windows_of(Text(None), self.tokenizer, length)))
        found.sort(key=len, reverse=True)
        return [
            window for window, end in zip(found, itertools.accumulate(map(len, found)), strict=True) if end <= tokens
        ]


@contextmanager
def opened(sources: tuple[Any, Any], text: Any, tokenizer: Any, context: int | None, device: object) -> Iterator[Sides]:
    """Open both sides and the text, and close the sides afterwards."""
    length = CONTEXT if context is None else whole_number(context, "context", least=4)
    text, given = Text(text), None if tokenizer is None else _open_tokenizer(_named(tokenizer))
    with ExitStack() as stack:
        models = []
        for role, source in zip(ROLES, map(_named, sources), strict=True):
            models.append(model := open_side(source, role, device))
            stack.callback(model.close)
        modules = [model for model in models if isinstance(model, ModuleModel)]
        peers = [callee for module in modules for callee in module.peers]
        for module in modules:
            module.peers = peers
        longest = min((model.context for model in models if model.context), default=length)
        if context is not None and length > longest:
            raise DataError(
                f"context is {length:,}, and one of the models takes {longest:,} tokens. Give at most that."
            )
        titles = [_title(_named(source), role) for role, source in zip(ROLES, sources, strict=True)]
        yield Sides(titles, models, text, models[0].tokenizer or given or models[1].tokenizer, min(length, longest))


def _named(source: Any) -> Any:
    return os.fsdecode(source) if isinstance(source, os.PathLike) else source


def _title(source: Any, role: str) -> str:
    return str(redacted(source)) if is_url(source) else source if isinstance(source, str) else role


def open_side(source: Any, role: str, device: object) -> LanguageModel | Server:
    """Return the language model that a name, a file, a URL or a module stands for."""
    if (backend := language_backend(source)) is not None:
        found = backend.language.open(source, None if device is None else str(device))
        if not isinstance(found, Pretrained):
            return found
        source = found
    model = load_model(source, device=device)
    callee = loaded_of(model).callee
    if not isinstance(callee, LiveCallee):
        raise ModelError(f"{model.name!r} is a model file that has no tokenizer and no cache. Use compare for it.")
    if callee.pretrained is None and language_backend(callee.source) is not None:  # As file.py:name may build.
        return open_side(callee.source, role, device)
    if in_lockstep(loaded_of(model), Group()).callee.lockstep is not None:
        raise ModelError(f"The {role} is sharded, which compare_lm does not take. Use compare, or serve it.")
    return ModuleModel(callee, f"The {role}")


def _open_tokenizer(source: Any) -> Tokenizer:
    if (backend := language_backend(source)) is None:
        raise DataError(
            f"tokenizer= takes hf:NAME, a model's folder or a tokenizer of transformers, not {source!r:.80}."
        )
    return backend.language.open_tokenizer(source)
