from importlib import import_module
from importlib.metadata import metadata
from pathlib import Path

import pytest

import isoeval
from isoeval.plugins.backend import CAPABILITIES
from isoeval_numpy.plugin import isoeval_backend as numpy_backend
from isoeval_paddle.framework import paddle
from isoeval_paddle.plugin import isoeval_backend

spec = isoeval_backend()


def test_every_capability_that_is_written_is_declared():
    package = import_module("isoeval_paddle").__path__[0]
    assert set(spec.capabilities) == {name for name in CAPABILITIES if Path(package, f"{name}.py").exists()}


def test_it_says_what_it_needs_and_how_to_install_that():
    assert isoeval.get_backend("paddle").versions == {"paddle": paddle.__version__}
    assert spec.install == 'pip install "isoeval[paddle]"'
    assert "paddle" in metadata("isoeval").get_all("Provides-Extra")


def test_its_engine_comes_before_mpi():
    assert spec.engine_priority > numpy_backend().engine_priority


def test_its_launchers_variables_are_those_that_paddle_sets():
    (launcher,) = spec.launchers
    source = "".join(path.read_text() for path in Path(paddle.__file__).parent.glob("distributed/launch/*/*.py"))
    names = launcher.rank, launcher.size, launcher.local_rank, launcher.device
    assert [name for name in names if not name or name not in source] == []


@pytest.mark.parametrize("kind", ["json", "pdmodel"])
def test_both_formats_are_known_by_their_endings_and_their_first_bytes(kind, files):
    assert files[kind].suffix in spec.suffixes
    head = files[kind].read_bytes()
    assert spec.recognises(head)
    assert not spec.recognises(b" " * 32 + head)
