import json
from importlib import import_module

import numpy as np
import pytest
import torch

import isoeval
from tests.locating import nets
from tests.locating.nets import X, net, port, wrong_port
from tests.support import ROOT, run_python


@pytest.fixture
def recording(tmp_path):
    return isoeval.record(net(), X, out=tmp_path / "original")


def test_a_recording_stands_on_either_side(recording):
    for pair in ((recording, port()), (port(), recording)):
        assert isoeval.locate(*pair)
    for pair in ((recording, wrong_port()), (wrong_port(), str(recording))):
        (finding,) = isoeval.locate(*pair).findings
        assert (finding.layer, finding.operation.name) == ("blocks.1", "softmax")
    assert isoeval.locate(recording, port(), X).notes == ("the recording's own inputs were used, and not the data",)


def test_the_command_line_records_and_two_recordings_need_no_framework(tmp_path):
    np.save(tmp_path / "x.npy", X)
    main = "import sys; from isoeval.cli.app import main; sys.modules.update(dict.fromkeys({})); main()"
    for name in ("net", "wrong_port"):
        options = "--data", tmp_path / "x.npy", "--out", tmp_path / name
        assert "Recorded" in run_python(main.format(()), "record", f"{nets.__file__}:{name}", *options).stdout
    blocked = main.format(("torch", "paddle", "onnxruntime"))
    done = run_python(blocked, "locate", tmp_path / "net", tmp_path / "wrong_port", "--json", check=False)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["layer"], finding["candidate_operation"]["name"]) == (1, "blocks.1", "softmax")


def test_settings_and_weights_are_compared(recording):
    wrong = net()
    wrong.bn.eps, wrong.head.weight.data = 1.1e-5, wrong.head.weight.data.flip(0)
    found = {finding.layer: finding.causes[0] for finding in isoeval.locate(recording, wrong).findings}
    assert found == {"head": "weight has other values", "bn": "epsilon 1e-05 vs 1.1e-05"}


def test_weights_are_copied_from_a_recording_that_has_them(recording, tmp_path):
    blank = nets.PaddleNet()
    with pytest.raises(isoeval.ModelError, match="holds no weights"):
        isoeval.copy_weights(recording, blank)
    isoeval.copy_weights(isoeval.record(net(), X, out=tmp_path / "whole", weights=True), blank)
    assert isoeval.compare(net(), blank, data=X)


def test_tied_and_bfloat16_weights_come_back_bit_for_bit(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).bfloat16()
        model[1].weight = model[0].weight
        return model

    original, blank = tied(), tied()
    folder = isoeval.record(original, np.int64([[1, 2, 3]]), out=tmp_path / "r", weights=True)
    isoeval.copy_weights(folder, blank)
    assert isoeval.fingerprint(dict(blank.state_dict())) == isoeval.fingerprint(dict(original.state_dict()))
    assert isoeval.locate(folder, blank)


def test_recordings_of_other_inputs_are_refused(recording, tmp_path):
    with pytest.raises(isoeval.DataError, match="different inputs"):
        isoeval.locate(recording, isoeval.record(net(), X[::-1].copy(), out=tmp_path / "other"))


def test_a_folder_with_anything_in_it_is_not_written_to(recording):
    with pytest.raises(isoeval.RunError, match="exists already"):
        isoeval.record(net(), X, out=recording)


def test_the_batch_shrinks_to_the_limit_and_is_then_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("isoeval.recording.folders"), "MAX_BYTES", 30_000)
    assert isoeval.locate(isoeval.record(net(), X, out=tmp_path / "small"), port()).samples == 1
    monkeypatch.setattr(import_module("isoeval.recording.folders"), "MAX_BYTES", 1000)
    with pytest.raises(isoeval.DataError, match="the limit of a recording"):
        isoeval.record(net(), X, out=tmp_path / "none")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("name", ["recording.json", "values.npz"])
@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_damaged_file_is_named(recording, name, damage):
    data = bytearray((recording / name).read_bytes())
    data[len(data) // 2] ^= 1
    (recording / name).write_bytes(data[:-100] if damage == "cut" else data)
    if damage == "missing":
        (recording / name).unlink()
    with pytest.raises(isoeval.RunError, match=f"{name}' is (missing|damaged)"):
        isoeval.locate(recording, net())


def test_a_later_version_is_refused(recording):
    document = recording / "recording.json"
    document.write_text(json.dumps({**json.loads(document.read_text()), "version": 2}))
    with pytest.raises(isoeval.RunError, match="Upgrade isoeval"):
        isoeval.locate(recording, net())


def test_a_stored_recording_of_version_1_opens():
    folder, blank = ROOT / "tests" / "fixtures" / "recording-1", nets.PaddleNet()
    isoeval.copy_weights(folder, blank)
    assert isoeval.locate(folder, blank)
    blank.blocks[0].axis = 1
    assert isoeval.locate(folder, blank).first == "blocks.0"


def test_a_folder_that_was_filled_meanwhile_is_refused_and_left_alone(tmp_path):
    first, second, x = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.ones(2, 4)

    def late_data():
        isoeval.record(first, x, out=tmp_path)
        yield x

    with pytest.raises(isoeval.RunError, match="new or empty folder"):
        isoeval.record(second, late_data(), out=tmp_path, batch_axis=0)
    assert (sorted(path.name for path in tmp_path.iterdir()), isoeval.locate(tmp_path, first).passed) == (
        ["recording.json", "values.npz"],
        True,
    )
