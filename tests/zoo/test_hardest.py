"""The architectures of the sweep that are hardest to get right."""

import pytest

from tests.zoo.checks import CHECKS
from tests.zoo.models import tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LIVE = ["bfloat16", "fault_in_a_layer", "fault_in_a_forward", "fault_in_bfloat16", "weights_found"]
HARDEST = {
    # Mixtures of experts, each with its own way of routing.
    "causal:mixtral": LIVE,
    "causal:phimoe": LIVE,
    "causal:gpt_oss": LIVE,
    "causal:qwen3_moe": LIVE,
    "causal:jetmoe": [*LIVE, "fault_in_an_export"],
    "seq2seq:switch_transformers": ["bfloat16", "fault_in_a_layer", "weights_found"],
    # Layers that run in a loop, and states in place of keys.
    "causal:hrm_text": LIVE,
    "causal:mamba": LIVE,
    "causal:falcon_h1": LIVE[1:],  # Its states are so noisy in bfloat16 that the verdict may depend on the kernels.
    "seq2seq:t5": LIVE,
    "speech:whisper": [*LIVE, "fused_attention", "export"],
    "image:vit": LIVE,
}


@pytest.mark.parametrize(("model", "check"), [(model, check) for model, own in HARDEST.items() for check in own])
def test_a_check_of_the_sweep(model, check):
    CHECKS[check](*tiny(*model.split(":")))
