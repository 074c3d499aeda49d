import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from isoeval_torch.sharding import TorchSharding

sharding = TorchSharding()
X = torch.ones(1)


def reported(call):
    seen = []

    def refuse(ranks, gathers):
        seen.append((list(ranks), gathers))
        raise InterruptedError

    with sharding.watch(refuse), pytest.raises(InterruptedError):
        call()
    return seen


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_each_collective_is_reported(world):
    calls = {
        "all_gather": lambda: dist.all_gather([X], X),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(X, X),
        "all_gather of the group": lambda: world._allgather_base(X, X),
        "all_reduce": lambda: dist.all_reduce(X),
        "all_to_all": lambda: dist.all_to_all([X], [X]),
        "all_to_all_single": lambda: dist.all_to_all_single(X, X),
        "gather": lambda: dist.gather(X, [X]),
        "scatter": lambda: dist.scatter(X, [X]),
        "reduce": lambda: dist.reduce(X, 0),
        "reduce_scatter of the group": lambda: world._reduce_scatter_base(X, X),
        "send": lambda: world.send([X], 5, 0),
        "recv": lambda: world.recv([X], 5, 0),
    }
    assert {name: reported(call) for name, call in calls.items()} == {
        name: [([0], name.startswith("all_gather"))] for name in calls
    }


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_functional_collective_is_reported_however_it_names_its_group(mesh):
    for group in (mesh, (mesh, 0), mesh.get_group(), mesh.get_group().group_name, [0]):
        assert reported(lambda group=group: functional.all_reduce(X, "sum", group)) == [([0], False)]


def test_a_tensor_parallel_buffer_and_a_layer_under_fsdp_count(mesh):
    holder = nn.Module()
    holder.register_buffer("table", distribute_tensor(torch.ones(2), mesh, [Shard(0)]))
    assert sharding.ranks_of(nn.Sequential(holder)) == ({0}, {0}, [])
    assert sharding.ranks_of(nn.Linear(1, 1)) is None
    net = fully_shard(nn.Sequential(inner := fully_shard(nn.Linear(2, 2), mesh=mesh)), mesh=mesh)
    assert sharding.ranks_of(net) == ({0}, {0}, [inner])
    assert isinstance(inner.weight, DTensor)


def joins(tensor):
    """Return whether ``joined`` makes a whole of a tensor, and does not give it back as it is."""
    return sharding.joined(tensor) is not tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plain_part_is_remembered_unless_it_is_an_addend(mesh, mode):
    with mode(), sharding.tracking():
        part, addend = (DTensor.from_local(torch.ones(2), mesh, [own]).to_local() for own in (Shard(0), Partial()))
        wrap = sharding.part_of(part).wrap
        assert list(map(joins, (part, addend, wrap(torch.ones(2)), wrap(torch.ones(3))))) == [True, False, True, False]
        assert not joins(sharding.part_of(addend).wrap(torch.ones(2)))


def test_a_part_that_was_changed_is_a_part_no_more(mesh):
    with torch.no_grad(), sharding.tracking():
        part = DTensor.from_local(torch.ones(2), mesh, [Shard(0)]).to_local()
    part += 1
    assert not joins(part)


def test_another_part_gets_the_layout_of_the_whole_without_a_collective(mesh):
    whole = DTensor.from_local(torch.ones(2, 3).T, mesh, [Shard(0)], shape=torch.Size([5, 2]), stride=(1, 5))
    with sharding.watch(lambda *_: pytest.fail("It made a collective.")):
        twin = sharding.part_of(whole).wrap(torch.ones(3, 2))
    assert (twin.shape, twin.stride(), twin.placements) == (whole.shape, whole.stride(), whole.placements)


def test_a_pending_result_is_waited_for(world):
    for take in (sharding.joined, lambda tensor: sharding.part_of(tensor).tensor):
        assert type(take(functional.all_reduce(X, "sum", world))) is torch.Tensor


def test_a_compiler_does_not_see_an_interception():
    layer, seen = nn.Linear(1, 1), []
    undo = sharding.intercept(layer, lambda call, args, kwargs: seen.append(1) or call(*args, **kwargs))
    compiled = torch.compile(lambda x: layer._call_impl(x), backend="eager")
    assert torch.equal(compiled(X), layer(X))
    undo()
    assert seen == [1]
