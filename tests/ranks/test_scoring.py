"""Real metrics against a plain loop, on one rank and on two."""

import pytest

from tests.ranks.launch import torchrun
from tests.support import ROOT

SCRIPT = ROOT / "tests" / "ranks" / "scoring.py"


@pytest.mark.slow
def test_mean_iou_coco_map_word_errors_and_auc_equal_a_plain_loop(tmp_path):
    torchrun(SCRIPT, "small", tmp_path)


@pytest.mark.slow
def test_the_metrics_by_name_equal_their_libraries_on_two_ranks(tmp_path):
    torchrun(SCRIPT, "library_metrics", tmp_path)


@pytest.mark.pretrained
def test_the_perplexity_of_distilgpt2_without_outputs_equals_its_own_loss(tmp_path):
    torchrun(SCRIPT, "perplexity", tmp_path)
