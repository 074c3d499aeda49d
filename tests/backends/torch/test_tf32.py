import pytest
import torch

from isoeval_torch.tf32 import without_tf32

backends = torch.backends
OPERATIONS = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
PARENTS = backends, backends.cudnn


@pytest.fixture(autouse=True)
def defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for setting in (*PARENTS, *OPERATIONS):
        setting.fp32_precision = "none"


def state():
    """Return what every getter says, now and with each value at each level that the operations may follow."""

    def read():
        try:
            older = torch.get_float32_matmul_precision()
        except RuntimeError:
            older = None
        return older, backends.cudnn.enabled, [setting.fp32_precision for setting in (*PARENTS, *OPERATIONS)]

    found = [read()]
    for parent in PARENTS:
        for value in ("ieee", "tf32"):
            parent.fp32_precision = value
            found.append(read())
    return found


def put(setting, value):
    return lambda: setattr(setting, "fp32_precision", value)


def older(value):
    return lambda: torch.set_float32_matmul_precision(value)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [older("high")],
        [older("medium")],
        [lambda: setattr(backends.cuda.matmul, "allow_tf32", True)],
        *([put(setting, "tf32")] for setting in (*PARENTS, *OPERATIONS)),
        [put(backends, "tf32"), put(backends.cuda.matmul, "tf32"), put(backends.mkldnn.conv, "ieee")],
        [put(backends, "tf32"), put(backends.cudnn, "tf32")],
        [put(backends, "ieee"), put(backends.mkldnn.rnn, "bf16")],
        [older("high"), put(backends.mkldnn.matmul, "bf16")],
        [older("high"), put(backends.mkldnn.matmul, "none"), put(backends, "ieee")],
    ],
)
def test_nothing_is_lowered_within_and_every_setting_is_as_before(steps):
    def set_up():
        torch.set_float32_matmul_precision("highest")
        for setting in (*PARENTS, *OPERATIONS):
            setting.fp32_precision = "none"
        for step in steps:
            step()

    set_up()
    expected = state()
    set_up()
    with without_tf32():
        assert {setting.fp32_precision for setting in OPERATIONS} <= {"ieee", "none"}
        assert (torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32) == ("highest", False)
        assert not backends.cudnn.enabled
    assert state() == expected
