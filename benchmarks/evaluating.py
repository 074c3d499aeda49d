"""evaluate beside a bare loop on ResNet-18, and mode="auto" beside the fixed modes."""

import runpy
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import Figure, medians

import isoeval

EXAMPLES = Path(__file__).parent.parent / "examples"
# Paddle's eager convolutions are several times slower on a CPU, so it gets fewer.
IMAGES, BATCH = {"torch": 128, "Paddle": 16, "ONNX Runtime": 256}, 8
BURST = 20


def overhead(folder: Path) -> Iterator[Figure]:
    import onnxruntime
    import paddle

    models = runpy.run_path(str(EXAMPLES / "resnet18" / "models.py"))
    original, port = models["torch_net"](), models["paddle_net"]()
    images = np.resize(models["photos"]()["image"], (max(IMAGES.values()), 3, 224, 224))
    onnx_file = runpy.run_path(str(EXAMPLES / "digits" / "export.py"))["export"](original, port, images[:2], folder)[2]
    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    engines = {
        "torch": (original, torch.no_grad()(lambda x: original(torch.from_numpy(x)).numpy())),
        "Paddle": (models["paddle_net"](), paddle.no_grad()(lambda x: port(paddle.to_tensor(x)).numpy())),
        "ONNX Runtime": (isoeval.load_model(onnx_file), lambda x: session.run(None, {"image": x})[0]),
    }
    for name, (model, bare) in engines.items():
        yield side_by_side(name, model, bare, images[: IMAGES[name]], folder / "run", 1.02)


def side_by_side(name: str, model: Any, bare: Callable[[Any], Any], images: Any, out: Path, goal: float) -> Figure:
    """The engine's speed drifts by more than isoeval adds, so a bare call follows each batch, and is timed apart."""
    ratios, spent, expected = [], [], []

    def bare_call(outputs: Any, batch: Any) -> Any:
        start = time.perf_counter()
        expected.append(bare(batch))
        spent.append(time.perf_counter() - start)
        return outputs

    for _ in range(4):
        shutil.rmtree(out, ignore_errors=True)
        del spent[:], expected[:]
        start = time.perf_counter()
        run = isoeval.evaluate(model, images, out=out, batch_size=BATCH, postprocess=bare_call)
        ratios.append(((time.perf_counter() - start - sum(spent)) * 1000, sum(spent) * 1000))
        isoeval.assert_same(np.concatenate(expected), run)
    ours, theirs = sorted(ratios[1:], key=lambda pair: pair[0] / pair[1])[1]
    return Figure(f"{name}, {len(images)} images into a folder, vs a bare loop", ours, theirs, at_most=goal)


def per_batch(size: int, metric: str) -> Figure:
    random = np.random.default_rng(0)
    x, labels = random.random((50_000, 10), "float32"), random.integers(10, size=50_000)
    starts = range(0, len(x), size)

    def ours() -> float:
        run = isoeval.evaluate(lambda rows: 2 * rows, (x, labels), metrics={"score": metric}, batch_size=size)
        return run.metrics["score"]

    def bare() -> float:
        return sum(((2 * x[at : at + size]).argmax(1) == labels[at : at + size]).sum() for at in starts) / len(x)

    assert abs(ours() - bare()) < 1e-9
    ms = medians({"ours": ours, "bare": bare})
    title = f"a batch of {size} of 50,000 × 10 with {metric}, beyond a bare loop, vs the goal"
    return Figure(title, (ms["ours"] - ms["bare"]) * 1000 / len(starts), 150, "µs", at_most=1)


class Pointwise(torch.nn.Module):
    """Many passes over memory, which a compiler fuses into one."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(8):
            x = (x * 1.01 + 0.1).abs() - 0.05
        return x.sum(1)


def auto(title: str, net: Any, x: Any) -> Figure:
    models = {mode: isoeval.load_model(net, mode=mode) for mode in ("eager", "compiled", "auto")}
    for _ in range(45):
        result = models["auto"](x)
    for model in models.values():
        isoeval.assert_same(result, model(x))
    # In bursts, since the first call after another mode's finds the processor's caches cold.
    bursts = {mode: lambda model=model: [model(x) for _ in range(BURST)] for mode, model in models.items()}
    ms = {mode: spent / BURST for mode, spent in medians(bursts, rounds=51).items()}
    (decision,) = models["auto"].decisions
    best = min(ms["eager"], ms["compiled"])
    said = f"auto chose {decision.mode} ({ms['eager']:.2f} eager, {ms['compiled']:.2f} compiled)"
    return Figure(f"{title}: {said}, vs the better", ms["auto"], best, at_most=1.05)


def figures() -> Iterator[Figure]:
    yield per_batch(32, "accuracy")
    yield per_batch(256, "accuracy")
    yield per_batch(256, "f1,average=micro")
    with tempfile.TemporaryDirectory() as folder:
        yield from overhead(Path(folder))
    yield auto("pointwise", Pointwise(), torch.rand(64, 16384))
    yield auto("one small linear layer", torch.nn.Linear(64, 64), torch.rand(8, 64))
