import dataclasses
import sys
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isoeval
from isoeval.tensors.codec import decode_tree, encode_tree, pack

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text() | st.binary()
KEYS = st.text() | st.integers() | st.tuples(st.integers())
TREES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner), max_leaves=12
)


@given(TREES)
def test_plain_trees_come_back_as_they_were(tree):
    decoded = decode_tree(encode_tree(tree))
    assert (repr(decoded), isoeval.fingerprint(decoded)) == (repr(tree), isoeval.fingerprint(tree))


@pytest.mark.frameworks
def test_containers_and_frameworks_come_back_as_they_were():
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    @dataclasses.dataclass
    class Local:
        value: object

    parts = [
        Local(np.float16(1)),
        namedtuple("Unbound", "a")(np.array([["a", "bc"]])),
        defaultdict(list, a=torch.Size([1])),
    ]
    tree = OrderedDict(parts=parts, output=BaseModelOutput(torch.ones(2, 0)), best=torch.ones(2).max(0))
    assert repr(decode_tree(encode_tree(tree))) == repr(tree)


@pytest.mark.parametrize("name", [["this", "Anything"], ["os", "system"], ["subprocess", "Popen"]])
def test_decoding_imports_nothing_and_builds_only_containers(name):
    with pytest.raises(isoeval.DataError, match="not imported"):
        decode_tree(pack({"class": name, "keys": [], "state": [], "children": []}))
    assert "this" not in sys.modules
