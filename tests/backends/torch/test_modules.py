import inspect
import warnings
from contextlib import contextmanager
from functools import reduce

import pytest
import torch
from torch import nn

from isoeval_torch.modules import TorchModules

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
modules = TorchModules()


class Affine(nn.Module):
    def forward(self, x: torch.Tensor, offset: float = 1.0, *, factor: torch.Tensor):
        return x * factor + offset


class Product(nn.Module):
    def forward(self, x, factor):
        return x * factor + 1


def test_data_parallelism_is_taken_off_within_a_compiled_model(world):
    net = nn.Linear(2, 2)
    assert modules.unwrap(torch.compile(nn.parallel.DistributedDataParallel(net), backend="eager")) is net
    compiled = torch.compile(net, backend="eager")
    assert modules.unwrap(compiled) is compiled


def test_fabrics_wrapper_keeps_its_precision_and_loses_its_data_parallelism(world):
    from lightning.fabric import Fabric

    wrapper = Fabric(accelerator="cpu", precision="64-true").setup(net := nn.Linear(2, 2))
    assert modules.unwrap(wrapper) is wrapper
    assert modules.forward_of(wrapper) == net.forward
    wrapper.add_module("_forward_module", parallel := nn.parallel.DistributedDataParallel(net))
    unwrapped = modules.unwrap(wrapper)
    assert (type(unwrapped), unwrapped._forward_module, wrapper._forward_module) == (type(wrapper), net, parallel)


def test_a_script_has_the_signature_of_its_source():
    def shown(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    forward = modules.forward_of(torch.jit.script(Affine()))
    assert shown(forward) == shown(Affine().forward)
    assert forward(torch.tensor(2), factor=torch.tensor(3)) == 7


def test_an_exported_module_takes_its_inputs_either_way_and_has_no_mode_to_set():
    x, factor = torch.tensor([2.0]), torch.tensor([3.0])
    exported = torch.export.export(Product(), (x,), {"factor": factor}).module()
    with modules.inference(exported):
        assert modules.as_function(exported)(x, factor) == modules.as_function(exported)(factor=factor, x=x) == 7
        assert exported.training
    traced = torch.fx.symbolic_trace(nn.ReLU())
    assert modules.as_function(traced) is traced


def test_a_frozen_script_runs_in_inference_and_gets_no_mode():
    frozen = torch.jit.freeze(torch.jit.script(nn.ReLU().eval()))
    with modules.watch_training_calls(pytest.fail), modules.inference(frozen):
        assert frozen(torch.tensor(-1.0)) == 0
    assert not hasattr(frozen, "training")


def test_a_module_that_ignores_train_still_gets_the_mode():
    deaf = type("Deaf", (nn.Dropout,), {"train": lambda self, mode: self})()
    with modules.inference(deaf):
        assert not deaf.training
    assert deaf.training


def test_threads_are_set_and_restored():
    before = torch.get_num_threads()
    with modules.threads(before + 1):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before


@contextmanager
def switched(path):
    """Turn one of the switches under torch.backends the other way."""
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, torch.backends)
    if name.endswith("_sdp"):
        before, put = getattr(owner, f"{name}_enabled")(), getattr(owner, f"enable_{name}")
    else:
        before, put = getattr(owner, name), lambda value: setattr(owner, name, value)
    put(not before if isinstance(before, bool) else "ieee" if before == "tf32" else "tf32")
    try:
        yield
    finally:
        put(before)


@pytest.mark.parametrize(
    "path",
    [
        *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic")),
        *(f"cuda.{name}_sdp" for name in ("flash", "mem_efficient", "math", "cudnn")),
        *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
        "cuda.matmul.allow_fp16_accumulation",
        *(f"{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
        *(f"mkldnn.{name}.fp32_precision" for name in ("matmul", "conv")),
    ],
)
def test_each_switch_of_a_kernel_shows_in_the_numeric_state(path):
    before = modules.numeric_state()
    with switched(path):
        assert modules.numeric_state() != before
    assert modules.numeric_state() == before


def test_the_numeric_state_names_a_default_device_and_the_dtype_of_autocast():
    before = modules.numeric_state()
    assert (before["autocast"], "default_device" in before) == ({}, False)
    with torch.device("meta"), torch.autocast("cpu", torch.float16):
        assert modules.numeric_state() == {**before, "default_device": "meta", "autocast": {"cpu": "float16"}}


def test_neither_a_replica_for_data_parallel_nor_a_compiler_sees_an_interception():
    layer, x, seen = nn.Linear(2, 2), torch.ones(2), []
    undo = modules.intercept(layer, lambda call, args, kwargs: seen.append(1) or call(*args, **kwargs))
    assert "forward" not in vars(layer._replicate_for_data_parallel())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(x)
    undo()
    assert seen == []


def test_a_function_is_compiled_with_its_options():
    compiled = modules.compile(torch.neg, {"backend": "eager"})
    assert (compiled.function(torch.ones(1)).item(), compiled.counts()["graphs"]) == (-1, 1)
