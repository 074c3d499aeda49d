import numpy as np
import pytest

from isoeval_paddle import reductions
from isoeval_paddle.framework import paddle

own = reductions.PaddleReductions()
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_each_float_is_reduced_and_a_bool_is_not(dtype):
    assert (own.can_reduce(paddle.ones([1], dtype)), own.can_reduce(paddle.ones([1], "bool"))) == (True, False)


@pytest.mark.parametrize("part", [1, 13, 1000])
def test_scores_in_parts_give_the_result_of_the_whole_in_float64(part, monkeypatch):
    monkeypatch.setattr(reductions, "_PART", part)
    a, d, labels = *RANDOM.normal(size=(2, 5, 3, 2)), RANDOM.integers(3, size=(5, 2))
    scores = paddle.to_tensor(a)
    expected = np.take_along_axis(a, labels[:, None], 1)[:, 0] - np.log(np.exp(a).sum(1))
    assert own.log_likelihoods(scores, 1, paddle.to_tensor(labels)).numpy() == pytest.approx(expected, rel=1e-12)
    assert own.best_classes(scores, 1).tolist() == a.argmax(1).tolist()
    expected = [abs(d).max(), a.min(), a.max(), (a * a).sum(), (d * d).sum()]
    assert own.differences(scores, paddle.to_tensor(a + d)).tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("part", [1, 30, 1000])
def test_rows_hashed_in_parts_give_the_products_of_the_whole(part, monkeypatch):
    monkeypatch.setattr(reductions, "_PART", part)
    array, key = RANDOM.normal(size=(3, 9)).astype("float32"), RANDOM.integers(99, size=(4, 2))
    expected = np.pad(array.view("int16"), ((0, 0), (0, 2))).reshape(3, -1, 4) @ key
    assert own.hash_rows(paddle.to_tensor(array), 3, paddle.to_tensor(key, "float64")).tolist() == expected.tolist()


@pytest.mark.parametrize(("part", "size"), [(24, 24), (1, 8)])
def test_a_widened_part_is_within_the_bound_or_as_small_as_it_can_be(part, size, monkeypatch):
    monkeypatch.setattr(reductions, "_PART", part)
    scores, key, sizes, cast = paddle.ones([6, 8], "float16"), paddle.ones([4, 1], "float64"), [], paddle.Tensor.astype

    def noting(tensor, dtype):
        sizes.extend([tensor.size] if dtype.startswith("float") else [])
        return cast(tensor, dtype)

    monkeypatch.setattr(paddle.Tensor, "astype", noting)
    own.best_classes(scores, 1)
    own.hash_rows(scores, 2, key)
    assert set(sizes) == {size}


def test_a_part_in_float64_fits_in_a_gibibyte():
    assert 8 * reductions._PART <= 2**30
