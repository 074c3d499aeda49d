"""The ``language`` capability: language models in a library, a file or a server."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.plugin_api.defaults import optional

Tokens = Sequence[int]
Messages = Sequence[Mapping[str, Any]]
# Takes a matrix's own name, the node that made its input, and that input, [tokens, in]. Returns the input to use.
OnInput = Callable[[str, str, Array], Array]


class Tokenizer(Protocol):
    """How an engine turns text into tokens."""

    @property
    def size(self) -> int | None:
        """The number of tokens, if it is known."""

    @property
    def pieces(self) -> Sequence[str | None]:
        """Each token as its vocabulary spells it, as far as that is known. None for added and special ones."""

    @property
    def special_tokens(self) -> Sequence[str]:
        """The texts of the special tokens, as far as they are known."""

    @property
    def end_tokens(self) -> Collection[int]:
        """The tokens that the model declares to end a generation, as far as they are known."""

    def stops_at(self, token: int) -> bool | None:
        """Return whether the engine ends a generation at a token, or None if that is not known."""

    def encode(self, text: str) -> list[int]:
        """Return a prompt's tokens, with those that the engine adds, such as BOS."""

    def encode_chat(self, messages: Messages) -> list[int] | None:
        """Return a chat's tokens, or None if there is no template. Raise ``ModelError`` if the template refuses it.

        Unless the last message is the assistant's, they end with the start of the assistant's turn.
        """

    def decode(self, tokens: Tokens) -> str:
        """Return the text of some tokens, special ones included."""


class Format(NamedTuple):
    """How a weight is stored: as a float dtype, or in steps of ``bits`` bits, with a scale for each ``block``."""

    name: str
    bits: int | None = None
    block: int = 1


@dataclass(frozen=True)
class StoredWeight:
    """One of a language model's weights.

    Attributes:
        name: The model's own name for it.
        read: Returns its float32 values, in the layout of the weight that it is paired with.
        as_stored: Converts values from that layout to its own.
        mistakes: For each known mistake in converting it, what ``read`` would return if it allowed for that.
    """

    name: str
    format: Format
    read: Callable[[], Array]
    as_stored: Callable[[Array], Array] = np.asarray
    mistakes: Mapping[str, Callable[[], Array]] = field(default_factory=dict)


class LanguageModel(Protocol):
    """A causal language model in this process."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Its tokenizer, if it has one."""

    @property
    def context(self) -> int | None:
        """The most tokens that it takes, if that is known."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Its settings, as transformers' configs name them. If both sides have any, every weight must be paired.

        ``rope_theta`` is a number, and ``rope_scaling`` a text such as ``"none"`` or ``"linear 2"``.
        """

    @property
    def has_cache(self) -> bool:
        """Whether ``greedy`` keeps a cache between its steps."""

    def logits(self, tokens: Tokens) -> Array:
        """Return the logits after each token, ``[tokens, vocabulary]``, from one pass. Later calls leave them alone."""

    def greedy(self, prompts: Sequence[Tokens], steps: int) -> Array:
        """Decode prompts of any lengths as one batch, with the cache, always taking the likeliest token.

        Returns the logits of each step, ``[prompts, steps, vocabulary]``. An end token ends nothing.
        """

    def weights(self, names: Collection[str]) -> Mapping[str, StoredWeight]:
        """Return its weights, each under the one of another model's ``names`` that it stands for, or else its own.

        Raise ``UnsupportedError`` if they cannot be read, or if it is not known how they were converted.
        """

    def in_float32(
        self, weights: Mapping[str, Callable[[], Array]], on_input: OnInput | None = None
    ) -> AbstractContextManager[LanguageModel]:
        """Yield the model as it computes in float32, with other values for some weights, by their own names.

        ``on_input`` is called before each product with a weight matrix. The model's ``greedy`` may raise
        ``UnsupportedError``.
        """

    def close(self) -> None:
        """Free the engine."""


class Generated(NamedTuple):
    """One generated token, and the log-probabilities of the likeliest tokens at that step."""

    token: int
    top: Mapping[int, float]


@runtime_checkable
class Server(Protocol):
    """A causal language model that only generates."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Its tokenizer."""

    @property
    def context(self) -> int | None:
        """The most tokens that it takes, if that is known."""

    @property
    def is_quantised(self) -> bool | None:
        """Whether its weights have fewer than 16 bits, if that is known."""

    def generate(self, prompts: Sequence[Tokens], steps: int, top: int) -> list[list[Generated]]:
        """Return at most ``steps`` greedy tokens for each prompt, each with the ``top`` likeliest."""

    def close(self) -> None:
        """Close the connections."""


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    """A module or function, with what was published beside it.

    Attributes:
        model: What to run.
        preprocessor: Returns the default ``preprocess``, given whether the user has named the input columns, and
            whether a metric needs labels.
        tokenizer: Returns its tokenizer, or None. It is called only for a language model.
        settings: As for ``LanguageModel``.
        context: As for ``LanguageModel``.
        origin: What a run records of it, as JSON values: a revision, or the options of generation.
    """

    model: Any
    preprocessor: Callable[[bool, bool], Callable[..., Any]] | None = None
    tokenizer: Callable[[], Tokenizer | None] = lambda: None
    settings: Mapping[str, Any] = field(default_factory=dict)
    context: int | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)


class Languages(Protocol):
    """The ``language`` capability: opening the sources that the spec's ``opens`` accepts."""

    @property
    @optional
    def gives_modules(self) -> bool:
        """Whether ``open`` returns ``Pretrained``. By default False."""
        return False

    def open(self, source: Any, device: str | None) -> LanguageModel | Server | Pretrained:
        """Return a language model. A framework's module comes as ``Pretrained``, which isoeval runs."""

    @optional
    def open_tokenizer(self, source: Any) -> Tokenizer:
        """Return a source's tokenizer, without its weights. By default this raises ``UnsupportedError``."""
        raise UnsupportedError("This kind of model does not lend its tokenizer. Give tokenizer= a Hub name or folder.")
