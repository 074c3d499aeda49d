import numpy as np
import pytest
import torch

from isoeval_torch import reductions

own = reductions.TorchReductions()
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64"])
def test_the_dtypes_of_scores_images_and_tokens_are_reduced_where_they_have_values(dtype):
    tensor = torch.ones(1, dtype=getattr(torch, dtype))
    assert (own.can_reduce(tensor), own.can_reduce(tensor.to("meta")), own.can_reduce(tensor.bool())) == (1, 0, 0)


@pytest.mark.parametrize("part", [1, 13, 1000])
def test_scores_in_parts_give_the_result_of_the_whole_in_float64(part, monkeypatch):
    monkeypatch.setattr(reductions, "_PART", part)
    scores, labels = torch.tensor(RANDOM.normal(size=(5, 3, 2))), torch.tensor(RANDOM.integers(3, size=(5, 2)))
    expected = -torch.nn.functional.cross_entropy(scores, labels, reduction="none")
    torch.testing.assert_close(own.log_likelihoods(scores, 1, labels), expected, rtol=1e-12, atol=0)
    a, d = scores.numpy(), RANDOM.normal(size=scores.shape)
    expected = [abs(d).max(), a.min(), a.max(), (a * a).sum(), (d * d).sum()]
    assert own.differences(scores, torch.tensor(a + d)).tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_rows_hashed_in_parts_give_the_products_of_the_whole(dtype, monkeypatch):
    monkeypatch.setattr(reductions, "_PART", 9)
    array, key = RANDOM.integers(200, size=(3, 8)).astype(dtype), RANDOM.integers(99, size=(4, 2))
    expected = array.view("uint8" if dtype == "uint8" else "int16").reshape(3, -1, 4) @ key
    assert own.hash_rows(torch.tensor(array), 3, torch.tensor(key).double()).tolist() == expected.tolist()


def test_no_widened_part_is_larger_than_the_bound(monkeypatch):
    monkeypatch.setattr(reductions, "_PART", 12)
    sizes = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("float", "double"):
                sizes.append(args[0].numel())
            return function(*args, **kwargs or {})

    scores, key, labels = torch.ones(9, 4).half(), torch.ones(4, 1).double(), torch.zeros(9).long()
    for reduce in (lambda: own.log_likelihoods(scores, 1, labels), lambda: own.hash_rows(scores, 9, key)):
        sizes.clear()
        with Noting():
            reduce()
        assert sizes == [12] * 3


def test_a_part_in_float64_fits_in_a_gibibyte():
    assert 8 * reductions._PART <= 2**30
