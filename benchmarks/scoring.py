"""Built-in metrics beside torchmetrics, scoring a stored run beside reading it, and the memory of a segmentation."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchmetrics
from timing import Figure, medians, memory_of

import isoeval
from isoeval.evaluation.run import sections_of
from isoeval.metrics.scorecards import scorecard

RANDOM = np.random.default_rng(0)


def beside_torchmetrics(name: str, kind: Any, shape: tuple[int, ...], size: int) -> Figure:
    scores = torch.from_numpy(RANDOM.standard_normal(shape, "float32"))
    labels = torch.from_numpy(RANDOM.integers(shape[1], size=(shape[0], *shape[2:])))

    def ours() -> float:
        data = np.arange(len(scores)), labels
        run = isoeval.evaluate(
            lambda at: scores[at[0] : at[-1] + 1], data, metrics=name, batch_size=size, outputs=False
        )
        return run.metrics[name]

    def theirs() -> float:
        metric = kind(shape[1], average="macro", validate_args=False)
        for batch, own in zip(scores.split(size), labels.split(size), strict=True):
            metric.update(batch, own)
        return float(metric.compute())

    assert abs(ours() - theirs()) < 1e-6
    ms = medians({"ours": ours, "theirs": theirs}, rounds=5)
    title = f"evaluate with {name} on {' × '.join(f'{n:,}' for n in shape)}, vs torchmetrics without its checks"
    return Figure(title, ms["ours"], ms["theirs"], at_least=1)


def stored(folder: Path) -> Iterator[Figure]:
    labels = RANDOM.integers(1000, size=50_000)
    scores = RANDOM.standard_normal((50_000, 1000), "float32")
    scores[np.arange(50_000), labels] += 4
    isoeval.evaluate(lambda x: x, (scores, labels), out=folder, batch_size=256)

    def score(metric: str) -> Any:
        run = isoeval.open_run(folder)
        return scorecard("", sections_of(run), run.index, run.provenance, True, [metric], None, 5)

    assert score("accuracy").overall.metrics == {"accuracy": np.mean(scores.argmax(1) == labels)}
    names = ("accuracy", "f1", "top5", "cross_entropy")
    ways = {name: lambda name=name: score(name) for name in names}
    ms = medians({**ways, "read": lambda: isoeval.open_run(folder).read("output")})
    for name in names:
        yield Figure(
            f"{name} of a stored run, with its interval, classes and worst, vs a read", ms[name], ms["read"], at_most=2
        )


def segmentation(folder: Path) -> Figure:
    scores, labels = RANDOM.standard_normal((8, 5, 256, 256), "float32"), RANDOM.integers(5, size=(8, 256, 256))

    def run(batches: int) -> None:
        data = ((np.zeros((8, 2)), labels) for _ in range(batches))
        made = isoeval.evaluate(lambda _: scores, data, metrics="iou", out=folder / str(batches))
        assert made.score("iou") == made.metrics

    run(2)
    small, large = memory_of(lambda: run(12)), memory_of(lambda: run(120))
    return Figure("memory to store and score 63 million pixels, vs 6 million", large, small, "MiB", at_most=1.2)


def figures() -> Iterator[Figure]:
    kinds = torchmetrics.classification
    with tempfile.TemporaryDirectory() as folder:
        yield segmentation(Path(folder))
        yield from stored(Path(folder) / "run")
    yield beside_torchmetrics("f1", kinds.MulticlassF1Score, (50_000, 1000), 256)
    yield beside_torchmetrics("f1", kinds.MulticlassF1Score, (50_000, 10), 256)
    yield beside_torchmetrics("iou", kinds.MulticlassJaccardIndex, (128, 21, 256, 256), 8)
