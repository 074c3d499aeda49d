from collections import namedtuple

import numpy as np
import pytest

import isoeval
from isoeval import ModelError, evaluate
from tests.support import classifier, classifier_logits, run_python, samples

X, Y = samples()


def test_each_submodules_mode_is_restored_also_after_an_error(framework):
    net = classifier(framework)
    net[2].eval()

    def failing():
        yield X
        raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        evaluate(net, failing())
    assert [layer.training for layer in (net, *net.children())] == [True, True, True, False, True]


def test_a_model_that_works_in_place_does_not_change_the_data(backend):
    def doubling(x):
        x[:] = x * 2
        return x

    data = isoeval.convert(X.copy(), backend)
    np.testing.assert_array_equal(evaluate(doubling, data, backend=backend).read("output"), X * 2)
    np.testing.assert_array_equal(isoeval.convert(data, "numpy"), X)


@pytest.mark.frameworks
def test_what_a_module_makes_during_evaluation_can_be_trained():
    import torch

    net = torch.nn.LazyLinear(3)
    evaluate(net, X)
    net(torch.tensor(X)).sum().backward()
    np.testing.assert_allclose(net.weight.grad[0], X.sum(0), rtol=1e-4)


def test_a_list_of_rows_as_wide_as_the_batch_is_not_transposed():
    rows = np.arange(3200).reshape(100, 32)
    np.testing.assert_array_equal(evaluate(lambda x: list(x), rows).read("output"), rows)


def test_float64_data_is_cast_with_one_warning(framework):
    with pytest.warns(isoeval.IsoevalWarning, match="float64 inputs were cast to float32") as caught:
        run = evaluate(classifier(framework), X.astype("float64"), batch_size=4)
    assert sum(warning.category is isoeval.IsoevalWarning for warning in caught) == 1
    assert run.provenance["casts"] == {"float64": "float32"}
    assert isoeval.compare(run, evaluate(classifier_logits, X)).inputs == "same"


@pytest.mark.parametrize("batch_size", [1, 2, 23])
@pytest.mark.parametrize(
    ("model", "options", "names"),
    [
        (lambda x: (x, -x), {}, ["output_0", "output_1"]),
        (lambda x: [x, -x], {}, ["output_0", "output_1"]),
        (lambda x: [x], {}, ["output"]),
        (lambda x: {"a": x, "none": None, "b": {"c": (x, x)}}, {}, ["a", "b.c.0", "b.c.1"]),
        (lambda x: namedtuple("Out", "p q")(x, x), {}, ["p", "q"]),
        (lambda x: [{"box": row} for row in x], {}, ["box"]),
        (lambda x: {"loss": x.sum(), "logits": x}, {"outputs": "logits"}, ["logits"]),
        (lambda x: (x, -x), {"outputs": ["p", "q"]}, ["p", "q"]),
        (lambda x: (-x, x), {"outputs": {"second": 1}}, ["second"]),
    ],
)
def test_outputs_get_names(model, options, names, batch_size):
    run = evaluate(model, X, batch_size=batch_size, **options)
    assert list(run.fields) == [f"outputs/{name}" for name in names]
    np.testing.assert_array_equal(run.read(names[0]), X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.mean(), "no batch axis"),
        (lambda x: x.mean(0), "no batch axis"),
        (lambda x: {"state": x[None], "logits": x}, "batch_axis={'state': 1}.*outputs="),
        (lambda x: [{"score": row, **({"mask": row} if place else {})} for place, row in enumerate(x)], "mask.*None"),
        (lambda x: None, "no output"),
        (lambda x: object(), "cannot be stored"),
    ],
)
def test_an_output_that_cannot_be_stored_leaves_no_folder(model, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        evaluate(model, X, out=tmp_path / "runs" / "one")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.frameworks
def test_postprocess_trims_padding():
    import torch

    data = {"x": X, "length": Y + 1}

    def trim(outputs, batch):
        return [row[:length] for row, length in zip(outputs, batch["length"], strict=True)]

    run = evaluate(torch.nn.Identity(), data, inputs="x", postprocess=trim, batch_size=2)
    assert [row.tolist() for row in run.read("output")] == [x[: y + 1].tolist() for x, y in zip(X, Y, strict=True)]


def test_a_failure_keeps_the_rows_so_far(tmp_path):
    with pytest.raises(ZeroDivisionError):
        evaluate(lambda x: x * (1 // (len(x) - 3) + 1), X, batch_size=10, out=tmp_path)
    run = isoeval.open_run(tmp_path)
    assert (run.complete, len(run)) == (False, 20)


def test_a_writer_of_the_users_gets_every_batch_and_stays_open(tmp_path):
    with isoeval.NpzWriter(tmp_path) as writer:
        run = evaluate(lambda x: x, (X, Y), writer=writer, batch_size=5)
        assert (isoeval.open_run(tmp_path).complete, len(isoeval.open_run(tmp_path))) == (False, 23)
    assert isoeval.compare(run, tmp_path).passed


@pytest.mark.frameworks
def test_a_folder_records_where_the_run_came_from(tmp_path):
    import torch

    for name in ("torch", "paddle"):
        evaluate(classifier(name), (X, Y), out=tmp_path / name, metrics={"nan": lambda y, p: np.nan})
    one, other = (isoeval.open_run(tmp_path / name) for name in ("torch", "paddle"))
    assert one.provenance["versions"]["torch"] == torch.__version__
    assert (other.provenance["backend"], other.provenance["device"]) == ("paddle", "cpu")
    assert one.provenance["weights"] == other.provenance["weights"] is not None
    assert np.isnan(one.metrics["nan"])


def test_memory_does_not_grow_with_the_outputs_in_evaluate_or_compare(tmp_path):
    code = """
        import sys, numpy as np, isoeval
        model = lambda x: np.repeat(x[:, None], 250_000, axis=1)
        run = isoeval.evaluate(model, np.arange(600, dtype="float32"), out=sys.argv[1], batch_size=4)
        assert isoeval.compare(run, sys.argv[1]).passed
        print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
    """
    assert int(run_python(code, tmp_path).stdout) < 250_000  # In KiB; the outputs take 600 MB.


def test_what_cannot_be_stored_is_left_out_with_one_warning_if_other_outputs_remain():
    def model(x):
        return {"loss": x.mean(), "logits": x, "cache": object()}

    with pytest.warns(isoeval.IsoevalWarning, match="'loss' is one number.*'cache' is a object") as caught:
        run = evaluate(model, X, batch_size=4)
    assert (list(run.fields), len(caught)) == (["outputs/logits"], 1)
    with pytest.raises(ModelError, match="'loss'"):
        evaluate(model, X, outputs=["loss", "logits"])


@pytest.mark.frameworks
def test_a_stock_causal_language_model_evaluates_and_takes_named_inputs_by_keyword():
    import torch
    import transformers

    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)).eval()
    with pytest.warns(isoeval.IsoevalWarning, match="DynamicCache"):
        assert list(evaluate(net, {"input_ids": torch.ones(3, 4, dtype=torch.long)}).fields) == ["outputs/logits"]
    vectors = torch.tensor(X[:, None])
    expected = net(inputs_embeds=vectors).logits.detach()
    for data, inputs in [({"e": vectors}, {"inputs_embeds": "e"}), ({"inputs_embeds": vectors}, None)]:
        isoeval.assert_same(expected, evaluate(net, data, inputs=inputs, outputs="logits"))
    for model in (net, lambda x: x):
        with pytest.raises(isoeval.DataError, match=r"does not fit the model.*'embeds'"):
            evaluate(model, {"e": vectors}, inputs={"embeds": "e"})


@pytest.mark.parametrize("url", ["memory://bucket/run", "https://example.org/run"])
def test_a_url_never_becomes_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for write in (lambda: evaluate(lambda x: x, X, out=url), lambda: isoeval.NpzWriter(url)):
        with pytest.raises(isoeval.RunError, match="URL"):
            write()
    assert list(tmp_path.iterdir()) == []


def test_many_quick_batches_keep_their_rows_and_those_before_a_refused_one(tmp_path):
    buffer, labels = np.zeros((2, 3)), np.arange(400) % 3

    def refilling(x):
        buffer[:] = np.eye(3)[x % 3]
        return {"logits": buffer, "ragged": np.ones((2, x[0] % 5)), "text": list(map(str, x))}

    run = evaluate(refilling, (np.arange(400), labels), batch_size=2, metrics="accuracy")
    assert (run.metrics, run.read("text")) == ({"accuracy": 1}, list(map(str, range(400))))
    assert [len(row) for row in run.read("ragged")] == [n // 2 * 2 % 5 for n in range(400)]
    labels[301] = 7
    with pytest.raises(isoeval.MetricError):
        evaluate(refilling, (np.arange(400), labels), batch_size=2, metrics="accuracy", out=tmp_path)
    assert isoeval.open_run(tmp_path).index.tolist() == list(range(300))
