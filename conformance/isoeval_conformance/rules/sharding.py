"""Rules for sharded models. Each function runs on every rank."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from isoeval.models.weights import weights_of
from isoeval.plugin_api import Array
from isoeval.ranks.gather import gather
from isoeval_conformance.expectations import expect_close, expect_equal, expect_refusal
from isoeval_conformance.inputs import model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

_WEIGHT = np.random.default_rng(0).normal(size=(7, 12)).astype(np.float32)
_INPUT = np.random.default_rng(1).normal(size=(2, 12)).astype(np.float32)


def _host(subject: Subject, tensor: Any) -> Array:
    return subject.backend.tensors.to_host(tensor)


@rule("SHARD-001", "sharding", on_ranks=True, call="sharding.watch(on_collective)")
def collectives_are_seen_before_they_run(subject: Subject) -> None:
    """Within the block, each collective is reported with its group's ranks, and an exception prevents it."""
    assert subject.launch is not None
    group, seen = subject.kit.subgroup([0, 1]), list[Any]()

    def refuse(ranks: Collection[int], gathers: bool) -> None:
        seen.append((sorted(ranks), gathers))
        raise ZeroDivisionError("The rule prevents this call.")

    for name, call in subject.kit.collective_calls(group).items() if subject.launch.rank < 2 else ():
        subject.given(f"{name} among the ranks 0 and 1")
        if subject.launch.rank == 0:  # If the call went through, it would meet the other rank's next one.
            with subject.backend.sharding.watch(refuse):
                expect_refusal(ZeroDivisionError, call)
            expect_equal(seen.pop(), ([0, 1], name.startswith("all_gather")))
        call()
        expect_equal({"reports after the block": seen}, {"reports after the block": []})


@rule("SHARD-002", "sharding", "modules", on_ranks=True, call="sharding.ranks_of(module), and its weights")
def a_sharded_model_tells_its_ranks_and_whole_weights(subject: Subject) -> None:
    """Ranks that split a layer's work share a batch, and those that share its weight only keep in step."""
    assert subject.launch is not None
    sharding, everyone = subject.backend.sharding, list(range(subject.launch.size))
    expect_equal(sharding.ranks_of(subject.kit.model(model_weights())), None)
    for name, model in subject.kit.sharded_models(_WEIGHT).items():
        subject.given(f"the kit's sharded model {name!r}")
        found = [sorted(ranks) for ranks in (sharding.ranks_of(model) or ())[:2]]
        expect_equal(found, [[subject.launch.rank] if name == "data" else everyone, everyone])
        (weight,) = weights_of(subject.backend, model).values()
        expect_equal((weight.is_sharded, weight.shape), (True, _WEIGHT.shape))
        expect_close(weight.read(), _WEIGHT, 0)
        weight.write(2 * _WEIGHT)
        expect_close(weight.read(), 2 * _WEIGHT, 0)


@rule("SHARD-003", "sharding", "modules", on_ranks=True, call="sharding.tracking(), joined(), part_of(), intercept()")
def outputs_are_joined_and_taken_apart(subject: Subject) -> None:
    """joined gives the whole output, part_of this rank's part, and intercept sees what the layer's caller does."""
    backend, expected = subject.backend, _INPUT @ _WEIGHT.T
    sharding, given, seen = backend.sharding, backend.tensors.from_host(_INPUT), list[Any]()

    def around(forward: Any, args: Any, kwargs: Any) -> Any:
        seen.append(forward(*args, **kwargs))
        return seen[-1]

    for name, model in subject.kit.sharded_models(_WEIGHT).items():
        subject.given(f"the kit's sharded model {name!r}")
        undo = sharding.intercept(model, around) or backend.modules.intercept(model, around)
        with backend.modules.inference(model), sharding.tracking():
            output = model(given)
        undo()
        expect_equal({"intercepted the output": seen.pop() is output}, {"intercepted the output": True})
        expect_close(_host(subject, sharding.joined(output)), expected, 1e-5)
        part = sharding.part_of(output)
        parts = gather(_host(subject, part.tensor)) or []
        whole = sum(parts) if name == "sum" else parts[0] if name == "data" else np.concatenate(parts, 1)
        expect_equal({"is_addend": part.is_addend}, {"is_addend": name == "sum"})
        expect_close(np.asarray(whole), expected, 1e-5)
        doubled = part.wrap(backend.tensors.from_host(2 * _host(subject, part.tensor)))
        expect_close(_host(subject, sharding.joined(doubled)), 2 * expected, 1e-5)


@rule("SHARD-004", "sharding", "modules", on_ranks=True, call="sharding.ranks_of(module).gathering")
def gathering_layers_are_named(subject: Subject) -> None:
    """The layers within a model that gather their own weights are named, share no batch, and stay sharded."""
    subject.given("the kit's gathering model")
    model = subject.kit.gathering_model(model_weights())
    found = subject.backend.sharding.ranks_of(model)
    layers, gathering = subject.backend.modules.layers(model), found.gathering if found else ()
    expect_equal([layer.path for layer in layers if any(layer.module is own for own in gathering)], ["conv", "fc"])
    expect_equal({"ranks with this batch": len(found.same_batch) if found else 0}, {"ranks with this batch": 1})
    expect_equal(
        [layer.path for layer in layers if "weight" in layer.weights and not layer.weights["weight"].is_sharded], []
    )
