"""A small Llama, and each way to shard it."""

import copy

import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def llama(width=64, vocabulary=52, blocks=2):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": blocks,
        "vocab_size": vocabulary,
    }
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4, mlp_bias=True)
    model = transformers.LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        nn.init.normal_(weight, "norm" in name, 0.1)
    return model


def tokens(count, length=9):
    ids = torch.randint(1, 50, (count, length), generator=torch.Generator().manual_seed(1))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(length) < length - torch.arange(count)[:, None] % 3).long(),
    }


def tensor_parallel(model, mesh, **changes):
    plan = {f"model.layers.{n}.{name}": ColwiseParallel() for n in range(len(model.model.layers)) for name in COLUMNS}
    plan |= {f"model.layers.{n}.{name}": RowwiseParallel() for n in range(len(model.model.layers)) for name in ROWS}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(copy.deepcopy(model), mesh, {**plan, **changes})


def fsdp(model, mesh, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, **options)
    return model


class Split(nn.Module):
    """A linear layer as Megatron has it: some of the rows or columns, and its own collectives."""

    def __init__(self, whole, group, by_rows):
        super().__init__()
        self.group, self.reduces = group, by_rows

        def own(weight, axis):
            return nn.Parameter(weight.data.chunk(group.size(), axis)[group.rank()].clone())

        self.weight = own(whole.weight, int(by_rows))
        self.bias = whole.bias if by_rows or whole.bias is None else own(whole.bias, 0)

    def forward(self, x):
        x = x @ self.weight.T
        if self.reduces:
            dist.all_reduce(x, group=self.group)
        return x if self.bias is None else x + self.bias


class Head(Split):
    """The vocabulary is padded, so that it divides among the ranks."""

    def __init__(self, whole, group):
        padded = copy.deepcopy(whole)
        padded.weight.data = nn.functional.pad(whole.weight.data, (0, 0, 0, -whole.out_features % 8))
        super().__init__(padded, group, by_rows=False)
        self.size = whole.out_features

    def forward(self, x):
        parts = [super(Head, self).forward(x) for _ in range(self.group.size())]
        dist.all_gather(parts, parts[0].clone(), self.group)
        return torch.cat(parts, -1)[..., : self.size]


def by_own_code(model, group):
    model = copy.deepcopy(model)
    for block in model.model.layers:
        for name in (*COLUMNS, *ROWS):
            block.set_submodule(name, Split(block.get_submodule(name), group, name in ROWS))
    model.lm_head = Head(model.lm_head, group)
    return model
