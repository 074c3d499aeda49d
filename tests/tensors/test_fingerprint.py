import dataclasses
import hashlib
import struct
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import isoeval
from isoeval import fingerprint
from isoeval.base.host import chunks_of
from tests.support import run_python

Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    width: object


def count(number):
    return struct.pack("<Q", number)


def text(string):
    return count(len(string.encode())) + string.encode()


# Each encoding is written out from docs/fingerprints.md, not taken from the code.
ENCODINGS = [
    (None, b"N"),
    (True, b"B\x01"),
    (-255, b"I" + text("-ff")),
    (1.5, b"F" + struct.pack("<d", 1.5)),
    (1 - 2j, b"C" + struct.pack("<dd", 1, -2)),
    ("猫", b"S" + text("猫")),
    (b"\0a", b"Y" + count(2) + b"\0a"),
    (np.array([[1, 2]], ">i2"), b"T" + text("int16") + count(2) + count(1) + count(2) + b"\1\0\2\0"),
    (np.array(1, ml_dtypes.bfloat16), b"T" + text("bfloat16") + count(0) + b"\x80\x3f"),
    (np.array([2, 0], "uint8").view(bool), b"T" + text("bool") + count(1) + count(2) + b"\1\0"),
    (np.array(["a"]), b"A" + count(1) + count(1) + b"S" + text("a")),
    ([None, ()], b"L" + count(2) + b"NU" + count(0)),
    ({"b": [True], "a": None}, b"D" + count(2) + b"S" + text("a") + b"NS" + text("b") + b"L" + count(1) + b"B\1"),
    (Point(None, False), b"R" + text("Point") + count(2) + b"S" + text("x") + b"NS" + text("y") + b"B\0"),
    (Box(None), b"R" + text("Box") + count(1) + b"S" + text("width") + b"N"),
]


@pytest.mark.parametrize(("tree", "encoding"), ENCODINGS, ids=range(len(ENCODINGS)))
def test_the_fingerprint_is_the_hash_of_the_documented_encoding(tree, encoding):
    assert fingerprint(tree) == xxhash.xxh3_128_hexdigest(encoding)
    assert fingerprint(tree, algorithm="sha256") == hashlib.sha256(encoding).hexdigest()


def test_dtype_shape_type_and_structure_all_count():
    trees = [
        *(np.zeros(shape, dtype) for shape, dtype in [((2, 3), "f4"), ((3, 2), "f4"), ((2, 3), "i4")]),
        *(np.zeros(shape, "f4") for shape in [(), (1,), (0,), (0, 3)]),
        *(1, 1.0, True, "1", b"1", np.int64(1), np.float64(1), None, 0.0, -0.0),
        *([1, 2], (1, 2), Point(1, 2), {"x": 1, "y": 2}, {"x": 2, "y": 1}, [[1], 2], [1, [2]], ["ab", ""], ["a", "b"]),
    ]
    assert len({fingerprint(tree) for tree in trees}) == len(trees)


def test_the_order_and_class_of_a_dict_do_not_count():
    assert fingerprint({"a": [1, 2], 3: 4, (5,): 6}) == fingerprint(OrderedDict([((5,), 6), (3, 4), ("a", [1, 2])]))


@pytest.mark.frameworks
def test_another_process_gets_the_same_fingerprint_from_each_framework():
    code = """
        import isoeval, paddle, torch
        for x in (torch.arange(12.).reshape(3, 4).bfloat16(), paddle.arange(12.).reshape([3, 4]).astype("bfloat16")):
            print(isoeval.fingerprint({"whole": x, "parts": [x.T, x[1:], x[:, ::2], x[1, 1], x[:0]]}))
    """
    x = np.arange(12).reshape(3, 4).astype(ml_dtypes.bfloat16)
    expected = fingerprint({"parts": [x.T, x[1:], x[:, ::2], x[1, 1], x[:0]], "whole": x})
    assert run_python(code).stdout.split() == [expected, expected]


def looping():
    tree = {"a": []}
    tree["a"].append(tree)
    return tree


def nested(depth, copies=1):
    tree = [0]
    for _ in range(depth - 1):
        tree = [tree] * copies
    return tree


@pytest.mark.parametrize("call", [fingerprint, lambda tree: isoeval.convert(tree, "numpy")])
@pytest.mark.parametrize(
    ("make", "message"),
    [(looping, "contains itself"), (lambda: nested(100_000), "200 deep"), (lambda: nested(80, 2), "10,000,000")],
)
def test_a_tree_past_the_limits_is_refused(call, make, message):
    with pytest.raises(isoeval.DataError, match=message):
        call(make())


def test_a_tree_at_the_depth_limit_is_taken():
    assert fingerprint(isoeval.convert(nested(200), "numpy")) != fingerprint(nested(199))


@pytest.mark.parametrize("leaf", [object(), {1}, np.array([object()]), np.ma.array([1]), np.zeros(1, "M8[s]")])
def test_a_leaf_without_an_encoding_is_refused_with_its_place(leaf):
    with pytest.raises(isoeval.IsoevalError, match=r"At \['a'\]\[1\]"):
        fingerprint({"a": [0, leaf]})


def test_an_unknown_algorithm_lists_the_known_ones():
    with pytest.raises(isoeval.DataError, match="'xxh3', 'sha256'"):
        fingerprint(1, algorithm="md5")


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(4, 200))
def test_chunks_are_bounded_and_cover_a_tensor_in_order(shape, limit):
    array = np.arange(int(np.prod(shape)), dtype="int32").reshape(shape[::-1]).T
    chunks = list(chunks_of(array, 4, limit))
    assert max(chunk.nbytes for chunk in chunks) <= limit
    assert b"".join(chunk.tobytes() for chunk in chunks) == array.tobytes()
