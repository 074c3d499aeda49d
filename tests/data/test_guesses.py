"""Data that can be read two ways goes by what its type or the model states, or is said aloud."""

import numpy as np
import pytest

import isoeval
from isoeval import DataError, evaluate
from tests.support import samples

X, Y = samples(24)
SENTENCES = [{"tokens": ["w"] * (3 + i % 5), "labels": [i % 2] * (3 + i % 5)} for i in range(20)]


def same(x):
    return x


def test_two_like_arrays_are_a_pair_or_batches_as_stated():
    with pytest.raises(DataError, match=r"two batches.*labels=1"):
        evaluate(same, (X, -X))
    assert len(evaluate(same, tuple(np.split(X, 2)), labels=False)) == 24
    assert len(evaluate(same, tuple(np.split(X, 2)), labels=1)) == 12
    assert evaluate(same, (X, X + 1), metrics="mae").metrics == {"mae": pytest.approx(1)}


def test_the_second_of_a_pair_is_an_input_if_the_model_requires_it():
    mask = (X > 0).astype("float32")
    np.testing.assert_array_equal(evaluate(lambda ids, mask: ids * mask, (X, mask)).read("output"), X * mask)
    with pytest.raises(DataError, match="or the model's 'mask'"):
        evaluate(lambda ids, mask=1: ids * mask, [(X, mask)])


@pytest.mark.parametrize("items", [list(X), SENTENCES, list(np.ones((2, 3, 8, 8)))])
def test_items_that_could_be_samples_are_refused_unless_said_to_be_batches(items):
    with pytest.raises(DataError, match=r"one sample, or a batch.*batch_axis=0"):
        evaluate(same, items)
    rows = [item["tokens"] if isinstance(item, dict) else item for item in items]
    assert len(evaluate(same, items, batch_axis=0)) == sum(map(len, rows))


@pytest.mark.frameworks
def test_a_hugging_face_stream_yields_samples():
    import datasets

    data = datasets.Dataset.from_list(SENTENCES).to_iterable_dataset()
    run = evaluate(lambda tokens: [len(row) for row in tokens], data, keep="tokens", batch_size=8)
    assert run.read("output").tolist() == [len(row["tokens"]) for row in SENTENCES]
    assert run.read("tokens") == [row["tokens"] for row in SENTENCES]
    assert len(evaluate(lambda tokens: [len(row) for row in tokens], data, limit=3)) == 3


def test_a_generator_of_samples_may_refill_one_buffer():
    def refilling():
        buffer = np.zeros(4, "float32")
        for x, y in zip(X, Y, strict=True):
            buffer[:] = x
            yield buffer, int(y)

    np.testing.assert_array_equal(evaluate(same, refilling()).read("output"), X)


def test_a_limit_takes_the_first_samples_of_any_source():
    batches = [(X[:5], Y[:5]), (X[5:], Y[5:]), "never read"]
    for data in ((X, Y), list(zip(X, Y, strict=True)), zip(X, Y, strict=True), iter(batches)):
        np.testing.assert_array_equal(evaluate(same, data, limit=7, batch_size=None).read("output"), X[:7])
    assert len(evaluate(same, X, limit=99)) == 24
    with pytest.raises(DataError, match="limit"):
        evaluate(same, X, limit=0)


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_blank_texts_and_lists_of_texts_are_stored(format, tmp_path):
    references = [["a", "ü"], [], ["c\0", "", '"']]
    data = {"x": X[:3], "labels": references, "source": ["web", None, float("nan")]}
    evaluate(same, data, keep="source", out=tmp_path, format=format, batch_size=1)
    run = isoeval.open_run(tmp_path)
    assert (run.read("labels"), run.read("source")) == (references, ["web", "", ""])
    assert run.to_pandas()["labels/labels"].tolist() == references
    assert isoeval.compare(run, evaluate(same, data, keep="source")).passed
    assert not isoeval.compare(run, evaluate(same, {**data, "labels": [["a", "b"], [], []]}, keep="source")).passed


def test_a_mapped_file_that_is_saved_again_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", X)

    def saving(outputs, batch):
        np.save(tmp_path / "x.npy", np.concatenate([-X, X]))
        return outputs

    with pytest.raises(DataError, match=r"x\.npy' was changed during the run"):
        evaluate(same, tmp_path / "x.npy", batch_size=12, postprocess=saving)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("where", ["name", "values"])
def test_a_damaged_member_is_named(save, where, tmp_path):
    save(tmp_path / "d.npz", x=X, mask=-X)
    raw = bytearray((tmp_path / "d.npz").read_bytes())
    raw[raw.rindex(b"mask.npy") + 6 if where == "name" else raw.index(b"mask.npy") + 300] ^= 1
    (tmp_path / "d.npz").write_bytes(raw)
    with pytest.raises(DataError, match="mask"):
        evaluate(lambda x, mask=1: x * mask, tmp_path / "d.npz")


@pytest.mark.frameworks
def test_hugging_face_data_gives_what_its_own_samples_and_batches_hold():
    import datasets

    stream = datasets.Dataset.from_dict({"x": X, "label": Y}).to_iterable_dataset()
    for batched in (stream.batch(6).with_format("torch"), stream.with_format("numpy").batch(6)):
        np.testing.assert_array_equal(evaluate(same, batched).read("output"), X)
    narrow = datasets.Dataset.from_dict({"a": np.uint8([[1, 200]]), "b": [{"k": 3}], "label": np.int32([1])})
    run = evaluate(lambda a, b: a - 128 + b["k"], narrow)
    assert (run.read("output").tolist(), run.fields["labels/label"].dtype) == ([[-124, 75]], "int64")


def test_texts_with_their_classes_are_samples():
    pairs = [("a", "no"), ("bb", "yes"), ("c", "no")]
    assert evaluate(lambda texts: [len(t) - 1 for t in texts], pairs, classes="no,yes", metrics="accuracy").metrics == {
        "accuracy": 1
    }
    with pytest.raises(DataError, match="one sample, or a batch"):
        evaluate(same, pairs)
