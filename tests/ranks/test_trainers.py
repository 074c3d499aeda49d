"""accelerate, the Hugging Face Trainer, Lightning and paddle.Model, on two real ranks."""

import os
import subprocess
import sys

import numpy as np
import pytest

import isoeval
from tests.ranks.launch import torchrun
from tests.support import ROOT, classifier, classifier_logits, samples

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests" / "ranks" / "trainers.py"


def test_prepared_loaders_give_37_rows_of_37(tmp_path):
    torchrun(SCRIPT, "loaders", tmp_path)


def test_the_torch_recipes_equal_a_plain_loop(tmp_path):
    torchrun(SCRIPT, "torch_recipes", tmp_path)


def test_the_paddle_recipe_equals_a_plain_loop(tmp_path):
    command = [sys.executable, str(SCRIPT), "paddle_recipe", str(tmp_path)]
    common = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with open(tmp_path / "log", "w") as log:
        ranks = [
            subprocess.Popen(arguments, env={**common, **env}, stdout=log, stderr=log)
            for arguments, env in isoeval.get_backend("paddle").collectives.commands(command, 2, tmp_path)
        ]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    finally:
        for rank in ranks:
            rank.kill()


def test_a_paddle_model_stands_for_its_network(tmp_path):
    import paddle

    x, net = samples()[0], classifier("paddle")
    (tmp_path / "m.py").write_text(
        "import paddle, tests.support\ndef model(): return paddle.Model(tests.support.classifier('paddle'))"
    )
    for source in (paddle.Model(net), f"{tmp_path}/m.py:model"):
        np.testing.assert_allclose(isoeval.evaluate(source, x).read("output"), classifier_logits(x), atol=1e-5)
        assert isoeval.compare(classifier("torch"), isoeval.load_model(source), data=x).passed
        assert isoeval.locate(classifier("torch"), source, x).passed
    assert isoeval.compare(net, f"{tmp_path}/m.py:model", data=x).passed
    for other in (paddle.ones([1]), next(classifier("torch").parameters())):
        with pytest.raises(isoeval.ModelError, match="cannot be called"):
            isoeval.load_model(other)
