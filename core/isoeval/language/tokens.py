"""Step 1: both sides make the same tokens of a text and of a chat, and end at the same tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from isoeval.base.errors import ModelError
from isoeval.base.text import counted
from isoeval.language.results import Finding
from isoeval.language.texts import Document
from isoeval.plugin_api import Messages, Tokenizer

_QUESTION = {"role": "user", "content": "What is the capital of Norway?"}
_CHATS: list[Messages] = [
    [_QUESTION],
    [{"role": "system", "content": "Answer briefly."}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "Oslo."}, {"role": "user", "content": "And of Peru?"}],
]
_SPECIAL_TOKENS = 256
_SHOWN = 4


def check_tokens(reference: Tokenizer, candidate: Tokenizer, text: Iterable[Document]) -> tuple[list[Finding], str]:
    """Return the first difference of each kind, and what was compared."""
    sides, found = (reference, candidate), {}
    starts = reference.encode(""), candidate.encode("")
    if starts[0] != starts[1]:
        added = [repr(side.decode(start)) if start else "nothing" for side, start in zip(sides, starts, strict=True)]
        found["BOS or EOS flag"] = f"the candidate adds {added[1]} to each text, and the reference {added[0]}"

    def note(place: str, tokens: list[list[int]]) -> None:
        # What a side adds to every text has been reported, and would hide the rest.
        bare = [own[1:] if own[:1] == start[:1] else own for own, start in zip(tokens, starts, strict=True)]
        if place not in found and tokens[0] != tokens[1] and (starts[0] == starts[1] or bare[0] != bare[1]):
            found[place] = _difference(sides, tokens)

    count, chats = 0, 0
    for document in (*_CHATS, None):
        for own in text if document is None else [document]:
            if isinstance(own, str):
                note("tokenizer", tokens := [side.encode(own) for side in sides])
                count += len(tokens[0])
            elif not isinstance(own, tuple) and (expected := _chat_tokens(reference, own, own is document)):
                chats += 1
                if isinstance(given := _candidates_chat(candidate, own), str):
                    found.setdefault("chat template", given)
                else:
                    note("chat template", [expected, given])
    special = list(dict.fromkeys([*reference.special_tokens, *candidate.special_tokens]))[:_SPECIAL_TOKENS]
    for token in special:
        note("special token", [side.encode(token) for side in sides])
    pairs = enumerate(zip(reference.pieces, candidate.pieces, strict=False))
    if others := [(token, *pair) for token, pair in pairs if pair[0] != pair[1] and None not in pair]:
        first = "the candidate has {2!r} at {0}, where the reference has {1!r}".format(*others[0])
        found["vocabulary"] = f"{first}; {counted(len(others), 'token')} in all"
    if cause := next(_other_ends(reference, candidate), None):
        found["end token"] = cause
    checked = f"{counted(count, 'token')} of text, {counted(chats, 'chat')}, {counted(len(special), 'special token')}"
    return [Finding("tokens", place, cause) for place, cause in found.items()], checked


def _question_last(chat: Messages) -> Messages:
    """Drop the answer that ends a chat: some engines continue it, where others close it."""
    return chat[:-1] if len(chat) > 1 and chat[-1]["role"] == "assistant" else chat


def _chat_tokens(tokenizer: Tokenizer, chat: Messages, is_ours: bool) -> list[int] | None:
    try:
        return tokenizer.encode_chat(_question_last(chat))
    except ModelError:
        if is_ours:  # Such as a template that has no system role.
            return None
        raise


def _candidates_chat(tokenizer: Tokenizer, chat: Messages) -> list[int] | str:
    """Return a chat's tokens, or why there are none."""
    try:
        return tokenizer.encode_chat(_question_last(chat)) or "the candidate has none, and the reference has one"
    except ModelError as error:
        return f"the candidate's refuses a chat that the reference's takes. {error}"


def _difference(sides: tuple[Tokenizer, Tokenizer], tokens: list[list[int]]) -> str:
    pairs = enumerate(zip(*tokens, strict=False))
    at = next((place for place, (one, other) in pairs if one != other), min(map(len, tokens)))
    shown = [
        f"{[side.decode([token]) for token in own[at : at + _SHOWN]]} {own[at : at + _SHOWN]}"
        if own[at:]
        else "no more"
        for side, own in zip(sides, tokens, strict=True)
    ]
    doubled = "; its BOS is doubled" if at == 1 and tokens[1][1:2] == tokens[1][:1] else ""
    return f"from token {at} on, the candidate has {shown[1]} where the reference has {shown[0]}{doubled}"


def _other_ends(reference: Tokenizer, candidate: Tokenizer) -> Iterator[str]:
    for role, own, other in (("candidate", candidate, reference), ("reference", reference, candidate)):
        for token in sorted(own.end_tokens):
            if other.stops_at(token) is False:
                yield f"the {role} ends at {own.decode([token])!r} ({token}), where the other goes on"
