"""A cached module never differs from an uncached twin, whatever is done to both."""

import copy

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import isoeval
from isoeval_conformance.inputs import model_inputs, model_weights
from isoeval_conformance.kit import find_kit
from tests.cache.nets import forget_gradient, frozen, host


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
