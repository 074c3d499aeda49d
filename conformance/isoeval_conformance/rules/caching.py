"""Rules for caching the backend's modules."""

from __future__ import annotations

import copy
import itertools
import warnings
from functools import partial
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array
from isoeval_conformance.expectations import NotApplicable, expect, expect_close, expect_equal
from isoeval_conformance.inputs import array_of, model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import expect_outputs, new_model, weights_in
from isoeval_conformance.subject import Subject

NEEDS = ("caching", "modules", "tensors")


def _expect_counts(handle: isoeval.CacheHandle, hits: int = 0, misses: int = 0, bypasses: int = 0) -> None:
    counts = {name: getattr(handle.stats, name) for name in ("hits", "misses", "bypasses")}
    expect_equal(counts, {"hits": hits, "misses": misses, "bypasses": bypasses})


def _expect_result(subject: Subject, model: Any, x: Array, weights: dict[str, Array] | None = None) -> Any:
    result = model(subject.tensor(x))
    expect_close(subject.kit.values(result), model_outputs(weights or model_weights(), x))
    return result


def _doubled() -> dict[str, Array]:
    return {**model_weights(), "fc.weight": 2 * model_weights()["fc.weight"]}


@rule("GUARD-001", *NEEDS, call="model(x) after isoeval.cache_module(model, store)")
def repeats_are_hits(subject: Subject) -> None:
    """A cached module computes each input once, in memory and on disk, and a hit is on the device of a miss."""
    first, second = np.split(model_inputs(4), 2)
    for store in (isoeval.MemoryCache(), isoeval.DiskCache(subject.folder())):
        model = new_model(subject)
        subject.given(f"the inputs A, B, A, B, and a {type(store).__name__}")
        with isoeval.cache_module(model, store) as handle, subject.backend.modules.inference(model):
            results = [_expect_result(subject, model, x) for x in (first, second, first, second)]
        _expect_counts(handle, hits=2, misses=2)
        subject.expect_tensor(results[2], subject.kit.values(results[0]))
        expect_equal(subject.backend.device_of(results[2]), subject.backend.device_of(results[0]))


@rule("GUARD-002", *NEEDS, call="model(x) after isoeval.cache_module(model)")
def weight_changes_are_seen(subject: Subject) -> None:
    """After every way of changing a weight, a cached module gives the new result."""
    for (way, double), verify in itertools.product(subject.kit.weight_updates().items(), ("full", "sampled")):
        model = new_model(subject)
        subject.given(f"the kit's model, cached with verify={verify!r}, before and after {way}")
        with isoeval.cache_module(model, verify=verify) as handle:
            for _ in range(2):
                expect_outputs(subject, model, model_weights())
            double(model)
            expect_outputs(subject, model, _doubled())
        _expect_counts(handle, hits=1, misses=2)


@rule("GUARD-003", *NEEDS, call="caching.watch(tensors)()")
def watching_reads_content(subject: Subject) -> None:
    """watch holds while tensors of any layout stay as they are, and fails once a quarter of one is overwritten."""
    subject.require_mutable()
    others = [tensor for tensor, _ in (*subject.plain_tensors(["float32", "int8"]), *subject.oddities())]
    for shape in ((4,), (64, 64), (300, 1000)):
        for start in (0, shape[0] // 2, shape[0] * 3 // 4):
            subject.given(f"a tensor of shape {shape} among others, with a quarter overwritten from row {start}")
            array = np.ones(shape, "float32")
            tensor = subject.tensor(array)
            holds = subject.backend.caching.watch([*others, tensor, subject.tensor(array_of("int8", (3,)))])
            expect_equal({"unchanged": holds()}, {"unchanged": True})
            array[start : start + shape[0] // 4] = 2
            subject.kit.overwrite(tensor, array)
            expect_equal({"unchanged": holds()}, {"unchanged": False})


@rule("GUARD-004", *NEEDS, call="caching.is_training(), and model(x) once it is cached")
def training_gradients_and_hooks_bypass(subject: Subject) -> None:
    """A call is computed if a layer trains, if a weight needs a gradient, or if a layer has a hook, which runs."""
    model, x, fired = new_model(subject), subject.tensor(model_inputs()), []
    handle = isoeval.cache_module(model)
    expect_outputs(subject, model, model_weights())
    subject.given("the kit's model in training mode, and within inference")
    modes = [subject.backend.caching.is_training(model)]
    with subject.backend.modules.inference(model):
        modes.append(subject.backend.caching.is_training(model))
    expect_equal({"is_training": modes}, {"is_training": [True, False]})
    subject.given("a call in training mode, after the same call in evaluation mode")
    with subject.backend.modules.inference(None):
        model(x)
    _expect_counts(handle, misses=1, bypasses=1)
    model = new_model(subject)
    subject.given("a call with gradients on, after the same call with gradients off")
    subject.kit.freeze(model, "")
    needed = subject.kit.needs_gradient(model(x))
    isoeval.cache_module(model)
    expect_outputs(subject, model, model_weights())
    expect_equal({"needs a gradient": subject.kit.needs_gradient(model(x))}, {"needs a gradient": needed})
    subject.given("a call after a hook was put on a layer")
    subject.kit.hook(model, "flat", lambda: fired.append(True))
    expect_outputs(subject, model, model_weights())
    expect(len(fired) == 1, f"the hook ran {len(fired)} times", "once")


@rule("GUARD-005", *NEEDS, call="model(x) after isoeval.cache_module(model)")
def numeric_settings_are_in_the_key(subject: Subject) -> None:
    """A result is not used under other numeric settings."""
    model = new_model(subject)
    with isoeval.cache_module(model) as handle, subject.backend.modules.inference(model):
        _expect_result(subject, model, model_inputs())
        for setting, switched in subject.kit.numeric_switches().items():
            subject.given(f"the same call with {setting} changed")
            with switched():
                model(subject.tensor(model_inputs()))
            expect_equal({"hits": handle.stats.hits}, {"hits": 0})


@rule("GUARD-006", *NEEDS, call="copy.deepcopy(model)(x), handle.remove()")
def copies_are_uncached(subject: Subject) -> None:
    """A cached module's copy is uncached and uses its own weights, and remove() leaves no attribute behind."""
    model = new_model(subject)
    before = set(vars(model))
    with isoeval.cache_module(model) as handle:
        expect_outputs(subject, model, model_weights())
        subject.given("a deep copy of a cached model, with other weights")
        copied = copy.deepcopy(model)
        weights_in(subject, copied)["fc.weight"].write(_doubled()["fc.weight"])
        expect_outputs(subject, copied, _doubled())
        expect_equal(set(vars(copied)), before)
    expect_outputs(subject, model, model_weights())
    _expect_counts(handle, misses=1)
    expect_equal(set(vars(model)), before)


@rule("GUARD-007", *NEEDS, call="model(x) after cache_module(model, per_sample=True)")
def rows_are_cached_apart(subject: Subject) -> None:
    """With per_sample, only the missing rows are computed, and the result is in order."""
    model, x = new_model(subject), model_inputs(6)
    subject.given("the rows 0 to 3, then 5, 2, 4, 0, 5")
    with isoeval.cache_module(model, per_sample=True) as handle, subject.backend.modules.inference(model):
        _expect_result(subject, model, x[:4])
        result = _expect_result(subject, model, x[[5, 2, 4, 0, 5]])
    _expect_counts(handle, hits=3, misses=6)
    expect_equal(subject.backend.device_of(result), subject.backend.device(subject.device))


@rule("GUARD-008", *NEEDS, call="caching.random_state()")
def random_draws_show(subject: Subject) -> None:
    """The random state changes when a number is drawn, and only then."""
    before = subject.backend.caching.random_state()
    expect(subject.backend.caching.random_state() == before, "another state with no draw", "the same state")
    subject.kit.draw()
    expect(subject.backend.caching.random_state() != before, "the same state after a draw", "another state")


@rule("GUARD-009", *NEEDS, call="traced(x), where a part is cached")
def tracers_see_the_computation(subject: Subject) -> None:
    """A compiler or exporter sees what a cached model or layer computes, and not a stored result."""
    if not subject.kit.tracers():
        raise NotApplicable("its kit knows no compiler or exporter")
    first, second = np.split(model_inputs(4), 2)
    for name, trace in subject.kit.tracers().items():
        for part in ("fc", ""):
            model = new_model(subject)
            subject.given(f"{name} of the kit's model, with {part or 'all of it'} cached, on another input")
            isoeval.cache_module(getattr(model, part) if part else model)
            with subject.backend.modules.inference(model):
                _expect_result(subject, model, first)
                traced = trace(model, subject.tensor(first))
                for x in (first, second):
                    _expect_result(subject, traced, x)


@rule("GUARD-010", *NEEDS, call="model(x) after isoeval.cache_module(model)")
def observers_see_every_call(subject: Subject) -> None:
    """Whatever else watches a model's calls, such as a pre-hook, sees a call whose result is in the cache."""
    for name, observing in subject.kit.observers().items():
        model, fired = new_model(subject), list[bool]()
        subject.given(f"three calls of the kit's model, the second with {name}")
        with isoeval.cache_module(model) as handle:
            expect_outputs(subject, model, model_weights())
            with observing(model, partial(fired.append, True)):
                expect_outputs(subject, model, model_weights())
            expect_outputs(subject, model, model_weights())
        expect(bool(fired), "it saw nothing", "it sees the call")
        _expect_counts(handle, hits=1, misses=1, bypasses=1)


@rule("GUARD-011", *NEEDS, call="caching.needs_gradient(tensors), and model(x) once it is cached")
def gradients_of_inputs_flow(subject: Subject) -> None:
    """A frozen model is cached with gradients on, but not for an input that needs a gradient."""
    model = new_model(subject)
    subject.kit.freeze(model, "")
    x = subject.kit.with_gradient(model, model_inputs())
    subject.given("a frozen model, twice on a plain input, and then on an equal one that needs a gradient")
    with isoeval.cache_module(model) as handle:
        for _ in range(2):
            _expect_result(subject, model, model_inputs())
        expect_equal({"needs a gradient": subject.kit.needs_gradient(model(x))}, {"needs a gradient": True})
    _expect_counts(handle, hits=1, misses=1, bypasses=1)


@rule("GUARD-012", *NEEDS, call="caching.settings_of(), and model(x) once it is cached")
def attributes_are_in_the_key(subject: Subject) -> None:
    """An equal model that was built later gets hits from a disk cache, and a changed attribute gives a new result."""
    store = isoeval.DiskCache(subject.folder())
    for hits in (0, 1):
        with isoeval.cache_module(model := new_model(subject), store) as handle:
            expect_outputs(subject, model, model_weights())
        _expect_counts(handle, hits=hits, misses=1 - hits)
    with isoeval.cache_module(model, store):
        expect_outputs(subject, model, model_weights())
        subject.given("the kit's model, after the epsilon of norm was set to 1")
        subject.kit.set_epsilon(model, 1.0)
        expect_outputs(subject, model, {**model_weights(), "norm.running_var": model_weights()["norm.running_var"] + 1})


@rule("GUARD-013", *NEEDS, call="caching.watch(tensors)()")
def noted_changes_are_seen(subject: Subject) -> None:
    """watch fails after each change that the framework notes, also of one element of a large tensor."""
    for name, change in subject.kit.tensor_changes().items():
        subject.given(f"ones of shape (700, 700), and {name}")
        tensor = subject.tensor(np.ones((700, 700), "float32"))
        holds = subject.backend.caching.watch([subject.tensor(array_of("int8", (3,))), tensor])
        before = holds()
        change(tensor)
        expect_equal({"holds before": before, "after": holds()}, {"holds before": True, "after": False})


@rule("GUARD-014", *NEEDS, call="model(x) after isoeval.cache_module(model)")
def unusual_state_gives_no_stale_result(subject: Subject) -> None:
    """Models whose scripted, packed or derived state differs get their own results from one store."""
    x, store = subject.tensor(np.ones((3, 4), "float32")), isoeval.MemoryCache()
    for name, make in subject.kit.odd_models().items():
        subject.given(name)
        for model in (make(1), make(2)):
            with warnings.catch_warnings(), subject.backend.modules.inference(model):
                warnings.simplefilter("ignore", isoeval.IsoevalWarning)  # It may bypass.
                expected = isoeval.fingerprint(model(x))
                with isoeval.cache_module(model, store):
                    expect_equal([isoeval.fingerprint(model(x)) for _ in range(2)], [expected] * 2)


@rule("GUARD-015", *NEEDS, call="caching.watch_memory(tensors)()")
def moved_memory_is_seen(subject: Subject) -> None:
    """watch_memory holds while tensors stay as they are, and fails once one has other memory or another layout."""
    for name, move in subject.kit.tensor_moves().items():
        subject.given(f"ones of shape (4, 4) among others, and {name}")
        others = [subject.tensor(array_of("int8", shape)) for shape in ((0, 2), (), (3,))]
        holds = subject.backend.caching.watch_memory([*others, tensor := subject.tensor(np.ones((4, 4), "float32"))])
        before = holds()
        move(tensor)
        expect_equal({"holds before": before, "after": holds()}, {"holds before": True, "after": False})


@rule("GUARD-016", *NEEDS, call="caching.gradient_of(tensor)")
def held_gradients_are_found(subject: Subject) -> None:
    """gradient_of gives the gradient that a backward pass has left in a tensor, and None for a tensor without one."""
    subject.require_member("caching", "gradient_of")
    caching, gradient = subject.backend.caching, model_inputs()
    subject.given("a tensor that holds a gradient")
    found = caching.gradient_of(subject.kit.holding_gradient(gradient))
    expect(found is not None, "None", "its gradient")
    subject.expect_tensor(found, gradient)
    subject.given("a plain tensor, and a result of the kit's model")
    plain = subject.tensor(gradient)
    expect_equal([caching.gradient_of(tensor) for tensor in (plain, new_model(subject)(plain))], [None, None])


@rule("GUARD-017", *NEEDS, call="caching.hooks_of(layer), and model(x) once it is cached")
def replaced_layers_and_new_hooks_are_seen(subject: Subject) -> None:
    """hooks_of gives the containers that a later hook lands in, and a replaced layer gives a new result."""
    model = new_model(subject)
    subject.given("the hooks of fc, before and after one is registered")
    containers = subject.backend.caching.hooks_of(model.fc)
    before = sum(map(len, containers))
    subject.kit.hook(model, "fc", lambda: None)
    expect_equal({"new hooks": sum(map(len, containers)) - before}, {"new hooks": 1})
    model, other = new_model(subject), new_model(subject, _doubled())
    subject.given("the kit's model, after its fc was replaced by that of another")
    with isoeval.cache_module(model):
        expect_outputs(subject, model, model_weights())
        model.fc = other.fc
        expect_outputs(subject, model, _doubled())
