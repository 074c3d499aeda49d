"""50,000 × 1,000 float32 in batches of 64, from opening a writer to closing it."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from timing import Figure, medians, peak_memory
from zlib_ng import zlib_ng

import isoeval

ROWS, WIDTH, BATCH = 50_000, 1_000, 64


def written(folder: Path, array: Any, writer: Any = isoeval.NpzWriter, sync: bool = False, times: int = 1) -> None:
    with writer(folder, sync=sync) as opened:
        for _ in range(times):
            for start in range(0, len(array), BATCH):
                opened.write(outputs={"logits": array[start : start + BATCH]})


def speeds(folder: Path) -> Iterator[Figure]:
    import h5py

    array = np.random.default_rng(0).random((ROWS, WIDTH), "float32")

    def with_h5py() -> None:
        with h5py.File(folder / "a.h5", "w") as file:
            rows = file.create_dataset("logits", (0, WIDTH), "float32", maxshape=(None, WIDTH), chunks=(BATCH, WIDTH))
            for start in range(0, ROWS, BATCH):
                rows.resize(min(start + BATCH, ROWS), axis=0)
                rows[start:] = array[start : start + BATCH]

    def least() -> None:
        """Only what the format needs: a copy of the rows, and on another thread two checksums and the write."""
        with (folder / "least").open("wb") as file, ThreadPoolExecutor(1) as pool:

            def store(rows: Any) -> Any:
                return zlib_ng.crc32(rows), xxhash.xxh3_128_digest(rows), file.write(rows)

            for start in range(0, ROWS, 32 * BATCH):
                pool.submit(store, array[start : start + 32 * BATCH].copy().data)

    def empty() -> None:
        shutil.rmtree(folder)
        folder.mkdir()

    ways = {
        "npz": lambda: written(folder / "npz", array),
        "synced": lambda: written(folder / "synced", array, sync=True),
        "parquet": lambda: written(folder / "parquet", array, isoeval.ParquetWriter),
        "h5py": with_h5py,
        "savez": lambda: np.savez(folder / "a.npz", logits=array),
        "least": least,
        "raw": lambda: (folder / "raw").write_bytes(array.data),
    }
    for way in ways.values():
        way()
    with h5py.File(folder / "a.h5") as file:
        read = [isoeval.open_run(folder / name).read("logits") for name in ("npz", "synced", "parquet")]
        assert all(np.array_equal(array, rows) for rows in (*read, file["logits"], np.load(folder / "a.npz")["logits"]))
    ms = medians(ways, before=empty)
    yield Figure("NpzWriter, vs appending to h5py in chunks of a batch", ms["npz"], ms["h5py"], at_least=1)
    yield Figure("NpzWriter, vs one numpy.savez", ms["npz"], ms["savez"], at_most=1.25)
    yield Figure("NpzWriter, vs a raw write of the same bytes", ms["npz"], ms["raw"], at_most=2)
    yield Figure("a bare copy, two checksums and a write, vs a raw write", ms["least"], ms["raw"], at_most=2)
    yield Figure("NpzWriter with sync=True, vs without", ms["synced"], ms["npz"])
    yield Figure("ParquetWriter, vs NpzWriter", ms["parquet"], ms["npz"])


def scaling(folder: Path) -> Iterator[Figure]:
    def measured(times: int) -> Any:
        command = [sys.executable, __file__, str(folder / "run"), str(times)]
        output = subprocess.run(command, check=True, capture_output=True).stdout
        assert len(isoeval.open_run(folder / "run")) == ROWS * times
        shutil.rmtree(folder / "run")
        return list(map(float, output.split()))

    once, tenfold = np.median([[measured(1), measured(10)] for _ in range(3)], axis=0)
    yield Figure("ten times the rows, time", tenfold[0], once[0], at_most=11)
    yield Figure("ten times the rows, the process's peak memory", tenfold[1], once[1], "MiB", at_most=1.2)


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        yield from speeds(Path(folder))
        yield from scaling(Path(folder))


if __name__ == "__main__":
    some, start = np.random.default_rng(0).random((3125, WIDTH), "float32"), time.perf_counter()
    written(Path(sys.argv[1]), some, times=16 * int(sys.argv[2]))
    print((time.perf_counter() - start) * 1000, peak_memory())
