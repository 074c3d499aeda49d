"""isoeval on a GPU, beside the code that people write by hand. The models have random weights."""

import copy
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torchmetrics
import transformers
from timing import Figure, medians
from torch.utils.data import DataLoader, TensorDataset

import isoeval

WAYS = {"by default": None, "with overlap": True}


def timed(rounds: int, **ways: Callable[[], Any]) -> dict[str, float]:
    return medians({name: lambda way=way: (way(), torch.cuda.synchronize()) for name, way in ways.items()}, rounds)


def ours(*arguments: Any, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as out:
        return isoeval.evaluate(*arguments, out=out, device="cuda", metrics="accuracy", **options).metrics["accuracy"]


def both_ways(*arguments: Any, **options: Any) -> dict[str, Callable[[], float]]:
    return {way: partial(ours, *arguments, overlap=overlap, **options) for way, overlap in WAYS.items()}


def both_figures(name: str, ms: dict[str, float], peer: str, **goal: float) -> Iterator[Figure]:
    return (Figure(f"{name}, {way}", ms[way], ms[peer], **goal) for way in WAYS)


def usual(net: Any, batches: Iterable[Any], dtype: torch.dtype, classes: int) -> float:
    metric = torchmetrics.classification.MulticlassAccuracy(classes, average="micro", validate_args=False).cuda()
    kept = []
    for x, labels in batches:
        kept.append(net(x.cuda(non_blocking=True).to(dtype)))
        metric.update(kept[-1], labels.cuda(non_blocking=True))
    torch.cat(kept).cpu()
    return metric.compute().item()


def agree(*values: float) -> None:
    assert max(values) - min(values) < 1e-6, values


def images() -> Iterator[Figure]:
    x, labels = torch.rand(8192, 3, 224, 224), torch.randint(1000, (8192,))
    net = timm.create_model("resnet50").eval().cuda().bfloat16()
    loader = DataLoader(TensorDataset(x, labels), batch_size=256, num_workers=8, pin_memory=True)
    resident, batches = x[:256].cuda().bfloat16(), list(zip(x.split(256), labels.split(256), strict=True))
    ways = {
        **both_ways(net, (x, labels), batch_size=256),
        "usual": lambda: usual(net, batches, torch.bfloat16, 1000),
    }
    agree(*(way() for way in ways.values()))
    ms = timed(3, **ways, alone=lambda: [net(resident) for _ in batches])
    yield from both_figures("ResNet-50 bf16, 8,192 images in host arrays, vs the usual code", ms, "usual", at_least=1.5)
    yield from both_figures("the same, vs the GPU alone", ms, "alone")
    ms = timed(2, **both_ways(net, loader), usual=lambda: usual(net, loader, torch.bfloat16, 1000))
    yield from both_figures("the same from a loader with 8 workers, vs the usual code", ms, "usual", at_most=1)


def text() -> Iterator[Figure]:
    bert = transformers.BertForSequenceClassification(transformers.BertConfig()).eval().cuda().bfloat16()
    ids, labels = torch.randint(30_000, (32_768, 128)), torch.randint(2, (32_768,))
    resident, batches = ids[:256].cuda(), list(zip(ids.split(256), labels.split(256), strict=True))
    ways = {
        **both_ways(bert, (ids, labels), batch_size=256),
        "usual": lambda: usual(lambda x: bert(x).logits, batches, torch.int64, 2),
    }
    agree(*(way() for way in ways.values()))
    ms = timed(3, **ways, alone=lambda: [bert(resident) for _ in batches])
    yield from both_figures("BERT-base bf16, 32,768 x 128 tokens, vs the GPU alone", ms, "alone", at_most=1.05)
    yield from both_figures("the same, vs the usual code", ms, "usual")


def tokens() -> Iterator[Figure]:
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).eval().cuda().bfloat16()
    for rows in (64, 1024):
        ids = torch.randint(50_000, (rows, 512))

        def by_hand(ids: torch.Tensor = ids) -> float:
            parts = (part.cuda() for part in ids.split(16))
            return sum((gpt(part).logits.argmax(-1) == part).sum() for part in parts).item() / ids.numel()

        ways = {**both_ways(gpt, (ids, ids), batch_size=16, outputs=False), "usual": by_hand}
        agree(*(way() for way in ways.values()))
        ms = timed(5, **ways)
        name = f"GPT-2 bf16, token accuracy on {rows:,} x 512, vs the usual code"
        yield from both_figures(name, ms, "usual", at_most=1.2)


def cache() -> Iterator[Figure]:
    plain = timm.create_model("vit_base_patch16_224", num_classes=0).eval().cuda().bfloat16().requires_grad_(False)
    whole, rows, missing = (copy.deepcopy(plain) for _ in range(3))
    handles = [isoeval.cache_module(net, per_sample=net is rows) for net in (whole, rows, missing)]
    x, changing = torch.rand(2, 256, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    assert all(torch.equal(net(x), plain(x)) for net in (whole, whole, rows, rows))
    ms = timed(
        15,
        plain=lambda: plain(x),
        hit=lambda: whole(x),
        rows=lambda: rows(x),
        miss=lambda: missing(changing.uniform_()),
    )
    assert [handle.stats.misses for handle in handles[:2]] + [handles[2].stats.hits] == [1, 256, 0]
    yield Figure("cached ViT-B/16, 256 images: a hit, vs computing", ms["hit"], ms["plain"], at_least=10)
    yield Figure("the same with per_sample=True", ms["rows"], ms["plain"], at_least=5)
    yield Figure("the same, a miss", ms["miss"], ms["plain"], at_most=1.1)


def accumulating() -> Iterator[Figure]:
    rows = torch.rand(50_000, 1000, device="cuda")
    batches = [(index, rows[index.cuda()]) for index in torch.randperm(50_000).split(64)]

    def accumulated(overlap: bool | None) -> torch.Tensor:
        accumulator = isoeval.ResultsAccumulator(50_000, overlap=bool(overlap))
        for index, preds in batches:
            accumulator.update(index=index, preds=preds)
        return accumulator.accumulate()["preds"]

    def by_hand() -> torch.Tensor:
        whole = torch.zeros_like(rows)
        whole[torch.cat([index for index, _ in batches]).cuda()] = torch.cat([preds for _, preds in batches])
        return whole.cpu()

    ways = {way: partial(accumulated, overlap) for way, overlap in WAYS.items()}
    assert all(torch.equal(way(), by_hand()) for way in ways.values())
    ms = timed(5, **ways, usual=by_hand, fill=lambda: torch.empty(50_000, 1000).numpy().fill(1))
    yield from both_figures("accumulating 50,000 x 1,000 from the device, vs the usual code", ms, "usual", at_least=2)
    yield from both_figures("the same, vs only filling a new host array of that size", ms, "fill")


def llama_pair(width: int, inner: int, blocks: int) -> tuple[Any, Any, torch.Tensor]:
    """Return a Llama in bfloat16, its copy with eager attention, and 8 x 512 tokens."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": 128_256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    with torch.device("cuda"):
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    twin = copy.deepcopy(net)
    twin.set_attn_implementation("eager")
    return net, twin, torch.randint(128_000, (8, 512))


def large_models() -> Iterator[Figure]:
    net, twin, ids = llama_pair(2048, 8192, 16)
    for check, goal in ((isoeval.compare, 5), (isoeval.locate, 15)):
        start = time.perf_counter()
        assert check(net, twin, data=ids).passed
        name = f"{check.__name__} on a 1.5B Llama in bf16, 8 x 512 tokens, vs {goal} s"
        yield Figure(name, time.perf_counter() - start, goal, "s", at_most=1)
    del net, twin
    sides = llama_pair(4096, 14_336, 32)
    torch.cuda.reset_peak_memory_stats()
    assert isoeval.locate(*sides).passed
    peak = torch.cuda.max_memory_allocated() / 1e9
    yield Figure("the device memory of locate on an 8B Llama pair, vs 80 GB", peak, 80, "GB", at_most=1)


PARTS = (images, text, tokens, cache, accumulating, large_models)


def figures() -> Iterator[Figure]:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    warnings.filterwarnings("ignore", "The float32 inputs were cast")
    with torch.no_grad():
        for part in PARTS:
            yield from part()
