import operator

import pytest

from isoeval import UnsupportedError
from isoeval_paddle.framework import paddle
from isoeval_paddle.operations import PaddleOperations

operations = PaddleOperations()


def watched(function, *arguments):
    """Return each operation's name with the number of tensors that it read."""
    seen = []
    with operations.watch(lambda own, inputs, outputs: seen.append((own.name, len(inputs))) or outputs):
        function(*arguments)
    return seen


def test_each_of_pythons_operators_on_a_tensor_is_one_operation_under_its_name():
    named = {f"__{side}{name.strip('_')}__" for name in dir(operator) if name[:2] == "__" for side in ("", "r")}
    # These give no tensor, and shifts are seen as the kernels that they call.
    others = ("index", "doc", "name", "shift", "pos", "call")
    names = sorted(name for name in named & vars(paddle.Tensor).keys() if not any(word in name for word in others))
    assert {"__radd__", "__getitem__", "__abs__"} <= set(names)

    def run(name):
        is_logical = name.endswith(("and__", "or__", "invert__"))
        x = paddle.ones([1, 1], "int64" if is_logical else "float32")
        other = 1 if name in ("__rand__", "__ror__", "__rxor__") else x
        arguments = {"__neg__": (), "__abs__": (), "__invert__": (), "__getitem__": (0,), "__setitem__": (0, 2)}
        return [own for own, _ in watched(lambda: getattr(x, name)(*arguments.get(name, (other,))))]

    assert {name: run(name) for name in names} == {name: [name] for name in names}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: paddle.matmul(x, y=x), [("matmul", 2)]),
        (lambda x: paddle.linalg.matmul(x, x), [("matmul", 2)]),
        (lambda x: paddle._C_ops.relu(x), [("relu", 1)]),
        (lambda x: paddle.nn.functional.normalize(x), [("normalize", 1)]),
        (lambda x: paddle.stack([x, x, x]), [("stack", 3)]),
        (lambda x: x.view_as(x), [("view_as", 1)]),
        (lambda x: x.to(x), [("to", 1)]),
        (lambda x: x.new_ones([1]), [("new_ones", 0)]),
        (lambda x: paddle.shape(x), [("shape64", 0)]),
        (lambda x: (x.tolist(), x._copy_to(x.place, True)), []),
    ],
)
def test_an_operation_has_its_name_and_the_tensors_whose_values_it_reads(function, expected):
    assert watched(function, paddle.ones([2, 2])) == expected


def test_attention_counts_as_several_operations():
    x = paddle.ones([1, 2, 2, 8])
    assert "softmax" in dict(watched(lambda: paddle.nn.functional.scaled_dot_product_attention(x, x, x)))


def test_a_named_tuple_keeps_its_names_when_a_tensor_is_replaced():
    x = paddle.to_tensor([3.0, 1.0, 2.0])
    with operations.watch(lambda own, inputs, outputs: [2 * outputs[0], *outputs[1:]]):
        found = x.topk(1)
    assert (type(found), found[0].item(), found[1].item()) == (type(x.topk(1)), 6, 0)


def test_paddle_gets_its_own_functions_back_and_a_kept_wrapper_reports_nothing():
    before = dict(vars(paddle.Tensor)), dict(vars(paddle.nn.functional))
    with operations.watch(lambda *_: pytest.fail("It was reported.")):
        kept = paddle.nn.functional.relu
    assert (kept.__name__, kept(paddle.ones([1])).item()) == ("relu", 1)
    assert (dict(vars(paddle.Tensor)), dict(vars(paddle.nn.functional))) == before


def test_a_file_is_refused_with_advice():
    with pytest.raises(UnsupportedError, match="ONNX export"):
        operations.stepper((b"",), "cpu")
