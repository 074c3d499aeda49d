"""The figures and hints of a comparison."""

import json

import numpy as np
import pytest

import isoeval
from isoeval import Tolerance, compare
from tests.support import cli

LOGITS = np.random.default_rng(0).normal(size=(200, 12)).astype("float32") * 3
GRID = LOGITS.reshape(200, 3, 4)


def field_of(reference, candidate, **options):
    return compare(reference, candidate, **options).fields["output"]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_figures_are_numpys_and_keep_nan_and_infinities_apart(scale):
    one, other = LOGITS * np.float32(scale), (LOGITS + np.roll(LOGITS, 1, 0) / 10) * np.float32(scale)
    one[0, :2], other[0, :2], other[5, 5] = (np.nan, np.inf), (np.nan, np.inf), np.nan
    field, finite = field_of(one, other), np.isfinite(one) & np.isfinite(other)
    a, b = one[finite].astype(float), other[finite].astype(float)
    assert field.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-7)
    assert field.max_abs_error == pytest.approx(abs(a - b).max(), rel=1e-6, abs=0)
    assert (field.nan, field.inf, field.worst[:2], field.passing_tolerance) == ((1, 2, 1), (1, 1, 1), (0, 5), None)
    assert sum(count for upper, count in field.histogram if upper > field.tolerance) == field.failing == 200


@pytest.mark.parametrize("tolerance", [None, Tolerance(rtol=1e-6)])
def test_the_tolerance_that_would_pass_does_and_is_tight(tolerance):
    other = LOGITS + np.roll(LOGITS, 1, 0) / 77
    passing = field_of(LOGITS, other, tolerance=tolerance).passing_tolerance
    tighter = passing * 0.9 if tolerance is None else Tolerance(atol=passing.atol * 0.9, rtol=passing.rtol)
    assert [compare(LOGITS, other, tolerance=limit).passed for limit in (passing, tighter)] == [True, False]


def test_near_ties_are_told_from_real_flips():
    one, other = np.float32([[1, 1.00001], [1, 2], [3, 1]]), np.float32([[1.00001, 1], [2, 1], [3, 1]])
    assert "top-1 agrees on 1; 1 of the 2 flips is a near tie" in str(compare(one, other))
    assert (compare(one[::2], other[::2]).passed, field_of(one[::2], other[::2]).near_ties) == (True, 1)
    assert field_of(GRID, GRID).flips is None


@pytest.mark.parametrize(
    ("reference", "candidate", "hint"),
    [
        (GRID, GRID.transpose(0, 2, 1), "transposed to (0, 2, 1)"),
        (GRID[:, :, :3], GRID[:, :, :3].transpose(0, 2, 1), "transposed to (0, 2, 1)"),
        (LOGITS, LOGITS[:, ::-1], "permuted: they are reversed"),
        (LOGITS, np.roll(LOGITS, 1, 1) * np.float32(1 + 1e-6), "permuted: 0 is at 1, 1 is at 2, 2 is at 3 and 9 more"),
        (LOGITS, LOGITS / 255, "constant factor of 0.00392157"),
        (LOGITS, LOGITS * np.float32(1.001), "constant factor of 1.001"),
        (LOGITS, LOGITS + 2, "plus a constant of 2"),
        (LOGITS, softmax(LOGITS), "only the candidate applies softmax"),
        (np.log(softmax(LOGITS)), LOGITS, "only the reference applies log-softmax"),
        (LOGITS[:, 0], 1 / (1 + np.exp(-LOGITS[:, 0])), "only the candidate applies sigmoid"),
        (LOGITS, LOGITS.astype("float16").astype("float32"), "float16 numbers stored as float32"),
    ],
)
def test_a_simple_cause_gets_its_hint_alone(reference, candidate, hint):
    (found,) = field_of(reference, candidate).hints
    assert hint in found


def test_noise_and_other_samples_get_no_hint():
    for other in (LOGITS[::-1], LOGITS + np.roll(LOGITS, 1, 0) / 100, np.zeros_like(LOGITS), LOGITS * np.nan):
        assert field_of(LOGITS, other).hints == ()


def test_the_report_says_what_differs_in_origin():
    runs = [isoeval.evaluate(np.tanh, LOGITS, batch_size=size) for size in (8, 16)]
    assert (compare(*runs).origins, "batch_size 8 vs 16" in str(compare(*runs))) == ({"batch_size": (8, 16)}, True)


def test_the_json_is_valid_where_there_is_nan(tmp_path):
    np.save(tmp_path / "a.npy", LOGITS)
    np.save(tmp_path / "b.npy", LOGITS * np.nan)
    document = json.loads(cli("compare", "a.npy", "b.npy", "--json", cwd=tmp_path).stdout, parse_constant=pytest.fail)
    field = document["fields"]["output"]
    assert (document["version"], field["nan"], field["worst_errors"][0], field["cosine"]) == (
        1,
        [0, 2400, 0],
        "Infinity",
        None,
    )


@pytest.mark.parametrize("mask", [-1e9, -1e4])
def test_a_mask_misleads_no_hint(mask):
    masks = np.full_like(LOGITS, mask)
    (hint,) = field_of(np.hstack([LOGITS, masks]), np.hstack([-LOGITS, masks])).hints
    assert hint.endswith("a constant factor of -1")


def test_large_integers_that_are_off_by_one_get_the_offset_as_a_hint():
    (hint,) = field_of(np.arange(10**6, 10**6 + 9), np.arange(10**6, 10**6 + 9) + 1).hints
    assert hint.endswith("plus a constant of 1")
