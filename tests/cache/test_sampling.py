import numpy as np
import pytest

from isoeval.plugin_api import HostSamples


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("start", range(16, 32, 5))
def test_a_sample_sees_each_byte_of_a_small_array_and_none_of_its_neighbours(start, step):
    memory = np.zeros(64, np.uint8)
    read = HostSamples([memory[start : start + 3][::step], memory[:0]])
    before, seen = read(), []
    for place in range(len(memory)):
        memory[place] = 1
        seen += [place] * (read() != before)
        memory[place] = 0
    assert seen == [start, start + 1, start + 2]


def test_no_arrays_give_no_samples():
    assert HostSamples([])() == b""
