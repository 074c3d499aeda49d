"""The interval of a scikit-learn function on 50,000 samples, beside its bare calls on the resamples."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import f1_score
from timing import Figure, medians

import isoeval
from isoeval.evaluation.run import sections_of
from isoeval.metrics.intervals import interval_of
from isoeval.metrics.resampling import RESAMPLES
from isoeval.metrics.scoring import resampled_of

SAMPLES = 50_000


def figures() -> Iterator[Figure]:
    labels, predicted = np.random.default_rng(0).integers(10, size=(2, SAMPLES))
    run = isoeval.evaluate(lambda x: x, {"x": predicted, "labels": labels}, batch_size=1000)
    metric = isoeval.Metric(f1_score, average="macro")

    def ours() -> tuple[float, float]:
        return interval_of(resampled_of("f1", metric, sections_of(run), run.index))

    def bare() -> np.ndarray:
        picks = np.random.default_rng(0).integers(SAMPLES, size=(RESAMPLES, SAMPLES))
        return np.quantile([f1_score(labels[at], predicted[at], average="macro") for at in picks], [0.025, 0.975])

    assert np.allclose(ours(), bare(), atol=1e-3)
    ms = medians({"ours": ours, "bare": bare}, rounds=3)
    yield Figure("the interval of f1_score, vs its bare calls", ms["ours"], ms["bare"], at_most=1.2)
