"""Comparing, locating and finding weights at ten times the size."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from timing import Figure, medians

import isoeval


def locate_uncopied(layers: int) -> "partial[isoeval.Location]":
    one, other = (torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers))) for _ in range(2))
    return partial(isoeval.locate, one, other, np.ones((8, 4), "float32"))


def find_weights(layers: int) -> "partial[object]":
    one, other = (torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(layers))) for _ in range(2))
    for layer in one:
        torch.nn.init.orthogonal_(layer.weight)  # So that the signal does not fade.
    return partial(isoeval.copy_weights, one, other, names="auto", data=torch.randn(8, 16))


def compare_fields(count: int) -> "partial[isoeval.Comparison]":
    fields = {f"field{number}": np.ones((8, 2), "float32") for number in range(count)}
    return partial(isoeval.compare, fields, fields)


def memory_of_hints(values: int) -> float:
    rows = [np.random.default_rng(seed).random((1, values), "float32") for seed in (0, 1)]
    tracemalloc.start()
    assert not isoeval.compare(*rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def figures() -> Iterator[Figure]:
    for name, job, size in (("locate, layers", locate_uncopied, 500), ("compare, fields", compare_fields, 1000)):
        ms = medians({"small": job(size), "large": job(10 * size)}, rounds=3)
        yield Figure(f"{name}: {10 * size:,} vs {size:,}", ms["large"], ms["small"], at_most=13)
    ms = medians({"small": find_weights(50), "large": find_weights(500)}, rounds=9)
    yield Figure('names="auto", layers: 500 vs 50', ms["large"], ms["small"], at_most=12)
    for mib in (16, 160):
        yield Figure(
            f"the memory to compare a failing row of {mib} MiB vs the row",
            memory_of_hints(mib << 18),
            mib,
            "MiB",
            at_most=3,
        )
