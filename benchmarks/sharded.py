"""A Llama of 4 blocks, 512 wide, on two ranks over gloo: 192 × 128 tokens in batches of 4, into a folder."""

import multiprocessing
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import Figure, medians

import isoeval

sys.path.append(str(Path(__file__).parent.parent))
from tests.sharded.scenarios.models import fsdp, llama, tensor_parallel, tokens


def on_rank(folder: str, rank: int) -> dict[str, dict[str, float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    mesh, whole, data = torch.distributed.init_device_mesh("cpu", (2,)), llama(512, 512, 4), tokens(192, 128)
    whole.config.use_cache = False

    def ours(model: Any) -> None:
        out = isoeval.gather(f"{folder}/{uuid.uuid4().hex}")[0]
        isoeval.evaluate(model, data, out=out, batch_size=4, progress=False)

    @torch.no_grad()
    def bare(model: Any, starts: range) -> None:
        for start in starts:
            model(**{name: rows[start : start + 4] for name, rows in data.items()}).logits.sum().item()

    found = {}
    for name, model, starts in (
        ("tensor parallel", tensor_parallel(whole, mesh), range(0, 192, 4)),
        ("FSDP2", fsdp(whole, mesh), range(4 * rank, 192, 8)),
    ):
        found[name] = medians({"ours": partial(ours, model), "bare": partial(bare, model, starts)}, rounds=7)
    torch.distributed.destroy_process_group()
    return found


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        found, _ = pool.map(on_rank, [folder] * 2, range(2))
    for name, times in found.items():
        yield Figure(f"evaluate, {name} vs a bare loop over the same batches", *times.values(), at_most=1.1)
