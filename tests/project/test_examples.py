import re
import runpy
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import isoeval
from tests.support import ROOT, cli

RESNET = f"{ROOT}/examples/resnet18/models.py"


def demo(name, script="demo.py", *args):
    done = subprocess.run([sys.executable, ROOT / "examples" / name / script, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_digits_demo_ends_with_both_accuracies_and_the_verdict():
    output = demo("digits")
    accuracies = re.findall(r"(?:torch|paddle) accuracy: (\S+)", output)
    assert float(accuracies[0]) == float(accuracies[1]) > 0.95
    assert output.endswith("The two agree.\n")


@pytest.mark.slow
def test_the_jax_port_of_the_digits_model_equals_the_original():
    assert demo("digits", "jax_port.py").startswith("SAME  reference vs candidate, 1,797 samples, same inputs")


@pytest.mark.pretrained
def test_the_resnet_port_passes_and_a_transposed_weight_fails():
    assert re.findall("SAME|DIFFERENT", demo("resnet18")) == ["SAME", "DIFFERENT"]


@pytest.mark.pretrained
def test_the_resnet_port_passes_after_softmax_on_one_logit_and_in_bfloat16():
    photos = f"{RESNET}:photos"
    one, other = (isoeval.evaluate(f"{RESNET}:{net}", photos).read("output") for net in ("torch_net", "paddle_net"))
    isoeval.assert_same(torch.tensor(one).softmax(1), torch.tensor(other).softmax(1))
    isoeval.assert_same(one[:, 7] - one[:, 7].mean(), other[:, 7] - one[:, 7].mean())
    with torch.autocast("cpu", torch.bfloat16):
        rounded = isoeval.evaluate(f"{RESNET}:torch_net", photos).read("output")
    isoeval.assert_same(one, rounded)
    assert 'tolerance="bfloat16"' in str(isoeval.compare(one, rounded.astype("float32")))


@pytest.mark.pretrained
def test_the_linear_probe_computes_each_image_once_and_reaches_the_same_loss():
    output = demo("linear_probe")
    plain, cached = map(float, re.findall(r"loss (\S+)", output))
    assert cached == pytest.approx(plain, abs=0.002)
    assert output.endswith("1024 rows hit, 256 computed\n")


@pytest.mark.slow
def test_the_digits_model_is_the_same_in_every_kind_of_file(tmp_path):
    assert len(re.findall("SAME .*1,797 samples, same inputs", demo("digits", "export.py", tmp_path))) == 4


@pytest.mark.pretrained
def test_resnet_is_the_same_in_every_kind_of_file(tmp_path):
    models, export = runpy.run_path(RESNET), runpy.run_path(str(ROOT / "examples" / "digits" / "export.py"))["export"]
    original, data = models["torch_net"](), models["photos"]()
    reference = isoeval.evaluate(original, data)
    for file in export(original, models["paddle_net"](), data["image"][:2], tmp_path):
        assert isoeval.compare(reference, file, data=data)


@pytest.mark.pretrained
def test_distilbert_on_two_ranks_equals_its_export_and_keeps_its_sentences():
    output = demo("sentiment")
    assert re.search(r"SAME  \S*torch vs \S*onnx, 7 samples, same inputs", output)
    assert re.search(r"3 +Avoid it\. +0 +0", output)


def from_the_command_line(example, preprocess, data, folder, *options):
    """Return an example's names, and its runs on one rank and on two."""
    file, runs = ROOT / "examples" / "own_data" / example, []
    for ranks in (1, 2):
        arguments = ["--data", data, "--preprocess", f"{file}:{preprocess}", "--batch-size", 4, "--nproc", ranks]
        done = cli("run", f"{file}:net", *arguments, *options, "--out", folder / f"run-{ranks}", timeout=400)
        assert done.returncode == 0, done.stderr
        runs.append(isoeval.open_run(folder / f"run-{ranks}"))
    return runpy.run_path(str(file)), runs


@torch.no_grad()
def plain_loop(net, preprocess, samples):
    return torch.cat([net(**preprocess(samples[start : start + 4])).logits for start in range(0, len(samples), 4)])


@pytest.mark.pretrained
def test_distilbert_on_a_csv_with_text_labels_equals_a_plain_loop(tmp_path):
    data = ROOT / "examples" / "own_data" / "reviews.csv"
    options = "--classes", "negative,positive", "--metric", "accuracy"
    example, runs = from_the_command_line("sentiment.py", "tokenize", data, tmp_path, *options)
    table = pd.read_csv(data)
    logits = plain_loop(example["net"], example["tokenize"], table["text"].tolist())
    for run in runs:
        isoeval.assert_same(logits, run, tolerance=1e-5)
        assert run.metrics == {"accuracy": (logits.argmax(1).numpy() == (table["label"] == "positive")).mean()}


@pytest.mark.pretrained
def test_resnet_50_on_a_folder_of_jpegs_equals_a_plain_loop(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, photo in enumerate(load_sample_images().images * 5):
        Image.fromarray(photo[10 * number :, 20 * number :]).save(tmp_path / "photos" / f"{number}.jpg")
    example, runs = from_the_command_line("photos.py", "prepare", tmp_path / "photos", tmp_path)
    files = sorted((tmp_path / "photos").iterdir())
    logits = plain_loop(example["net"], example["prepare"], [Image.open(file).convert("RGB") for file in files])
    for run in runs:
        isoeval.assert_same(logits, run, tolerance=1e-5)
        assert run.read("file") == [file.name for file in files]


@pytest.mark.pretrained
def test_the_documented_command_gates_an_int8_export(tmp_path):
    shutil.copytree(ROOT / "examples" / "own_data", tmp_path, dirs_exist_ok=True)
    demo("own_data", "quantise.py", tmp_path / "build")
    (command,) = re.findall(r"isoeval (compare build/.*?)\n```", (ROOT / "docs" / "scoring.md").read_text(), re.DOTALL)
    done = cli(*command.replace("\\\n", "").split(), cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[:1]) == (0, ["PASS"]), done.stdout + done.stderr
    assert cli(*command.replace("\\\n", "").split()[:-2], cwd=tmp_path).returncode == 1


@pytest.mark.pretrained
def test_the_llm_port_passes_three_checks_and_a_wrong_cache_position_fails():
    output = demo("llm")
    assert re.findall("SAME|DIFFERENT", output) == ["SAME", "SAME", "SAME", "DIFFERENT"]
    assert re.search(r"first differs at step \d", output)


@pytest.mark.parametrize(
    ("number", "example"), [pytest.param(0, "own_data", marks=pytest.mark.pretrained), (1, "attention")]
)
def test_the_readme_shows_what_its_commands_print(number, example, tmp_path):
    shutil.copytree(ROOT / "examples" / example, tmp_path, dirs_exist_ok=True)
    block = re.findall(r"```console\n\$ isoeval (.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[number]
    command, _, shown = block.replace("\\\n", "").partition("\n")
    assert cli(*command.split(), cwd=tmp_path, timeout=400).stdout.startswith(shown.removesuffix("...\n"))
