"""What each of torch's ranks does in the tests. A scenario passes if no assertion in it fails."""

import copy
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import isoeval
from isoeval import DataError, ModelError, RankError, compare, evaluate, locate
from tests.sharded.scenarios.models import by_own_code, fsdp, llama, tensor_parallel, tokens

WHOLE, DATA = llama(), tokens(23)


def shardings():
    """Return each kind of sharding: a model, its options, and how many ranks share a batch."""
    line = dist.init_device_mesh("cpu", (SIZE,))
    found = {"fsdp": (fsdp(llama(), line), {}, 1), "tp": (tensor_parallel(WHOLE, line), {}, SIZE)}
    for name, local in (("a part of the logits", True), ("sharded logits", False)):
        found[name] = tensor_parallel(WHOLE, line, lm_head=ColwiseParallel(use_local_output=local)), {}, SIZE
    found["own code"] = by_own_code(WHOLE, dist.group.WORLD), {"model_group": dist.group.WORLD}, SIZE
    if not RANK:
        WHOLE.save_pretrained(FOLDER / "llama")
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=SIZE)
    found["tp_plan"] = type(WHOLE).from_pretrained(FOLDER / "llama", distributed_config=config), {}, SIZE
    if SIZE == 4:
        square = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        pair = square["tensor"].get_group()
        found["hsdp"] = fsdp(llama(), square), {}, 1
        found["replicated tp"] = tensor_parallel(WHOLE, square["tensor"]), {}, 2
        found["fsdp and tp"] = fsdp(tensor_parallel(WHOLE, square["tensor"]), square["data"]), {}, 2
        found["fsdp and own code"] = fsdp(by_own_code(WHOLE, pair), square["data"]), {"model_group": pair}, 2
    return found


def evaluating():
    expected = evaluate(WHOLE, DATA, batch_size=5, group=False)
    stream = [
        {"index": np.arange(23)[n : n + 5], **{k: v[n : n + 5] for k, v in DATA.items()}} for n in range(0, 23, 5)
    ]
    for name, (model, options, sharing) in shardings().items():
        own_batches = stream[RANK // sharing :: SIZE // sharing]
        for data, size, limit in ((DATA, 5, None), (iter(own_batches), None, None), (DATA, 5, 3)):
            run = evaluate(model, data, batch_size=size, limit=limit, timeout=60, **options)
            np.testing.assert_allclose(run.read("logits"), expected.read("logits")[:limit], atol=2e-5, err_msg=name)
        assert run.provenance["model_ranks"] == sharing, name
        assert run.provenance["weights"] == (None if options else expected.provenance["weights"]), name
        result = compare(WHOLE, model, data=DATA, **options)
        assert result, (name, result)
        found = locate(WHOLE, model, DATA, **options)
        assert found, (name, found)
        assert max(layer.error or 0 for layer in found.layers) < 2e-5, name
        if not options:
            run = evaluate(isoeval.load_model(lambda **x: model(**x).logits, backend="torch"), DATA, batch_size=5)  # noqa: B023
            np.testing.assert_allclose(run.read("output"), expected.read("logits"), atol=2e-5, err_msg=name)
    resuming()


def resuming():
    line, labels = dist.init_device_mesh("cpu", (SIZE,)), DATA["input_ids"].roll(-1, 1)
    data, seen = {**DATA, "labels": labels}, []
    options = {"inputs": {n: n for n in DATA}, "batch_size": 2, "metrics": "accuracy", "timeout": 60}

    def until_the_fifth(result, batch):
        seen.append(1 / (4 - len(seen)))
        return result

    with pytest.raises((ZeroDivisionError, RankError)):
        evaluate(tensor_parallel(WHOLE, line), data, out=FOLDER / "run", postprocess=until_the_fifth, **options)
    dist.barrier()
    assert 0 < len(isoeval.open_run(FOLDER / "run")) < 23
    run = evaluate(fsdp(llama(), line), data, out=FOLDER / "run", resume=True, **options)
    expected = evaluate(WHOLE, data, group=False, **options)
    assert run.metrics == expected.metrics
    assert compare(expected, run)
    options["model_group"] = dist.group.WORLD
    assert evaluate(by_own_code(WHOLE, dist.group.WORLD), data, out=FOLDER / "run", resume=True, **options).complete
    del options["model_group"]
    other = llama()
    other.lm_head.weight.data[-1] += 1
    with pytest.raises(isoeval.RunError, match="weights have changed"):
        evaluate(tensor_parallel(other, line), data, out=FOLDER / "run", resume=True, **options)


def refusing():
    line, x = dist.init_device_mesh("cpu", (SIZE,)), torch.ones(5, 4)
    for reduce in (dist.all_reduce, lambda x: functional.all_reduce(x, "sum", line)):
        with pytest.raises((ModelError, RankError), match=r"communicates among the ranks 0, 1.*model_group="):
            evaluate(lambda x: (reduce(x), x)[1], x, backend="torch", timeout=60)  # noqa: B023
    with pytest.raises(ModelError, match="model_group="):
        evaluate(by_own_code(WHOLE, dist.group.WORLD), DATA)
    with pytest.raises(ModelError, match="output 'logits' differs between ranks 0 and 1"):
        evaluate(
            tensor_parallel(WHOLE, line, lm_head=RowwiseParallel(input_layouts=Replicate(), output_layouts=Partial())),
            DATA,
        )
    model = tensor_parallel(WHOLE, line)
    with pytest.raises(DataError, match="have different batches"):
        evaluate(model, {**DATA, "index": np.arange(23) + 23 * RANK, "input_ids": DATA["input_ids"] + RANK})
    with pytest.raises((ZeroDivisionError, RankError), match="by zero"):
        evaluate(model, DATA, batch_size=2, postprocess=lambda result, _: result.logits + 1 // (RANK - 1), timeout=60)
    with pytest.raises(ModelError, match="searched as the candidate"):
        locate(model, WHOLE, DATA)
    with pytest.raises(ModelError, match="model_group="):
        locate(WHOLE, by_own_code(WHOLE, dist.group.WORLD), DATA)
    with pytest.raises((ModelError, RankError), match="communicates among"):
        evaluate(abs, x, backend="torch", postprocess=lambda y, _: (dist.all_reduce(y), y)[1], timeout=60)
    routing()
    # Each rank by itself, with more batches than the one before.
    alone = evaluate(fsdp(llama(), line), DATA, batch_size=2, limit=1 + 4 * RANK, group=False)
    np.testing.assert_allclose(alone.read("logits"), WHOLE(**DATA).logits.detach()[: 1 + 4 * RANK], atol=2e-5)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    def forward(self, x):
        return self.experts[int(x[0, 0])](x)


def routing():
    x, models = torch.tensor([[0.0, 1], [1, 2], [1, 3]]), [Routed(), Routed()]
    for expert in (expert for model in models for expert in model.experts):
        torch.distributed.fsdp.fully_shard(expert, mesh=dist.init_device_mesh("cpu", (SIZE,)))
    with pytest.raises(ModelError, match="depends on its batch"):
        evaluate(models[0], x, batch_size=1, batch_axis=0)
    rows = evaluate(models[1], x, batch_size=1, batch_axis=0, model_group=dist.group.WORLD).read("output")
    np.testing.assert_allclose(rows, torch.cat([Routed()(row[None]) for row in x]).detach(), atol=1e-6)


def faults():
    """Yield a faulty model, its options, the layer at fault, and words of its causes."""
    line, world, every = dist.init_device_mesh("cpu", (SIZE,)), dist.group.WORLD, "on ranks 0, 1"
    block, stated = "model.layers.1", {"model_group": world}
    bias, rows = WHOLE.model.layers[1].mlp.down_proj.bias.data, f"{block}.mlp.down_proj"
    model = tensor_parallel(WHOLE, line)
    model.get_submodule(rows).bias = nn.Parameter(DTensor.from_local(bias, line, [Partial()]))
    yield model, {}, rows, "its bias is added on every rank"
    model = tensor_parallel(WHOLE, line, **{rows: RowwiseParallel(output_layouts=Partial())})
    yield model, {}, rows, "an all-reduce is missing"
    model = by_own_code(WHOLE, world)
    model.get_submodule(f"{block}.self_attn.o_proj").reduces = False
    yield model, stated, f"{block}.self_attn.o_proj", "an all-reduce is missing"
    heads = WHOLE.model.layers[1].self_attn.q_proj.weight.data.view(8, -1, 64)[RANK::SIZE].flatten(0, 1)
    for model, options in ((tensor_parallel(WHOLE, line), {}), (by_own_code(WHOLE, world), stated)):
        weight = model.get_submodule(f"{block}.self_attn.q_proj").weight.data
        (weight if options else weight.to_local()).copy_(heads)
        yield model, options, f"{block}.self_attn.q_proj", every
    model = by_own_code(WHOLE, world)
    model.get_submodule(rows).reduces = False
    yield model, stated, rows, "an all-reduce is missing"
    model = by_own_code(WHOLE, world)
    model.lm_head.size = None
    yield model, stated, "lm_head", "padding"
    model = by_own_code(WHOLE, world)
    model.get_submodule(f"{block}.mlp.up_proj").weight.data *= 1.01 if RANK == 1 else 1
    yield model, stated, f"{block}.mlp.up_proj", "on rank 1"
    model = tensor_parallel(WHOLE, line)
    model.model.layers[0].self_attn.scaling *= 2 if RANK == 1 else 1
    yield model, {}, "model.layers.0.self_attn", "on rank 1"
    model = by_own_code(WHOLE, world)
    model.lm_head = copy.deepcopy(WHOLE.lm_head)
    model.model.norm.variance_epsilon *= 1e5 if RANK == 1 else 1
    yield model, stated, "model.norm", "on rank 1"


def locating():
    if not RANK:
        isoeval.record(WHOLE, DATA, out=FOLDER / "recording")
    dist.barrier()
    assert locate(FOLDER / "recording", tensor_parallel(WHOLE, dist.init_device_mesh("cpu", (SIZE,))))
    for model, options, layer, words in faults():
        assert not compare(WHOLE, model, data=DATA, **options), layer
        for found in (locate(WHOLE, model, DATA, **options), locate(FOLDER / "recording", model, **options)):
            assert [own.layer for own in found.findings] == [layer], found
            assert words in " ".join(found.findings[0].causes), found
    later_reduced()
    low_precision()


def later_reduced():
    """A layer may leave its sum to the code around it, and a fault elsewhere is still named alone."""

    def reduced(block, args, output):
        dist.all_reduce(output)
        return output

    model = by_own_code(WHOLE, dist.group.WORLD)
    for block in model.model.layers:
        block.self_attn.o_proj.reduces = block.mlp.down_proj.reduces = False
        bias, block.mlp.down_proj.bias = block.mlp.down_proj.bias.data, None
        block.mlp.register_forward_hook(lambda block, args, output, bias=bias: reduced(block, args, output) + bias)
        block.self_attn.register_forward_hook(lambda block, args, output: (reduced(block, args, output[0]), None))
    assert locate(WHOLE, model, DATA, model_group=dist.group.WORLD)
    model.model.norm.weight.data *= 2
    assert [own.layer for own in locate(WHOLE, model, DATA, model_group=dist.group.WORLD).findings] == ["model.norm"]


def low_precision():
    line, narrow = dist.init_device_mesh("cpu", (SIZE,)), llama().bfloat16()
    for shard in (lambda model: tensor_parallel(model, line), lambda model: fsdp(copy.deepcopy(model), line)):
        result = compare(WHOLE, model := shard(narrow), data=DATA)
        assert result, result
        assert result.float32, result
        model.model.layers[0].self_attn.scaling *= 1.02
        found = locate(WHOLE, model, DATA)
        assert [own.layer for own in found.findings] == ["model.layers.0.self_attn"], found
    mixed = fsdp(llama(), line, mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16))
    assert "without mixed precision" in compare(WHOLE, mixed, data=DATA).problems[0]
    assert compare(WHOLE, mixed, data=DATA, check_float32=False)


def compiled():
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(12, 8)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), dist.init_device_mesh("cpu", (SIZE,)), plan)
    rows = evaluate(torch.compile(model, backend="aot_eager"), x, batch_size=4).read("output")
    np.testing.assert_allclose(rows, whole(x).detach(), atol=1e-5)


if __name__ == "__main__":
    FOLDER, RANK, SIZE = Path(sys.argv[3]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{FOLDER}/group", rank=RANK, world_size=SIZE)
    warnings.filterwarnings("ignore", "Outputs that cannot be stored")
    for scenario in sys.argv[2].split(","):
        globals()[scenario]()
    dist.barrier()
    dist.destroy_process_group()
