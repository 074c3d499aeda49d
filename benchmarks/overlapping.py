"""A loader that waits as long as the model works, and token accuracy on logits that are not stored."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from timing import Figure, medians, memory_of

import isoeval


def slow_loader() -> Figure:
    net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).requires_grad_(False)
    x, labels = torch.rand(256, 1024), torch.randint(1024, (256,))
    seconds = medians({"model": lambda: net(x)})["model"] / 1000

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(40):
            time.sleep(seconds)
            yield x, labels

    def plain() -> float:
        return float(np.mean([(net(rows).argmax(1) == own).numpy() for rows, own in batches()]))

    def ours() -> float:
        return isoeval.evaluate(net, batches(), metrics="accuracy", overlap=True).metrics["accuracy"]

    assert ours() == plain()
    ms = medians({"ours": ours, "plain": plain}, 3)
    return Figure("40 batches from a loader that waits, vs a plain loop", ms["ours"], ms["plain"], at_least=1.6)


def token_accuracy() -> Iterator[Figure]:
    logits = torch.empty(16, 512, 50_257, dtype=torch.bfloat16).normal_()
    labels = logits.argmax(-1)

    def ours() -> None:
        run = isoeval.evaluate(lambda _: logits, (labels, labels), metrics="accuracy", outputs=False)
        assert run.metrics == {"accuracy": 1.0}

    ms = medians({"ours": ours, "bare": lambda: logits.argmax(-1)}, 3)
    yield Figure("token accuracy on 16 x 512 x 50,257 bf16, vs a bare argmax", ms["ours"], ms["bare"], at_most=1.1)
    yield Figure("its memory, vs the logits'", memory_of(ours), logits.nbytes / 2**20, "MiB", at_most=1)


def figures() -> Iterator[Figure]:
    yield slow_loader()
    yield from token_accuracy()
