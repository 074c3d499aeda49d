"""A table of 8 numbers and a label through a small model into a folder, at 100,000 and at 1,000,000 rows."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Figure, peak_memory

import isoeval

SMALL, LARGE = 100_000, 1_000_000
KINDS = ("csv", "jsonl", "parquet")


def measured(file: Path, rows: int) -> tuple[float, float]:
    """Return the microseconds for each row, and the process's peak MiB. A name with no ending means no file."""
    start = time.perf_counter()
    batches = ((np.zeros((250, 8)), np.zeros(250, int)) for _ in range(rows // 250))
    data, size = (file, 256) if file.suffix else (batches, None)
    run = isoeval.evaluate(lambda x: x[:, :3], data, out=f"{file}.run", metrics="accuracy", batch_size=size)
    assert (len(run), run.metrics) == (rows, {"accuracy": 1.0})
    return (time.perf_counter() - start) * 1e6 / rows, peak_memory()


def figures() -> Iterator[Figure]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (SMALL, LARGE):
            numbers = np.random.default_rng(0).normal(size=(rows, 8))
            frame = pd.DataFrame(numbers, columns=list("abcdefgh")).assign(label=numbers[:, :3].argmax(1))
            jsonl = partial(frame.to_json, orient="records", lines=True, double_precision=15)
            for kind, write in zip(KINDS, (frame.to_csv, jsonl, frame.to_parquet), strict=True):
                write(Path(folder, f"{rows}.{kind}"), index=False)
            for kind in (*KINDS, ""):
                file = Path(folder, f"{rows}.{kind}".rstrip("."))
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    found[kind, rows] = pool.submit(measured, file, rows).result()
    own = found["", LARGE][1] - found["", SMALL][1]
    yield Figure(
        "the run's own peak memory, from a generator", found["", LARGE][1], found["", SMALL][1], "MiB", at_most=3
    )
    for kind in KINDS:
        (large, most), (small, least) = found[kind, LARGE], found[kind, SMALL]
        yield Figure(f"{kind}: one of 1,000,000 rows, vs one of 100,000", large, small, "µs", at_most=1.2)
        yield Figure(f"{kind}: peak memory, less the run's own growth", most - own, least, "MiB", at_most=1.5)
