import numpy as np
import pytest
import scipy.special

from isoeval import compare_lm
from isoeval.language.cost import divergence


def test_the_figures_are_those_of_the_definitions():
    random = np.random.default_rng(0)
    tables = random.normal(size=(50, 50)).astype("float32") * 3 + random.normal(size=(2, 50, 50)).astype("float32")
    rows = random.integers(0, 50, (30, 100))
    cost = compare_lm(lambda ids: tables[0][ids], lambda ids: tables[1][ids], rows, check_float32=False).cost
    p, q = scipy.special.log_softmax(tables.astype("float64"), -1)[:, rows[:, :-1]]
    kl = (np.exp(p) * (p - q)).sum(-1)
    assert (cost.tokens, cost.top1_agreement) == (kl.size, np.mean(p.argmax(-1) == q.argmax(-1)))
    np.testing.assert_allclose([cost.kl, *cost.by_position], [kl.mean(), *kl.mean(0)], 1e-5)
    np.testing.assert_allclose(list(cost.tail.values()), np.quantile(kl, [0.5, 0.99, 1], method="inverted_cdf"), 0.02)
    losses = [-np.take_along_axis(own, rows[:, 1:, None], -1).mean() for own in (p, q)]
    np.testing.assert_allclose(cost.perplexities, np.exp(losses), 1e-5)


def test_the_interval_covers_the_truth_95_times_in_100():
    random = np.random.default_rng(1)
    tables = random.normal(size=(2, 20, 20)).astype("float32")
    truth, models = divergence(*tables).kl.mean(), [lambda ids, table=table: table[ids] for table in tables]
    # Each token comes four times in a row, so the tokens are not independent.
    texts = random.integers(0, 20, (100, 100)).repeat(4, 1)
    intervals = [compare_lm(*models, text, check_float32=False).cost.interval for text in texts]
    assert 88 <= sum(low <= truth <= high for low, high in intervals) < 100


def test_a_token_that_both_forbid_costs_nothing_and_one_that_the_candidate_forbids_costs_much():
    logits = np.array([[0, 0, -np.inf]], "float32")
    assert divergence(logits, logits).kl == pytest.approx(0)
    assert divergence(logits, logits[:, ::-1]).kl > 1000
