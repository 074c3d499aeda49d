"""The default ``preprocess``: from a batch's texts, words, chats or images to a model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isoeval.plugin_api import DataError, ModelError, chat_text
from isoeval_transformers.loading import Checkpoint

WORD_STARTS = "word_starts"
IGNORED = -100


@dataclass(frozen=True)
class Inputs:
    """Prepares one model's batches.

    Attributes:
        task: ``classification``, ``tokens``, ``causal``, ``seq2seq``, ``generation`` or ``embedding``.
        longest: The most tokens that the model takes, if its checkpoint says so beside its config.
        is_chat: Whether a text is a user's message.
    """

    checkpoint: Checkpoint
    model: Any
    task: str
    longest: int | None = None
    is_chat: bool = False

    def preprocessor(self, are_named: bool, needs_labels: bool) -> Callable[..., Any]:
        def of_named_columns(*columns: Any, **named: Any) -> Any:
            if self.model.main_input_name in named:
                return named
            names = sorted(named, key=lambda name: name == "text_pair")
            return self._prepared([*columns, *map(named.get, names)], needs_labels)

        def of_all_columns(columns: Any) -> Any:
            if not isinstance(columns, Mapping):
                return self._prepared([columns], needs_labels)
            if self.model.main_input_name in columns:  # They have been prepared already.
                return {name: column for name, column in columns.items() if hasattr(column, "shape")}
            raise DataError(
                f"The data has the columns {', '.join(map(repr, columns))}, and any could be the model's input. "
                "Name it with inputs= or --input, or two for a pair of texts."
            )

        return of_named_columns if are_named else of_all_columns

    def _prepared(self, columns: Sequence[Any], needs_labels: bool) -> Mapping[str, Any]:
        main, first = self.model.main_input_name, columns[0][0]
        is_picture = hasattr(first, "getbands") or str(getattr(first, "dtype", "")).endswith("uint8")
        if main == "pixel_values" and is_picture:
            images = [image.convert("RGB") if hasattr(image, "getbands") else image for image in columns[0]]
            return dict(self._image_processor(images, return_tensors="pt"))
        if len(columns) == 1 and hasattr(first, "shape") and hasattr(columns[0], "shape") and first.ndim:
            return {main: columns[0]}
        if main != "input_ids":
            raise DataError(f"The model takes {main!r}, and the data gives {type(first).__name__}. Give preprocess=.")
        if self.task == "seq2seq":
            raise DataError(
                "A sequence-to-sequence model makes text from a text. Give generate=True, or --generate ''."
            )
        if len(columns) > 2 or not all(isinstance(row, (str, list)) for column in columns for row in column):
            raise DataError("The model takes one column of texts, or two for pairs. Name them with inputs= or --input.")
        tokens = self._tokenized([list(column) for column in columns])
        if self.task == "causal" and needs_labels:
            tokens["labels"] = np.where(tokens["attention_mask"], tokens["input_ids"], IGNORED)
        return tokens

    def _tokenized(self, columns: list[list[Any]]) -> dict[str, Any]:
        tokenizer, rows = self.tokenizer, columns[0]
        are_chats = self.is_chat or any(isinstance(row, list) and row and isinstance(row[0], Mapping) for row in rows)
        if are_chats:
            chats = [[{"role": "user", "content": row}] if isinstance(row, str) else row for row in rows]
            columns = [[chat_text(tokenizer, chat) for chat in chats]]
        are_words = isinstance(columns[0][0], list)
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        # One score or vector stands for a long text's start, as in training. Other tasks would lose outputs.
        cuts = self.task in ("classification", "embedding")
        longest = self.longest or (min(tokenizer.model_max_length, positions or 2**31) if cuts else positions)
        is_decoder = self.task == "generation" and not config.is_encoder_decoder
        encoded = tokenizer(
            *columns,
            padding=True,
            padding_side="left" if is_decoder else "right",
            truncation=cuts,
            max_length=longest if cuts else None,
            is_split_into_words=are_words,
            add_special_tokens=not are_chats,
            return_tensors="np",
            verbose=False,
        )
        tokens = {name: values.astype(np.int64) for name, values in encoded.items()}
        if "token_type_ids" not in inspect.signature(self.model.forward).parameters or self.task == "generation":
            tokens.pop("token_type_ids", None)
        if longest is not None and (length := tokens["input_ids"].shape[1]) > longest:
            raise DataError(f"A text has {length:,} tokens, and the model takes {longest:,}. Split the long texts.")
        if not tokens["attention_mask"].any(1).all():
            raise DataError("A text is empty, so the model has no token to start from. Leave the empty texts out.")
        if are_words and self.task == "tokens":
            tokens[WORD_STARTS] = np.stack([_word_starts(encoded.word_ids(n), words) for n, words in enumerate(rows)])
        return tokens

    @cached_property
    def tokenizer(self) -> Any:
        if (tokenizer := self.checkpoint.tokenizer()) is None:
            raise ModelError(f"{self.checkpoint.name!r} has no tokenizer. Save one beside it, or give preprocess=.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    @cached_property
    def _image_processor(self) -> Any:
        return self.checkpoint.image_processor()


def _word_starts(word_ids: Sequence[int | None], words: Sequence[str]) -> Any:
    starts = np.array(
        [word is not None and word != before for before, word in zip([None, *word_ids], word_ids, strict=False)]
    )
    if starts.sum() != len(words):
        lost = next(word for number, word in enumerate(words) if number not in word_ids)
        raise DataError(f"The tokenizer makes no token of the word {lost!r}, so it would get no tag. Leave it out.")
    return starts.astype(np.int64)
