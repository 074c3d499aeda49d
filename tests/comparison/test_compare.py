import tempfile
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest

import isoeval
from isoeval import DataError, Tolerance, compare, evaluate
from tests.support import classifier, samples

f32 = np.float32
LOGITS = np.random.default_rng(0).normal(size=(40, 10)).astype(f32) * 5
X, Y = samples()


def masked(logits, mask):
    return np.where(np.arange(10) < 7, logits, f32(mask))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def written(folder, index, shard_bytes=10**6, **fields):
    with isoeval.NpzWriter(folder, shard_bytes=shard_bytes, allow_gaps=True) as writer:
        writer.write(index, outputs=fields)
    return folder


NOISY = LOGITS + np.random.default_rng(1).normal(size=LOGITS.shape).astype(f32) * 5e-6

MUST_PASS = {
    "rounding noise": (LOGITS, NOISY),
    "after softmax": (softmax(LOGITS), softmax(NOISY)),
    "one logit centred on zero": (LOGITS[:, 0] - LOGITS[0, 0], NOISY[:, 0] - LOGITS[0, 0]),
    "stored as bf16": (LOGITS, (LOGITS * f32(1.02)).astype(ml_dtypes.bfloat16)),
    "1000 and 1000.01": (f32([1000]), f32([1000.01])),
    "a zero beside values near 1": (f32([1, 0.99, 0]), f32([1, 0.99, 1e-9])),
    "a zero beside values near 1000": (f32([1000, 999, 0]), f32([1000, 999, 1e-9])),
    "-inf in the same places": (masked(LOGITS, -np.inf), masked(NOISY, -np.inf)),
    "noise beside a mask": (masked(LOGITS, -1e9), masked(NOISY, -1e9)),
    "a mask in two dtypes": (masked(LOGITS, -1e9), masked(LOGITS, -1e9).astype(ml_dtypes.bfloat16)),
    "large values of both signs": (LOGITS * f32(1e5), NOISY * f32(1e5)),
    "large negative values": (-abs(LOGITS) * f32(1e3) - f32(1e4), -abs(NOISY) * f32(1e3) - f32(1e4)),
    "integers of two widths": (np.int32([1, 2]), np.int64([1, 2])),
    "uneven rows": ([f32([1]), f32([2, 3])], [f32([1]), f32([2, 3.000001])]),
    "text": (["a", "猫"], np.array(["a", "猫"])),
    "zeros": (f32([0]), f32([-0.0])),
}

MUST_FAIL = {
    "reversed": (f32([1, 2, 3]), f32([3, 2, 1])),
    "all NaN": (LOGITS, LOGITS * np.nan),
    "NaN in the same places": (f32([1, np.nan]), f32([1, np.nan])),
    "0.001 and 0.002": (f32([0.001]), f32([0.002])),
    "tiny values": (f32([1e-12]), f32([2e-12])),
    **{f"1% beside {mask}": (masked(LOGITS, mask), masked(LOGITS * f32(1.01), mask)) for mask in (-1e9, -1e4, -np.inf)},
    "small logits 1% off beside a mask": (masked(LOGITS / 1e4, -1e9), masked(LOGITS / 1e4 * f32(1.01), -1e9)),
    "negated beside a mask in two dtypes": (masked(LOGITS, -1e4), masked(-LOGITS, -1e4).astype(ml_dtypes.bfloat16)),
    "1% beside an added mask": (LOGITS + masked(LOGITS * 0, -1e4), LOGITS * f32(1.01) + masked(LOGITS * 0, -1e4)),
    "two masks": (masked(LOGITS, -1e9), masked(LOGITS, -1e4)),
    "infinities of two signs": (f32([np.inf]), f32([-np.inf])),
    "further apart than float32 holds": (f32([3e38]), f32([-3e38])),
    "an integer": ([10**6, 5], [10**6, 6]),
    "a huge integer": ([2**62], [2**62 + 1]),
    "an integer and a float": ([10**6], f32([10**6 + 1])),
    "a bool": ([True, False], [True, True]),
    "a string": (["a", "b"], ["a", "B"]),
    "a string and a number": (["1"], [1]),
    "an imaginary part": (np.complex64([1 + 1j]), np.complex64([1 - 1j])),
    "a shape that would broadcast": (np.ones((3, 1), f32), np.ones(3, f32)),
    "a missing sample": (LOGITS, LOGITS[:-1]),
    "no rows": (LOGITS[:0], LOGITS[:0]),
}


@pytest.mark.parametrize("case", MUST_PASS)
def test_must_pass(case):
    for one, other in (MUST_PASS[case], MUST_PASS[case][::-1]):
        result = isoeval.assert_same({"x": one}, {"x": other})
        assert result.passed is bool(result) is True


@pytest.mark.parametrize("case", MUST_FAIL)
def test_must_fail(case):
    for one, other in (MUST_FAIL[case], MUST_FAIL[case][::-1]):
        with pytest.raises(AssertionError, match="DIFFERENT"):
            isoeval.assert_same({"x": one}, {"x": other})


def test_order_and_shards_do_not_matter_and_one_wrong_row_is_named(tmp_path):
    rows = np.random.default_rng(0).normal(size=(50_000, 8)).astype(f32)
    order = np.random.default_rng(1).permutation(50_000)
    assert compare({"x": rows}, written(tmp_path / "a", order, 100_000, x=rows[order])).passed
    rows[31_337, 5] += 0.01
    result = compare({"x": rows}, tmp_path / "a")
    assert (result.passed, result.fields["x"].failing, result.fields["x"].worst) == (False, 1, (31_337,))
    assert "31337" in str(result)


def test_nan_on_both_sides_is_counted_and_can_be_allowed():
    values = f32([1, np.nan])
    assert "NaN: 1 in the reference, 1 in the candidate, 1 the same in both" in str(compare(values, values))
    assert compare(values, values, equal_nan=True).passed
    assert not compare(values, values[::-1], equal_nan=True).passed


def test_bfloat16_cast_up_fails_with_a_hint_that_works():
    cast_up = LOGITS.astype(ml_dtypes.bfloat16).astype(f32)
    assert 'tolerance="bfloat16"' in str(compare(LOGITS, cast_up))
    assert not compare(LOGITS, cast_up).passed
    assert compare(LOGITS, cast_up, tolerance="bfloat16").passed
    assert "bfloat16" not in str(compare(LOGITS, LOGITS * f32(1.01)))


def test_other_padding_fails_with_a_hint_to_trim():
    result = compare(LOGITS, np.pad(LOGITS, [(0, 0), (0, 3)]))
    assert not result.passed
    assert "trim" in str(result)


def test_tolerances_as_a_number_a_rule_and_by_field():
    one, other = {"a": f32([100]), "b": f32([1]), "n": [5]}, {"a": f32([101]), "b": f32([1]), "n": [5]}
    assert compare(one, other, tolerance=0.011).passed
    assert not compare(one, {**other, "n": [6]}, tolerance=0.5).passed
    assert compare(one, other, tolerance={"a": Tolerance(atol=0.5, rtol=0.006)}).passed
    assert not compare(one, other, tolerance={"a": Tolerance(atol=0.5, rtol=0.004), "b": 1}).passed
    for bad in (-1, np.nan, np.inf, "half", {"c": 1}):
        with pytest.raises(DataError):
            compare(one, other, tolerance=bad)


def test_fields_pair_by_name_and_lone_or_unnamed_ones_by_position():
    a, b = LOGITS, -LOGITS
    assert compare({"p": a, "q": b}, {"q": b, "p": a}).passed
    assert compare({"logits": a}, {"scores": a}).passed
    assert compare({"p": a, "q": b}, evaluate(lambda x: (x, -x), a)).passed
    assert "no field in common" in str(compare({"p": a, "q": b}, {"r": a, "s": b}))
    assert "only the reference has 'q'" in str(compare({"p": a, "q": b}, {"p": a}))
    assert not compare({"p": a, "q": b}, {"p": a, "s": b}).passed
    assert compare({"p": a, "q": b}, {"p": a, "s": b}, fields={"q": "s"}).passed
    assert compare({"p": a, "q": b}, {"p": a}, fields={"q": None}).passed
    assert compare({"p": a, "q": b}, {"p": a, "q": a}, fields=["p"]).passed
    assert not compare({"p": a}, {"p": a}, fields=[]).passed


def test_an_accumulators_result_compares_with_a_run():
    accumulator = isoeval.ResultsAccumulator()
    accumulator.update(range(22, -1, -1), preds=X[::-1], target=Y[::-1])
    assert len(isoeval.assert_same(accumulator.accumulate(), evaluate(lambda x: x, (X, Y[:, None] * 1.0))).fields) == 2


def test_an_incomplete_run_fails(tmp_path):
    with isoeval.NpzWriter(tmp_path) as writer:
        writer.write(outputs={"x": X})
        writer.flush()
        result = compare(tmp_path, tmp_path)
    assert not result.passed
    assert "incomplete" in str(result)


def test_different_inputs_are_the_stated_cause_even_if_the_outputs_agree():
    changed = X.copy()
    changed[4, 0] += 1
    runs = [evaluate(lambda x: x[:, 1:], data) for data in (X, changed)]
    assert not compare(*runs).passed
    assert "different inputs in 1 sample: 4" in str(compare(*runs))
    assert compare(*runs, check_inputs=False).passed


def test_padding_in_ready_made_batches_is_not_taken_for_different_inputs():
    runs = [evaluate(lambda x: x.sum(1), [np.pad(X, [(0, 0), (0, width)])]) for width in (0, 3)]
    assert isoeval.assert_same(*runs).inputs == "not checked"
    assert compare(runs[0], evaluate(lambda x: x.sum(1), [X[:, ::-1]])).inputs == "different"


@pytest.mark.frameworks
def test_text_against_its_tokens_is_not_taken_for_different_inputs():
    import torch

    texts = torch.utils.data.DataLoader(["ab", "cd"], 2, collate_fn=lambda b: np.array([list(t.encode()) for t in b]))
    tokens = torch.utils.data.DataLoader([[97, 98], [99, 100]], 2, collate_fn=np.array)
    assert isoeval.assert_same(evaluate(lambda x: x, texts), evaluate(lambda x: x, tokens)).inputs == "not checked"


def test_different_labels_fail_and_absent_ones_are_noted():
    run = evaluate(lambda x: x, (X, Y))
    assert not compare(run, evaluate(lambda x: x, (X, Y[::-1]))).passed
    assert "only the reference has 'labels/labels'" in str(isoeval.assert_same(run, evaluate(lambda x: x, X)))


@pytest.mark.frameworks
def test_models_are_evaluated_on_the_data_even_an_iterator():
    assert isoeval.assert_same(classifier("torch"), classifier("paddle"), data=iter([X[:9], X[9:]])).samples == 23
    with pytest.raises(DataError, match="data="):
        compare(classifier("torch"), X)


def test_a_name_cannot_drive_the_terminal():
    assert "\\x1b[2J" in str(compare({"\x1b[2J": X}, {"\x1b[2J": X}))


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_verdict_does_not_depend_on_where_the_shards_are_cut(tmp_path, shuffled):
    random = np.random.default_rng(0)
    rows = random.standard_normal((500, 10), "float32")
    broken = rows.copy()
    broken[[0, 170, 499]] += [[1], [2], [3]]
    order = random.permutation(500) if shuffled else np.arange(500)
    for name, values, index, size in (("a", rows, np.arange(500), 4000), ("b", broken, order, 2500)):
        with isoeval.NpzWriter(tmp_path / name, shard_bytes=size, sync=False) as writer:
            writer.write(index=index, outputs={"output": values[index]})
    (field,) = isoeval.compare(tmp_path / "a", tmp_path / "b").fields.values()
    assert (field.failing, field.worst) == (3, (499, 170, 0))
    assert field.max_abs_error == pytest.approx(3)


def test_two_models_see_the_same_batches_of_a_generator_that_refills_one_buffer():
    def batches():
        buffer = np.zeros((4, 2), "float32")
        for number in range(3):
            buffer[:] = number
            yield buffer

    assert isoeval.compare(lambda x: x, lambda x: x, data=batches()).passed


def test_a_limit_cuts_a_stored_side_too():
    x = np.arange(20.0)[:, None]
    result = isoeval.compare(isoeval.evaluate(lambda x: x, x), lambda x: np.minimum(x, 4), data=x, limit=5)
    assert (result.passed, result.samples) == (True, 5)
    data = {"x": x, "index": np.arange(20)[::-1]}
    assert isoeval.compare(isoeval.evaluate(lambda x: x, data), lambda x: x, data=data, limit=4).passed


@pytest.mark.frameworks
def test_a_paddle_model_is_a_side():
    import paddle

    net = paddle.nn.Linear(2, 3)
    assert isoeval.compare(paddle.Model(net), net, data=np.ones((4, 2), "float32")).passed


@pytest.mark.parametrize("place", [0, 150_000, -1])
@pytest.mark.parametrize("value", [3.0, np.nan])
def test_one_value_anywhere_in_a_very_large_row_is_found(place, value):
    reference = np.full((2, 3, 100_000), 2, "float32")
    candidate = reference.copy()
    candidate[1].flat[place] = value
    (field,) = compare(reference, candidate).fields.values()
    assert (field.worst, field.worst_errors) == ((1,), (0.5 if value == 3 else np.inf,))


@pytest.mark.parametrize(("room", "has_files"), [(2**30, False), (2**26 + 2**20, True)])
def test_the_outputs_of_models_go_to_disk_only_past_a_limit(tmp_path, monkeypatch, room, has_files):
    monkeypatch.setattr(import_module("isoeval.comparison.compare"), "IN_MEMORY_BYTES", room)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files, made, make = [], [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: made.append(options) or make(**options))

    def wide(x):
        return np.repeat(x, 2**18, 1)

    def port(x):
        files.extend(made)
        return wide(x + ((x == 3) | (x == 70)))

    (field,) = compare(wide, port, data=np.arange(80, dtype=f32)[:, None], batch_size=8).fields.values()
    assert (sorted(field.worst), bool(files), list(tmp_path.iterdir())) == ([3, 70], has_files, [])
