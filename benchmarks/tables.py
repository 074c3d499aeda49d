"""A table of 8 numbers and a label through a small model into a folder, at 100,000 and at 1,000,000 rows."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Figure, peak_memory

import isoeval

SMALL, LARGE = 100_000, 1_000_000


def measured(file: Path, rows: int) -> tuple[float, float]:
    """Return the microseconds for each row, and the process's peak MiB."""
    start = time.perf_counter()
    run = isoeval.evaluate(lambda x: x[:, :3], file, out=f"{file}.run", metrics="accuracy", batch_size=256)
    assert (len(run), run.metrics) == (rows, {"accuracy": 1.0})
    return (time.perf_counter() - start) * 1e6 / rows, peak_memory()


def figures() -> Iterator[Figure]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (SMALL, LARGE, 4 * LARGE):
            numbers = np.random.default_rng(0).normal(size=(rows, 8))
            frame = pd.DataFrame(numbers, columns=list("abcdefgh")).assign(label=numbers[:, :3].argmax(1))
            for kind, write in (("csv", frame.to_csv), ("parquet", frame.to_parquet)):
                if kind == "parquet" or rows <= LARGE:
                    write(file := Path(folder, f"{rows}.{kind}"), index=False)
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                        found[kind, rows] = pool.submit(measured, file, rows).result()
    for kind in ("csv", "parquet"):
        large, small = found[kind, LARGE][0], found[kind, SMALL][0]
        yield Figure(f"{kind}: one of 1,000,000 rows, vs one of 100,000", large, small, "µs", at_most=1.2)
    for rows, fewer in ((LARGE, SMALL), (4 * LARGE, LARGE)):
        grown = (found["parquet", rows][1] - found["parquet", fewer][1]) * 2**20 / (rows - fewer)
        yield Figure(
            f"parquet: peak memory for each row from {fewer:,} to {rows:,}, vs 100", grown, 100, "B", at_most=1
        )
