"""Two run folders of 50,000 × 1,000 float32, compared with all the statistics."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import Figure, medians, peak_memory

import isoeval

ROWS, WIDTH = 50_000, 1_000


def write(folder: Path, times: int) -> None:
    random = np.random.default_rng(0)
    logits = random.standard_normal((ROWS // 10, WIDTH), "float32")
    for name, rows in (("a", logits), ("b", logits + 1e-6 * random.standard_normal(logits.shape, "float32"))):
        with isoeval.NpzWriter(folder / name, sync=False) as writer:
            for _ in range(10 * times):
                writer.write(outputs={"logits": rows})


def loaded(folder: Path) -> list[Any]:
    return [np.concatenate([np.load(s)["logits"] for s in sorted((folder / name).glob("*.npz"))]) for name in "ab"]


def with_polygraphy(folder: Path) -> bool:
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    results = [IterationResult({"logits": array}, runner_name=n) for array, n in zip(loaded(folder), "ab", strict=True)]
    return all(CompareFunc.simple(atol=1e-4, rtol=1e-4)(*results).values())


def peak_of(folder: Path) -> float:
    return float(subprocess.run([sys.executable, __file__, str(folder)], check=True, capture_output=True).stdout)


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write(small, 1)
        assert with_polygraphy(small)
        ways = {
            "ours": lambda: isoeval.assert_same(small / "a", small / "b"),
            "numpy": lambda: np.testing.assert_allclose(*loaded(small), atol=1e-4),
            "polygraphy": lambda: with_polygraphy(small),
        }
        ms = medians(ways, rounds=3)
        yield Figure("vs loading and numpy.testing.assert_allclose", ms["ours"], ms["numpy"], at_least=2)
        yield Figure("vs loading and Polygraphy's comparison", ms["ours"], ms["polygraphy"], at_least=30)
        write(large, 10)
        bound = 1.2 * peak_of(small) + 100 * 10 * ROWS / 2**20
        yield Figure(
            "ten times the rows, peak memory vs 1.2× and 100 bytes a sample", peak_of(large), bound, "MiB", at_most=1
        )


if __name__ == "__main__":
    isoeval.assert_same(Path(sys.argv[1], "a"), Path(sys.argv[1], "b"))
    print(peak_memory())
