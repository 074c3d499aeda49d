import io
import zipfile
from importlib import import_module
from importlib.metadata import metadata
from pathlib import Path

import pytest
import torch

import isoeval
from isoeval.plugins.backend import CAPABILITIES
from isoeval_paddle.plugin import isoeval_backend as paddle_backend
from isoeval_torch.plugin import isoeval_backend

spec = isoeval_backend()


def test_every_capability_that_is_written_is_declared():
    package = import_module("isoeval_torch").__path__[0]
    assert set(spec.capabilities) == {name for name in CAPABILITIES if Path(package, f"{name}.py").exists()}


def test_it_says_what_it_needs_and_how_to_install_that():
    assert isoeval.get_backend("torch").versions == {"torch": torch.__version__}
    assert spec.install == 'pip install "isoeval[torch]"'
    assert "torch" in metadata("isoeval").get_all("Provides-Extra")


def test_its_engine_comes_before_paddles():
    assert spec.engine_priority > paddle_backend().engine_priority


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("suffix", [".pt", ".pth", ".ts", ".torchscript"])
def test_a_script_is_known_by_each_usual_ending(suffix, tmp_path):
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), tmp_path / f"net{suffix}")
    assert isoeval.load_model(tmp_path / f"net{suffix}").backend.name == "torch"
    assert suffix in spec.suffixes


@pytest.mark.parametrize(("name", "expected"), [("/", True), ("a" * 300 + "/b", True), ("a", False)])
def test_an_archive_is_recognised_by_a_folder_in_its_first_name(name, expected):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "////")
    assert spec.recognises(file.getvalue()) is expected
    assert not spec.recognises(b"XX" + file.getvalue()[2:])


def test_a_program_is_known_by_its_ending():
    assert ".pt2" in spec.suffixes


def test_only_the_name_of_the_first_member_counts():
    member = zipfile.ZipInfo("a")
    member.extra = b"\x01\xca\x01\x00/"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(member, "/")
    assert not spec.recognises(file.getvalue())
