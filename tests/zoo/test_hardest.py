"""The architectures of the sweep that are hardest to get right."""

import pytest

from tests.zoo.checks import CHECKS
from tests.zoo.models import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LIVE = ["bfloat16", "fault_in_a_layer", "fault_in_a_forward", "fault_in_bfloat16", "weights_found"]
HARDEST = {
    # Mixtures of experts, each with its own way of routing.
    "causal:mixtral": LIVE,
    "causal:deepseek_v3": LIVE,
    "causal:phimoe": LIVE,
    "causal:gpt_oss": LIVE,
    "causal:qwen3_moe": LIVE,
    "causal:jetmoe": [*LIVE, "fault_in_an_export"],
    # Layers that run in a loop, states in place of keys, and scales beside every layer.
    "causal:hrm_text": [*LIVE, "fault_in_an_export"],
    "causal:mamba": LIVE,
    "causal:dory": ["bfloat16", "fault_in_a_layer", "fault_in_an_export"],
    "seq2seq:t5": LIVE,
    "speech:whisper": [*LIVE, "fused_attention", "export"],
    "image:swin": LIVE,
}


@pytest.mark.parametrize(("model", "check"), [(model, check) for model, own in HARDEST.items() for check in own])
def test_a_check_of_the_sweep(model, check):
    CHECKS[check](*tiny(*model.split(":")))
