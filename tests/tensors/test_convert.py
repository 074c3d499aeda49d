import dataclasses
from collections import OrderedDict, defaultdict, namedtuple

import ml_dtypes
import numpy as np
import pytest

import isoeval
from isoeval import convert

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: object

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


class Attributes(dict):
    def __init__(self, required, **items):
        super().__init__(**items)
        self.__dict__ = self


@pytest.mark.frameworks
def test_every_container_keeps_its_type(backend):
    import torch

    x = np.arange(3.0)
    tree = OrderedDict(
        pair=Pair(x, [x, "text", None]),
        scaled=Scaled(x),
        lists=defaultdict(list, a=x),
        attributes=Attributes(0, a=x),
        best=torch.arange(3.0).max(0),
    )
    result = convert(tree, backend)
    assert isoeval.fingerprint(result) == isoeval.fingerprint(tree)
    assert [(key, type(value)) for key, value in result.items()] == [(k, type(v)) for k, v in tree.items()]
    tensors = (result["pair"].left, result["scaled"].value, result["attributes"].a, result["best"].values)
    assert {isoeval.backend_of(tensor).name for tensor in tensors} == {backend}
    assert result["lists"]["new"] == []


@pytest.mark.frameworks
def test_hugging_face_outputs_and_encodings_keep_their_type(backend):
    import torch
    from transformers import BatchEncoding
    from transformers.modeling_outputs import SequenceClassifierOutput

    output = convert(SequenceClassifierOutput(logits=torch.ones(2, 3)), backend)
    assert type(output) is SequenceClassifierOutput
    assert output.logits is output["logits"] is output[0]
    assert output.loss is None
    encoding = convert(BatchEncoding({"input_ids": torch.ones(2, 3)}), backend)
    assert type(encoding) is BatchEncoding
    assert {isoeval.backend_of(tensor).name for tensor in (output.logits, encoding.input_ids)} == {backend}


@pytest.mark.frameworks
def test_paddles_bfloat16_is_not_an_integer_and_uint16_is_not_bfloat16():
    import paddle

    one = convert(paddle.ones([1]).astype("bfloat16"), "numpy")
    assert (one.dtype, float(one[0])) == (ml_dtypes.bfloat16, 1.0)
    integers = convert(np.array([16256], "uint16"), "paddle")
    assert integers.astype("int32").tolist() == [16256]


def test_a_device_that_is_not_there_lists_those_that_are(backend):
    with pytest.raises(isoeval.DeviceError, match=r"'gpu:99'.*cpu"):
        convert(np.ones(1), backend, device="gpu:99")
