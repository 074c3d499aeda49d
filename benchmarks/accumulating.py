"""50,000 × 1,000 float32 in batches of 64, from the first update to the ordered result."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Figure, medians, memory_of

import isoeval

ROWS, WIDTH, BATCH = 50_000, 1_000, 64


def batches_of(backend: str, rank: int = 0, ranks: int = 1) -> list[Any]:
    order = np.random.default_rng(0).permutation(ROWS)[rank::ranks]
    parts = np.split(order, range(BATCH, len(order), BATCH))
    return [isoeval.convert((index, (index[:, None] + np.arange(WIDTH)).astype("float32")), backend) for index in parts]


def accumulated(batches: list[Any], size: int | None = ROWS) -> Any:
    accumulator = isoeval.ResultsAccumulator(size)
    for index, preds in batches:
        accumulator.update(index=index, preds=preds)
    return (accumulator.accumulate() or {})["preds"]


def check(*results: Any) -> None:
    expected = isoeval.fingerprint((np.arange(ROWS)[:, None] + np.arange(WIDTH)).astype("float32"))
    assert all(isoeval.fingerprint(result) == expected for result in results)


def one_process() -> Iterator[Figure]:
    import torch

    tensors, arrays = batches_of("torch"), batches_of("numpy")

    def usual(library: Any, batches: list[Any]) -> Any:
        index, preds = (library.concatenate(parts) for parts in zip(*batches, strict=True))
        result = library.zeros((ROWS, WIDTH), dtype=library.float32)
        result[index] = preds
        return result

    def scatter() -> Any:
        result = np.empty((ROWS, WIDTH), "float32")
        for index, preds in arrays:
            result[index] = preds
        return result

    ways = {
        "torch": lambda: accumulated(tensors),
        "numpy": lambda: accumulated(arrays),
        "no size": lambda: accumulated(tensors, None),
        "usual torch": lambda: usual(torch, tensors),
        "usual numpy": lambda: usual(np, arrays),
        "scatter": scatter,
    }
    check(*(way() for way in ways.values()))
    ms = medians(ways)
    yield Figure("one process, torch, vs concatenate and scatter", ms["torch"], ms["usual torch"], at_least=3)
    yield Figure("one process, torch, without size=, vs the same", ms["no size"], ms["usual torch"])
    yield Figure("one process, NumPy, vs concatenate and scatter", ms["numpy"], ms["usual numpy"], at_least=3)
    yield Figure("one process, NumPy, vs one scatter", ms["numpy"], ms["scatter"], at_most=1.2)


def on_a_rank(engine: str, folder: str) -> None:
    dist = __import__(engine).distributed
    if engine == "torch":
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    else:
        dist.init_parallel_env()
    batches = batches_of(engine, dist.get_rank(), 2)
    isoeval.gather(None)
    peak = memory_of(lambda: accumulated(batches))

    def usual() -> Any:
        import torch
        from torchmetrics.utilities.distributed import gather_all_tensors

        index, preds = (torch.cat(gather_all_tensors(torch.cat(parts))) for parts in zip(*batches, strict=True))
        return preds[index.argsort()]

    ways = {"ours": lambda: accumulated(batches), **({"usual": usual} if engine == "torch" else {})}
    check(*(way() for way in ways.values()))
    result = {**medians(ways, rounds=5, before=lambda: isoeval.gather(None)), "peak": peak}
    if isoeval.gather(None, dst=0):
        Path(folder, "result").write_text(json.dumps(result))


def two_ranks() -> Iterator[Figure]:
    found = {}
    for engine in ("torch", "paddle"):
        with tempfile.TemporaryDirectory() as folder:
            plan = isoeval.get_backend(engine).collectives.commands(
                [sys.executable, __file__, engine, folder], 2, Path(folder)
            )
            common = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "GLOG_minloglevel": "2"}
            ranks = [
                subprocess.Popen(command, env={**common, **env}, stdout=subprocess.DEVNULL) for command, env in plan
            ]
            assert [rank.wait() for rank in ranks] == [0, 0]
            found[engine] = json.loads(Path(folder, "result").read_text())
    yield Figure(
        "two ranks, torch, vs torchmetrics and ordering", found["torch"]["ours"], found["torch"]["usual"], at_least=3
    )
    yield Figure("two ranks, Paddle, vs torch", found["paddle"]["ours"], found["torch"]["ours"], at_most=1.5)
    bound = ROWS * WIDTH * 4 * 1.5 / 2**20 + 64
    for engine, result in found.items():
        yield Figure(
            f"two ranks, {engine}, peak memory vs result + own rows + 64 MiB", result["peak"], bound, "MiB", at_most=1
        )


def figures() -> Iterator[Figure]:
    yield from one_process()
    yield from two_ranks()


if __name__ == "__main__":
    on_a_rank(*sys.argv[1:])
