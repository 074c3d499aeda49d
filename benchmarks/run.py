"""Run the benchmarks, print one table and write it as JSON: python benchmarks/run.py [NAME ...]"""

import argparse
import importlib
import json
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from timing import Figure, peak_memory

NAMES = (
    "accumulating",
    "caching",
    "writing",
    "evaluating",
    "engines",
    "overlapping",
    "tables",
    "intervals",
    "scoring",
    "comparing",
    "locating",
    "language",
    "sharded",
    "buckets",
    "scaling",
    "starting",
)


def measure(name: str) -> tuple[list[Figure], float]:
    """Print and return a benchmark's figures, and the most MiB that its process held, with the peers'."""
    module, figures, peak = importlib.import_module(name), [], 0.0
    print(f"{name}: {module.__doc__}", flush=True)
    for figure in module.figures():
        print(f"  {figure}", flush=True)  # At once, since a later one may fail.
        figures.append(figure)
        peak = max(peak, peak_memory())
    return figures, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}, by default all; or gpu")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"), help="where to write the figures")
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMES, "gpu"}:
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    versions = {
        d.name: d.version for d in metadata.distributions() if d.name in ("isoeval", "numpy", "torch", "paddlepaddle")
    }
    document: dict[str, object] = {"platform": platform.platform(), "python": platform.python_version(), **versions}
    for name in options.names or NAMES:
        # A process each, so that none inherits another's memory or threads.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures, peak = pool.submit(measure, name).result()
        print(f"  Peak memory {peak:,.0f} MiB.", flush=True)
        rows = [{**figure._asdict(), "ratio": figure.ratio, "met": figure.met} for figure in figures]
        document[name] = {"peak_mib": peak, "figures": rows}
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(document, indent=1, default=lambda number: number.item()) + "\n")


if __name__ == "__main__":
    main()
