"""Small things: importing, the commands that load nothing, and a million tiny samples."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from timing import Figure, medians

import isoeval

COMMANDS = {
    "import numpy": ("-c", "import numpy"),
    "import isoeval": ("-c", "import isoeval"),
    "isoeval backends": ("-m", "isoeval", "backends"),
    "isoeval --help": ("-m", "isoeval", "--help"),
}


def per_sample(count: int) -> float:
    """Return the microseconds that one sample of 10 floats takes, in batches of 8."""
    data = np.random.default_rng(0).random((count, 10), "float32")
    start = time.perf_counter()
    run = isoeval.evaluate(lambda x: -x, data, batch_size=8)
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(run.read("outputs/output"), -data)
    return seconds / count * 1e6


def figures() -> Iterator[Figure]:
    start = partial(subprocess.run, check=True, capture_output=True)
    ms = medians({name: partial(start, [sys.executable, *words]) for name, words in COMMANDS.items()}, rounds=11)
    for name, bound in (("import isoeval", 2), ("isoeval backends", 4), ("isoeval --help", 4)):
        yield Figure(f"{name}, vs import numpy", ms[name], ms["import numpy"], at_most=bound)
    per_sample(1000)
    yield Figure("one sample of 1,000,000, vs of 100,000", per_sample(10**6), per_sample(10**5), "µs", at_most=1.2)
