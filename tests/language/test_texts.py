import gzip
import json

import pytest
import torch

from isoeval import DataError
from isoeval.language.sides import open_side
from isoeval.language.texts import Text, windows_of

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("source", "documents"),
    [
        ("One text.", ["One text."]),
        (["One.", " ", "Two."], ["One.", "Two."]),
        (CHAT, [CHAT]),
        ([{"prompt": "One."}, {"messages": CHAT}, CHAT], ["One.", CHAT, CHAT]),
        ([3, 4], [(3, 4)]),
        (
            {"input_ids": torch.tensor([[3, 4, 0], [5, 6, 7]]), "attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])},
            [(3, 4), (5, 6, 7)],
        ),
    ],
)
def test_the_forms_of_a_text(source, documents):
    assert list(Text(source)) == documents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text("Café.\nTwo.\n", encoding, newline=newline)
    lines = [json.dumps(row, ensure_ascii=False) for row in ({"text": "Café."}, {"messages": CHAT}, "Two.")]
    (tmp_path / "a.jsonl").write_text("\n".join(lines) + "\n\n", encoding, newline=newline)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((tmp_path / "a.txt").read_bytes()))
    assert list(Text(tmp_path / "a.txt")) == list(Text(str(tmp_path / "a.txt.gz"))) == ["Café.\nTwo.\n"]
    assert list(Text(tmp_path / "a.jsonl")) == ["Café.", CHAT, "Two."]


def test_a_long_file_comes_in_pieces_and_loses_nothing(tmp_path):
    (tmp_path / "a.txt").write_text(text := "some words " * 30_000)
    pieces = list(Text(tmp_path / "a.txt"))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 65_536


@pytest.mark.parametrize(
    ("source", "message"),
    [("missing.txt", "is no file"), ("", "is empty"), ([], "is empty"), ([{"q": "One."}], "Entry 1"), (3.5, "a float")],
)
def test_what_is_no_text_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        Text(source)


def test_each_window_starts_with_the_bos_and_no_token_is_lost(tiny):
    tokenizer, text = open_side(tiny(), "model", None).tokenizer, "The tide turns at six, and again at midnight."
    windows = list(windows_of([text], tokenizer, 8))
    assert {window[0] for window in windows} == {3}
    assert len(windows) > 1
    assert [3, *(token for window in windows for token in window[1:])] == tokenizer.encode(text)
