"""Plugins open model names, data and URLs."""

import numpy as np
import pytest

import isoeval
from tests.support import add_plugin, cli, run_python

PLUGIN = """
import contextlib, io, numpy as np
from isoeval.plugin_api import hookimpl

BUCKETS = {}

class Bucket:
    def __init__(self, files):
        self.files = files
    def names(self):
        return list(self.files)
    def stat(self, name):
        return len(self.read(name)), hash(self.files[name])
    def read(self, name, start=0, stop=None):
        if name not in self.files:
            raise FileNotFoundError(name)
        return memoryview(self.files[name])[start:stop]
    @contextlib.contextmanager
    def put(self, name):
        yield (file := io.BytesIO())
        self.files[name] = file.getvalue()
    def put_if_absent(self, name, data):
        return name not in self.files and self.files.setdefault(name, data) is data
    def delete(self, name):
        del self.files[name]

@hookimpl
def isoeval_open_url(url):
    return Bucket(BUCKETS.setdefault(url, {})) if url.startswith("mem://") else None

@hookimpl
def isoeval_open_model(name):
    return (lambda: lambda x: x * int(name[6:])) if name.startswith("times:") else None

@hookimpl
def isoeval_open_data(name):
    if name == "faulty":
        raise KeyError(name)
    return {"x": np.arange(40.0)} if name in ("demo:numbers", "mine.csv") else None
"""


@pytest.fixture
def plugins(tmp_path):
    add_plugin(tmp_path, "opener", PLUGIN)
    add_plugin(tmp_path, "broken", "raise ImportError('no')")
    return tmp_path


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_a_run_behind_a_url_is_written_resumed_read_and_compared(plugins, format):
    code = """
        import sys, numpy as np, pytest, isoeval, plugin_opener
        url, options = "mem://me:secret@bucket/run", {"batch_size": 4, "format": sys.argv[1]}
        with pytest.raises(ZeroDivisionError):
            until_half = lambda y, _: y + 0 // int(y[0] < 40)
            isoeval.evaluate("times:2", "demo:numbers", out=url, postprocess=until_half, **options)
        assert (len(isoeval.open_run(url)), isoeval.open_run(url).complete) == (20, False)
        run = isoeval.evaluate("times:2", "mine.csv", out=url, resume=True, **options)
        assert (run.path, run.read("output").tolist()) == ("mem://bucket/run", list(range(0, 80, 2)))
        assert [isoeval.compare(url, f"times:{n}", data="demo:numbers").passed for n in (2, 3)] == [True, False]
        assert not any(b"secret" in data for data in plugin_opener.BUCKETS[url].values())
        assert "opener" not in [info.name for info in isoeval.list_backends()]
    """
    run_python(code, format, path=plugins, cwd=plugins)


@pytest.mark.frameworks
def test_a_recording_behind_a_url_is_a_side_of_locate(plugins):
    code = """
        import numpy as np, torch, isoeval
        net = torch.nn.Linear(4, 2)
        url = isoeval.record(net, np.ones((4, 4), "float32"), out="mem://recording", weights=True)
        print(isoeval.locate(url, net).passed, isoeval.locate(url, torch.nn.Linear(4, 2)).passed)
    """
    assert run_python(code, path=plugins).stdout.split() == ["True", "False"]


def test_a_hook_that_fails_is_named_and_a_url_without_a_plugin_is_refused_without_its_password(plugins):
    done = run_python("import isoeval; isoeval.evaluate(abs, 'faulty')", path=plugins, check=False)
    assert "The plugin plugin_opener (from plugin_opener) failed in isoeval_open_data with KeyError" in done.stderr
    with pytest.raises(isoeval.RunError, match="the URL 'other://bucket/run', and no plugin opens it"):
        isoeval.evaluate(abs, np.ones(2), out="other://me:secret@bucket/run")


@pytest.mark.frameworks
def test_the_example_plugin_opens_its_model_names(tmp_path):
    np.save(tmp_path / "kernel.npy", np.eye(3)[:, ::-1])
    np.savez(tmp_path / "data.npz", x=np.eye(3), labels=[2, 1, 1])
    done = cli("run", "tiny:kernel.npy", "--data", "data.npz", "--out", "run", "--metric", "accuracy", cwd=tmp_path)
    assert "0.6667" in done.stdout, done.stderr
