from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import isoeval
from isoeval import DataError, evaluate
from tests.support import classifier, classifier_logits, samples

X, Y = samples()


def io_of(framework):
    return import_module("torch.utils.data" if framework == "torch" else "paddle.io")


def dataset(framework, sample=lambda i: (X[i], Y[i]), size=23):
    members = {"__len__": lambda self: size, "__getitem__": lambda self, i: sample(i)}
    return type("Samples", (io_of(framework).Dataset,), members)()


def stream(framework):
    members = {"__iter__": lambda self: zip(X, Y, strict=True)}
    return type("Stream", (io_of(framework).IterableDataset,), members)()


def loader(framework, data=None, sampler=None, **options):
    import paddle

    data = dataset(framework) if data is None else data
    if sampler is not None:
        batches = paddle.io.BatchSampler(sampler=sampler, batch_size=4)
        options = {"sampler": sampler, "batch_size": 4} if framework == "torch" else {"batch_sampler": batches}
    return io_of(framework).DataLoader(data, **options)


def sharded(framework):
    import paddle
    import torch

    if framework == "torch":
        return loader("torch", sampler=torch.utils.data.DistributedSampler(dataset("torch"), 2, 1))
    return loader("paddle", batch_sampler=paddle.io.DistributedBatchSampler(dataset("paddle"), 4, 2, 1))


def saved(folder, save):
    save(folder / "数据 1.npz", image=X, label=Y)
    return folder / "数据 1.npz"


def in_a_file(folder):
    (folder / "data.py").write_text("from tests.support import samples\n")
    return f"{folder}/data.py:samples"


def stack(pairs):
    return {"x": np.stack([x for x, _ in pairs]), "target": np.array([y for _, y in pairs])}


KINDS = {
    "dict": lambda f, tmp: {"image": X, "y": Y},
    "dict of tensors": lambda f, tmp: isoeval.convert({"image": X, "labels": Y}, f),
    "pair": lambda f, tmp: (X, Y.tolist()),
    "npz": lambda f, tmp: saved(tmp, np.savez),
    "compressed npz": lambda f, tmp: str(saved(tmp, np.savez_compressed)),
    "open npz": lambda f, tmp: np.load(saved(tmp, np.savez)),
    "file.py": lambda f, tmp: in_a_file(tmp),
    "dataset": lambda f, tmp: dataset(f),
    "dataset of dicts": lambda f, tmp: dataset(f, lambda i: {"x": isoeval.convert(X[i], f), "label": int(Y[i])}),
    "list of samples": lambda f, tmp: list(zip(X, Y, strict=True)),
    "list of samples with labels of shape (1,)": lambda f, tmp: list(zip(X, Y[:, None], strict=True)),
    "pandas columns": lambda f, tmp: (pd.DataFrame(X), pd.Series(Y)),
    "shuffled loader": lambda f, tmp: loader(f, batch_size=5, shuffle=True, drop_last=True),
    "loader with workers": lambda f, tmp: loader(f, batch_size=5, num_workers=2),
    "collating loader": lambda f, tmp: loader(f, batch_size=5, collate_fn=stack, num_workers=1),
    "sharded loader": lambda f, tmp: sharded(f),
    "stream of samples": lambda f, tmp: stream(f),
    "loader of a stream": lambda f, tmp: loader(f, stream(f), batch_size=5),
    "list of batches": lambda f, tmp: [(X[:2], Y[:2]), (X[2:2], Y[2:2]), (X[2:], Y[2:])],
    "tuple of batches": lambda f, tmp: ({"x": X[:9], "y": Y[:9]}, {"x": X[9:], "y": Y[9:]}),
    "indexed batches": lambda f, tmp: ({"index": i, "x": X[i], "y": Y[i]} for i in (np.arange(9, 23), np.arange(11))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_rows(framework, kind, tmp_path):
    run = evaluate(classifier(framework), KINDS[kind](framework, tmp_path), metrics=["accuracy"])
    assert run.index.tolist() == list(range(23))
    np.testing.assert_allclose(run.read("outputs/output"), classifier_logits(X), atol=1e-5)
    assert run.metrics == {"accuracy": np.mean(classifier_logits(X).argmax(1) == Y)}
    assert isoeval.compare(run, evaluate(classifier_logits, (X, Y))).inputs == "same"


@pytest.mark.frameworks
def test_one_array_a_npy_file_and_a_data_frame(tmp_path):
    import torch

    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    for data in (X, tmp_path / "x.npy", torch.tensor(X).split(10)):
        np.testing.assert_array_equal(evaluate(lambda x: x, data).read("output"), X)
    frame = pd.DataFrame({"text": ["a", "bcd"], "label": [1, 3]})
    assert evaluate(lambda texts: [len(text) for text in texts], frame, metrics="accuracy").metrics == {"accuracy": 1}


def test_a_sampler_that_picks_a_subset_is_honoured(framework):
    run = evaluate(lambda x: x, loader(framework, sampler=io_of(framework).SubsetRandomSampler([20, 3, 8])))
    assert run.index.tolist() == [3, 8, 20]
    np.testing.assert_array_equal(run.read("output"), X[[3, 8, 20]])


def test_a_sampler_that_draws_by_chance_is_refused(framework):
    with pytest.raises(DataError, match="other samples each time"):
        evaluate(lambda x: x, loader(framework, sampler=io_of(framework).WeightedRandomSampler(np.ones(23), 23)))


@pytest.mark.frameworks
def test_a_loader_does_not_draw_from_the_users_random_numbers():
    import torch

    state = torch.get_rng_state()
    evaluate(lambda x: x, loader("torch", shuffle=True))
    assert torch.equal(torch.get_rng_state(), state)


def test_several_inputs_go_by_keyword_from_a_dict_and_by_position_from_a_tuple(framework):
    triples = dataset(framework, lambda i: (X[i], 2 * X[i], Y[i]))
    nested = dataset(framework, lambda i: ((X[i], 2 * X[i]), Y[i]))
    for data in (
        {"b": 2 * X, "a": X, "y": Y},
        ((X, 2 * X), Y),
        ({"b": 2 * X, "a": X}, Y),
        triples,
        loader(framework, nested, batch_size=2),
    ):
        run = evaluate(lambda a, b: a - b, data)
        np.testing.assert_array_equal(run.read("output"), -X)
        assert [run.read(name).tolist() for name in run.fields if name.startswith("labels/")] == [Y.tolist()]


def test_columns_can_be_named_and_kept():
    data = {"pixels": X, "mask": X > 0, "digit": Y, "file": [f"{i}.png" for i in range(23)]}
    run = evaluate(lambda pixels, mask=True: pixels * mask, data, labels="digit", keep=["file", "mask"])
    assert list(run.fields) == ["outputs/output", "labels/digit", "keep/file", "keep/mask"]
    np.testing.assert_array_equal(run.read("output"), X * (X > 0))
    assert run.read("file") == data["file"]
    renamed = evaluate(lambda a, b: a * b, data, inputs={"b": "mask", "a": "pixels"})
    np.testing.assert_array_equal(renamed.read("output"), X * (X > 0))
    assert list(evaluate(lambda x, y: x + y, {"x": Y, "y": Y}, labels=False).fields) == ["outputs/output"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X, "y": Y[:5]}, "'x' has 23 rows, 'y' has 5 rows"),
        ({"x": X, "y": Y, "label": Y}, "'label' and 'y'"),
        ({"x": X, "extra": X}, "does not fit the model"),
        ({"labels": Y}, "no inputs"),
        ({"x": np.float32(1)}, "no batch axis"),
        ((X, X[:, 0], Y), "not a pair"),
        (X[:0], "empty"),
        ([], "empty"),
        ({}, "empty"),
        (7, "not data"),
        ([{"index": [0, 2], "x": X[:2]}], "missing: 1"),
        ([{"index": [0], "x": X[:1]}, {"x": X[:1]}], "every time"),
        ([{"index": [0, 0], "x": X[:2], "y": [1, 2]}], "Index 0"),
        ([(X[:2], Y[:3])], "'labels/labels' has 3 rows"),
    ],
    ids=range(14),
)
def test_bad_data_says_what_is_wrong(data, message):
    with pytest.raises(isoeval.IsoevalError, match=message):
        evaluate(lambda x: x, data)


def test_doubtful_data_is_refused():
    with pytest.raises(DataError, match="batch_size=8 has no effect"):
        evaluate(lambda x: x, list(X), batch_size=8)
    with pytest.raises(DataError, match="Index 0 came twice with different inputs"):
        evaluate(lambda x: x, {"x": X[:4], "index": [0, 1, 0, 1]})


@pytest.mark.frameworks
def test_samples_of_different_shapes_ask_for_a_collate_function():
    with pytest.raises(DataError, match="collate function"):
        evaluate(classifier("torch"), dataset("torch", lambda i: (np.ones(i, "float32"), 0)))


def test_a_part_that_is_chosen_by_position_may_be_a_dict_of_arguments_or_one_argument():
    data = [({"ids": X, "mask": X * 2}, Y, ["text"] * len(X))]
    for model in (lambda ids, mask: ids + mask, lambda tokens: tokens["ids"] + tokens["mask"]):
        np.testing.assert_array_equal(evaluate(model, data, inputs=[0], labels=1, keep=[2]).read("output"), X * 3)


def test_a_failing_comparison_says_that_it_has_not_seen_what_collating_does(framework):
    def run(scale, **options):
        def collate(rows):
            return {"ids": np.stack([r["raw"] for r in rows]) * scale, "label": np.stack([r["label"] for r in rows])}

        samples = dataset(framework, lambda i: {"raw": X[i], "label": Y[i]})
        loader = io_of(framework).DataLoader(samples, batch_size=8, collate_fn=collate)
        return evaluate(lambda ids: ids, loader, **options)

    same, other = isoeval.compare(run(1), run(1, inputs="ids")), isoeval.compare(run(1), run(2))
    assert (same.passed, same.inputs, same.notes) == (True, "same", ())
    assert "compared before collating" in str(other)
