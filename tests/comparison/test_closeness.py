"""No large value hides an error, and nothing is left out in silence."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isoeval
from isoeval import Tolerance, compare


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def with_offset():
    logits = normal(300, 10) * 0.6 - 100
    return logits, np.roll(logits, 1, 1).astype(ml_dtypes.bfloat16)


def with_huge_sample():
    logits = normal(300, 10)
    logits[0] *= 1e5
    return logits, np.concatenate([logits[:1], logits[1:] * np.float32(1.01)])


def with_outlier_channel():
    hidden = normal(40, 6, 32)
    hidden[..., 3] += 3000
    wrong = hidden.copy()
    wrong[..., 7] += 0.02
    return hidden, wrong


def with_boxes(column, change):
    random = np.random.default_rng(0)
    parts = random.uniform(0, 640, (50, 20, 4)), random.random((50, 20, 1)), random.integers(70, size=(50, 20, 1))
    rows = np.concatenate(parts, -1).astype("float32")
    wrong = rows.copy()
    wrong[..., column] += change
    return rows, wrong.astype("float16")


def with_softmax_tail():
    logits = normal(100, 500)
    logits[:, 0] = 18
    return softmax(logits), softmax(np.concatenate([logits[:, :1], logits[:, :0:-1]], 1))


@pytest.mark.parametrize(
    "pair",
    [
        with_offset(),
        with_huge_sample(),
        with_outlier_channel(),
        with_boxes(4, 0.1),
        with_boxes(5, 1),
        with_softmax_tail(),
    ],
    ids=["offset", "sample", "channel", "scores", "classes", "tail"],
)
def test_a_large_value_hides_no_error_and_its_rounding_is_none(pair):
    reference, wrong = pair
    assert not compare(reference, wrong)
    jitter = 1 + 3e-7 * normal(*reference.shape, seed=1)
    isoeval.assert_same(reference, (reference * jitter).astype(wrong.dtype))


@given(st.integers(0, 2**32), st.floats(-8, 0), st.sampled_from([1, 2, 12]))
def test_a_worse_candidate_never_has_a_smaller_error(seed, exponent, width):
    random = np.random.default_rng(seed)
    reference = random.normal(size=(9, width)) * 10.0 ** random.integers(-3, 4, width) + random.choice([0, 1000])
    better = random.normal(size=reference.shape) * 10**exponent * (random.random(reference.shape) < 0.3)
    worse = better * random.uniform(1, 3, better.shape) + (better == 0) * 10**exponent * random.integers(2)
    errors = [compare(reference, reference + change).fields["output"].scaled_error for change in (better, worse)]
    assert errors[0] <= errors[1]


def test_a_second_error_does_not_excuse_the_first():
    reference = np.float32([[1000, 0.001]])
    better, worse = (compare(reference, np.float32([[first, 0.0010002]])).passed for first in (1000, 1000.05))
    assert better >= worse


@pytest.mark.parametrize("section", ["labels", "keep"])
def test_data_is_compared_exactly_whatever_the_tolerance(section):
    x, y = normal(50, 2), np.linspace(0, 21840, 50).round().astype("float32")
    one, other = (isoeval.evaluate(np.tanh, {"x": x, "y": own}, inputs="x", **{section: "y"}) for own in (y, y + 1))
    assert "different data" in str(compare(one, other, tolerance=0.5))


def test_integers_are_exact_beyond_what_float64_holds():
    ids = np.array([2**53 + 1, 2**60 + 77])
    assert not compare(ids, ids.astype("float64"))


def test_an_output_called_index_is_refused_where_it_would_hide_rows():
    arrays = {"index": np.arange(20) % 4, "distance": normal(20)}
    with pytest.raises(isoeval.DataError, match="must number the samples"):
        compare(arrays, arrays)


def test_it_is_said_when_no_value_was_compared():
    def nothing(x):
        return [np.zeros((0, 4), "float32") for _ in x]

    assert "no value was compared" in str(compare(nothing, nothing, data=normal(5, 3)))


def test_a_metric_that_has_changed_is_not_called_agreement():
    data = {"x": np.float32([[1, 1.000001]] * 4), "labels": np.ones(4, int)}
    result = compare(lambda x: x, lambda x: x[:, ::-1], data=data, metrics=["accuracy"])
    assert result.metrics == {"accuracy": (1, 0)}
    assert "agree." not in str(result)
    assert "accuracy changed" in str(result)


def test_infinities_in_float16_are_named_as_the_reason():
    reference = normal(5, 8) * 100
    reference[:, 0] = 70000
    with np.errstate(over="ignore"):
        report = str(compare(reference, reference.astype("float16")))
    assert "the candidate overflows" in report
    assert "<=" not in report


def test_a_cosine_is_asked_of_each_sample():
    reference = normal(100, 64)
    noisy = reference + 0.05 * normal(100, 64, seed=1)
    assert compare(reference, noisy, tolerance=Tolerance(cosine=0.99))
    noisy[17] = normal(64, seed=2)
    field = compare(reference, noisy, tolerance=Tolerance(cosine=0.99)).fields["output"]
    a, b = reference[17], noisy[17]
    assert (field.worst, field.cosine) == (
        (17,),
        pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-6),
    )


def test_generated_tokens_get_their_first_different_step_and_no_cosine():
    tokens = np.random.default_rng(0).integers(1, 50000, (4, 20))
    other = tokens.copy()
    other[2, 7:] += 5
    result = compare(tokens, other)
    assert (result.fields["output"].first_steps, result.fields["output"].cosine) == ({2: 7}, None)
    assert "step 7 in sample 2" in str(result)
    assert "would pass" not in str(result)
    ragged = compare({"ids": list(tokens)}, {"ids": [tokens[0][:5], *other[1:]]})
    assert ragged.fields["ids"].first_steps == {0: 5, 2: 7}


def test_outputs_with_unrelated_names_pair_by_shape_unless_that_is_ambiguous():
    hidden, pooled = normal(6, 5, 4), normal(6, 4)
    result = compare({"hidden": hidden, "pooled": pooled}, {"tanh": pooled, "layer_norm_12": hidden})
    assert (result.passed, result.fields["pooled"].candidate_name) == (True, "tanh")
    assert "by shape and order" in str(result)
    assert not compare({"a": pooled, "b": pooled}, {"c": pooled, "d": pooled})


def test_detections_in_another_order_get_a_hint():
    boxes = [normal(3 + n % 4, 6, seed=n) for n in range(20)]
    (hint,) = compare({"boxes": boxes}, {"boxes": [rows[::-1] for rows in boxes]}).fields["boxes"].hints
    assert "another order" in hint


def test_a_reference_that_differs_from_itself_is_named():
    random = np.random.default_rng(0)
    result = compare(lambda x: x * (random.random(x.shape) > 0.1), lambda x: x * 1.0, data=np.ones((40, 8)))
    assert [note.partition(" on ")[0] for note in result.notes] == ["the reference differs from itself"]


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_run_with_tf32_convolutions_has_that_tolerance_on_a_gpu_alone(device):
    logits = normal(20, 100)
    one, other = (isoeval.evaluate(lambda x: x, own) for own in (logits, logits + 3e-4 * normal(20, 100, seed=1)))
    other.provenance.update(device=device, numeric_state={"tf32": [False, True]})
    result = compare(one, other, check_inputs=False)
    assert (result.passed, "tf32 hides a fault" in str(result)) == (device != "cpu",) * 2


def test_the_hints_for_a_large_row_take_bounded_memory():
    rows = [normal(1, 2**22, seed=seed) for seed in (0, 1)]
    tracemalloc.start()
    try:
        assert not compare(*rows)
        assert tracemalloc.get_traced_memory()[1] < 6 * rows[0].nbytes
    finally:
        tracemalloc.stop()
