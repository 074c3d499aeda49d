"""A cached module never differs from an uncached twin, whatever is done to both."""

import copy

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import isoeval
from isoeval_conformance.inputs import model_inputs, model_weights
from isoeval_conformance.kit import find_kit
from tests.cache.holders import HOLDERS, VALUES
from tests.cache.nets import batch, forget_gradient, frozen, host, module


@pytest.mark.filterwarnings("ignore:No call of")
@pytest.mark.parametrize(("per_sample", "disk"), [(False, False), (False, True), (True, False)])
def test_a_cached_module_equals_its_twin(framework, per_sample, disk, tmp_path):
    kit, samples, totals = find_kit(framework).load()(), model_inputs(5), []
    seed = getattr(__import__(framework), "manual_seed", None) or __import__(framework).seed

    class Twins(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.nets = [frozen(kit.model(model_weights())) for _ in range(2)]
            store = isoeval.DiskCache(tmp_path, 2000) if disk else isoeval.MemoryCache(200)
            self.handle = isoeval.cache_module(self.nets[0], store, per_sample=per_sample)

        @rule(calls=st.lists(st.sampled_from([[0, 1], [1, 0], [2, 3, 4], [4, 4]]), min_size=2, max_size=5))
        def call(self, calls):
            for rows in calls:
                cached, plain = (host((seed(0), net(kit.tensor(samples[rows])))[1]) for net in self.nets)
                np.testing.assert_allclose(cached, plain, rtol=0, atol=1e-5 * abs(plain).max() * per_sample)
                cached[...] = 0

        @rule(way=st.sampled_from(list(kit.weight_updates())))
        def change_weights(self, way):
            for net in self.nets:
                net.fc.weight.requires_grad = True
                kit.weight_updates()[way](net)
                forget_gradient(net.fc.weight)
                net.fc.weight.requires_grad = False

        @rule(path=st.sampled_from(["norm", "drop"]))
        def train_for_a_step(self, path):
            for net in self.nets:
                getattr(net, path).train()
            self.call([[0, 1]])
            for net in self.nets:
                net.eval()

        @rule(shift=st.sampled_from([-1, 1]))
        def replace_a_layer(self, shift):
            for net in self.nets:
                net.conv = copy.deepcopy(net.conv)
                host(net.conv.bias)[...] += shift

        @rule()
        def clear(self):
            self.handle.clear()

        def teardown(self):
            totals.append(self.handle.stats)

    run_state_machine_as_test(Twins, settings=settings(max_examples=15, stateful_step_count=15))
    assert all(sum(getattr(stats, name) for stats in totals) for name in ("hits", "bypasses", "evictions"))


@pytest.mark.parametrize("verify", ["sampled", "full"])
def test_no_change_of_the_state_around_a_module_gives_a_stale_hit(framework, verify, tmp_path):
    names, totals = [name for name in HOLDERS if name != "a long list"], []

    class Surroundings(RuleBasedStateMachine):
        @initialize(chosen=st.lists(st.sampled_from(names), min_size=4, max_size=4, unique=True), disk=st.booleans())
        def build(self, chosen, disk):
            readers, self.writers = zip(*(HOLDERS[name]() for name in chosen), strict=True)
            captured, self.x = readers[:2], batch(framework, [0])
            self.read = lambda: repr([read() for read in readers])
            self.net = module(
                framework, lambda net, x: repr([read() for read in (*captured, *net.held)]), held=readers[2:]
            )
            self.handle = isoeval.cache_module(self.net, isoeval.DiskCache(tmp_path) if disk else None, verify=verify)

        @rule(number=st.integers(0, 3), value=st.sampled_from(VALUES))
        def change(self, number, value):
            self.writers[number](value)

        @invariant()
        def a_call_gives_the_present_state(self):
            assert self.net(self.x) == self.read()

        def teardown(self):
            totals.extend([self.handle.stats] if hasattr(self, "handle") else [])

    run_state_machine_as_test(Surroundings, settings=settings(max_examples=25, stateful_step_count=10))
    assert (sum(stats.hits for stats in totals) > 20, sum(stats.bypasses for stats in totals)) == (True, 0)
