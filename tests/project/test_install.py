"""The package as users get it: outside the checkout, with one framework or with none."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, samples

pytestmark = pytest.mark.install

MODELS = """
import numpy as np
WEIGHT = np.arange(12, dtype="float32").reshape(3, 4) / 7

def torch_net():
    import torch
    net = torch.nn.Linear(4, 3, bias=False)
    net.weight.data = torch.tensor(WEIGHT)
    return net

def paddle_net():
    import paddle
    net = paddle.nn.Linear(4, 3, bias_attr=False)
    net.weight.set_value(WEIGHT.T.copy())
    return net
"""


def call(*command, cwd=None, code=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_each_framework_runs_alone_and_compare_needs_neither(tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    sources = {
        "wheel": f"{next(tmp_path.glob('*.whl')).as_uri()}",
        "git": f"git+{ROOT.as_uri()}".replace(":///", "://localhost/"),
    }
    x, y = samples()
    np.savez(tmp_path / "data.npz", x=x, labels=y)
    (tmp_path / "models.py").write_text(MODELS)

    for extra, other in (("torch", "paddle"), ("paddle", "torch"), ("", "torch")):
        tools = tmp_path / f"env-{extra}" / "bin"
        call(sys.executable, "-m", "venv", tools.parent)
        for kind, url in sources.items():
            requirement = f"isoeval[{extra}] @ {url}" if extra else f"isoeval @ {url}"
            call(tools / "pip", "install", "-c", ROOT / "requirements" / "demo.txt", requirement)
            assert f'pip install "isoeval[{other}]"' in call(tools / "isoeval", "backends")
            if extra:
                arguments = (f"models.py:{extra}_net", "--data", "data.npz", "--out", f"{kind}-{extra}")
                assert "23 samples, complete" in call(tools / "isoeval", "run", *arguments, cwd=tmp_path)
            else:
                assert "SAME" in call(tools / "isoeval", "compare", f"{kind}-torch", f"{kind}-paddle", cwd=tmp_path)
            assert "0 failed" in call(tools / "isoeval-conformance", extra or "numpy", "--nproc", 1, cwd=tmp_path)
            assert list(tools.parent.glob("lib/*/site-packages/isoeval/py.typed"))
            call(tools / "pip", "uninstall", "--yes", "isoeval")
