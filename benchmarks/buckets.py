"""Writing 50,000 × 1,000 float32 to SeaweedFS on loopback, in batches of 64."""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import obstore
from timing import Figure, medians, memory_of

import isoeval

sys.path.append(str(Path(__file__).parent.parent))
from tests.buckets.server import BUCKET, Server

ROWS = np.random.default_rng(0).random((50_000, 1000), "float32")
SHARD_ROWS = 32 * 1024**2 // ROWS[0].nbytes


def write(place: str, copies: int = 1) -> None:
    with isoeval.NpzWriter(f"{place}/{uuid.uuid4().hex}") as writer:
        for start in list(range(0, len(ROWS), 64)) * copies:
            writer.write(outputs={"logits": ROWS[start : start + 64]})


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as served, tempfile.TemporaryDirectory() as folder:
        (server := Server(Path(served))).start()
        try:
            os.environ.update(server.environment)
            store, url = obstore.store.S3Store(BUCKET, client_options={"allow_http": True}), f"s3://{BUCKET}"
            shards = [ROWS[start : start + SHARD_ROWS].tobytes() for start in range(0, len(ROWS), SHARD_ROWS)]
            memory = [memory_of(lambda own=own: write(*own)) for own in ((url, 1), (url, 5), (folder, 1))]  # type: ignore[misc]
            times = medians(
                {"ours": lambda: write(url), "puts": lambda: [obstore.put(store, uuid.uuid4().hex, s) for s in shards]},
                5,
            )
        finally:
            server.kill()
    yield Figure("NpzWriter to a bucket vs obstore's bare puts of the same bytes", *times.values(), at_most=1.5)
    yield Figure("the memory that it adds for five times the rows", memory[1], memory[0], "MiB", at_most=1.2)
    yield Figure("the memory that it adds, vs writing to a folder", memory[0], memory[2], "MiB", at_most=2)
