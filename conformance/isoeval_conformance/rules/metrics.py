"""Rules for metric objects."""

from __future__ import annotations

import numpy as np

import isoeval
from isoeval.plugin_api import named_leaves
from isoeval_conformance.expectations import expect_close, expect_equal, library_needed
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject


@rule("METRIC-001", "metrics", "tensors", call="isoeval.evaluate(function, data, metrics=metric)")
def metric_objects_are_copied(subject: Subject) -> None:
    """A metric object sees each sample once, with the outputs first, starts empty, and is left as it was."""
    subject.given("an accuracy that has seen one wrong sample, on 8 samples of which 6 are right")
    with library_needed():
        metric, value_of = subject.kit.used_accuracy(3)
    data = np.eye(3, dtype="float32")[[0, 1, 2, 0, 1, 2, 0, 1]], np.array([0, 1, 2, 0, 1, 2, 1, 0])
    run = isoeval.evaluate(lambda scores: scores, data, metrics={"own": metric}, batch_size=3)
    expect_equal({"evaluated": run.metrics["own"], "afterwards": value_of()}, {"evaluated": 0.75, "afterwards": 0.0})
    subject.given("a tensor, which is no metric object")
    expect_equal(subject.backend.metrics.is_metric(subject.tensor(data[0])), False)


@rule("METRIC-002", "metrics", "tensors", call="metrics.empty_copy(metric), then its update() and compute()")
def copies_state_what_they_take(subject: Subject) -> None:
    """The copy of a metric object names its required parameters and its class axis, and takes them in that order."""
    with library_needed():
        samples = subject.kit.metric_samples()
    for name, (metric, batch, class_axis, value) in samples.items():
        subject.given(name)
        expect_equal({"is_metric": subject.backend.metrics.is_metric(metric)}, {"is_metric": True})
        twin = subject.backend.metrics.empty_copy(metric)
        expect_equal((list(twin.parameters), twin.class_axis), (list(batch), class_axis))
        twin.update(*batch.values())
        expect_close(np.array([float(leaf) for leaf in named_leaves(twin.compute()).values()]), np.array([value]))
