"""Rules for metric objects."""

from __future__ import annotations

import numpy as np

import isoeval
from isoeval_conformance.expectations import NotApplicable, expect_equal
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject


@rule("METRIC-001", "metrics", "tensors", call="isoeval.evaluate(function, data, metrics=metric)")
def metric_objects_are_copied(subject: Subject) -> None:
    """A metric object sees each sample once, with the outputs first, starts empty, and is left as it was."""
    subject.given("an accuracy that has seen one wrong sample, on 8 samples of which 6 are right")
    try:
        metric, value_of = subject.kit.used_accuracy(3)
    except ModuleNotFoundError as error:
        raise NotApplicable(f"its metric objects come from {error.name}, which is not installed") from None
    data = np.eye(3, dtype="float32")[[0, 1, 2, 0, 1, 2, 0, 1]], np.array([0, 1, 2, 0, 1, 2, 1, 0])
    run = isoeval.evaluate(lambda scores: scores, data, metrics={"own": metric}, batch_size=3)
    expect_equal({"evaluated": run.metrics["own"], "afterwards": value_of()}, {"evaluated": 0.75, "afterwards": 0.0})
    subject.given("a tensor, which is no metric object")
    expect_equal(subject.backend.metrics.is_metric(subject.tensor(data[0])), False)
