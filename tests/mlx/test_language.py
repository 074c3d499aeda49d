import shutil
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import isoeval
from isoeval_mlx.loading import mlx_lm
from tests.mlx.checkpoints import TEXT, checkpoint, converted, edit_config

FOUR_BITS = {"quantize": True, "q_bits": 4, "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def four_bits(original, tmp_path_factory):
    return converted(original, tmp_path_factory.mktemp("converted") / "model", **FOUR_BITS)


def compared(reference, candidate, **options):
    return isoeval.compare_lm(reference, candidate, TEXT, context=48, **options)


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, "21 float32"),
        ({"dtype": "bfloat16"}, "21 bfloat16"),
        ({"quantize": True, "q_bits": 8, "dtype": "float16"}, "16 8-bit"),
        (FOUR_BITS, "16 4-bit"),
        ({"quantize": True, "q_mode": "mxfp4"}, "16 mxfp4"),
    ],
)
def test_a_right_conversion_passes(original, tmp_path, options, stored):
    result = compared(original, converted(original, tmp_path / "model", **options))
    assert result.causes == ()
    assert stored in result.checked["function"]
    assert "takes none" not in result.checked["decoding"]


@pytest.mark.parametrize("architecture", ["qwen2", "olmo2"])
def test_other_architectures_pass(architecture, tmp_path):
    original = checkpoint(tmp_path / "original", architecture)
    assert compared(original, converted(original, tmp_path / "model", **FOUR_BITS)).causes == ()


def test_each_form_is_a_side(original, four_bits):
    model, tokenizer = pair = mlx_lm().load(four_bits)
    results = [compared(original, side) for side in (f"mlx:{four_bits}", pair, model)]
    assert {(result.passed, result.kl) for result in results} == {(True, results[0].kl)}
    assert compared(model, model, tokenizer=tokenizer).passed
    assert "lm_head" not in model
    assert "as_linear" not in vars(model.model.embed_tokens)


@pytest.mark.parametrize(
    ("file", "change", "place"),
    [
        ("config.json", {"rope_theta": 250.0}, "rope_theta"),
        ("config.json", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("config.json", {"rope_traditional": True}, "float32 check"),
        ("generation_config.json", {"eos_token_id": [258, 65]}, "end token"),
    ],
)
def test_a_wrong_setting_is_found(original, four_bits, tmp_path, file, change, place):
    edit_config(folder := shutil.copytree(four_bits, tmp_path / "model"), file, **change)
    assert [cause.split(":")[0] for cause in compared(original, folder).causes] == [place]


def test_a_scaled_tensor_is_found(original, four_bits):
    model, _ = mlx_lm().load(four_bits)
    layer = model.layers[1].mlp.down_proj
    layer.scales, layer.biases = 2 * layer.scales, 2 * layer.biases
    (cause,) = compared(original, model).causes
    assert cause.startswith("model.layers.1.mlp.down_proj.weight: it is the original times")


def test_a_lost_head_is_found(tmp_path):
    original = checkpoint(tmp_path / "original", "llama")
    edit_config(folder := shutil.copytree(original, tmp_path / "model"), tie_word_embeddings=True)
    assert [cause.split(":")[0] for cause in compared(original, f"mlx:{folder}").causes] == ["lm_head.weight"]


def test_a_wrong_cache_offset_is_found(original, four_bits):
    model, _ = mlx_lm().load(four_bits)
    attention = model.layers[0].self_attn
    rope = attention.rope
    attention.rope = lambda x, offset=0: rope(x, offset=offset + (x.shape[2] == 1))
    assert [cause.split(":")[0] for cause in compared(original, model).causes] == ["cache"]


@pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
def test_locate_names_a_layer_on_padded_texts(original, tmp_path, side):
    folder = converted(original, tmp_path / "model")
    weights, name = mx.load(f"{folder}/model.safetensors"), "model.layers.0.self_attn.o_proj"
    weights[f"{name}.weight"] = weights[f"{name}.weight"].T
    mx.eval(weights)
    mx.save_safetensors(f"{folder}/model.safetensors", weights, {"format": "mlx"})
    mask = (np.arange(8) < np.array([[8], [3], [5]]))[:, ::side].astype("int64")
    data = {"input_ids": np.arange(24).reshape(3, 8), "attention_mask": mask}
    assert [finding.layer for finding in isoeval.locate(original, folder, data).findings] == [name]


def test_the_model_alone_takes_a_tokenizers_mask(original):
    assert isoeval.locate(original, mlx_lm().load(original)[0], [TEXT, "Hi"]).findings == ()


def test_a_folders_own_code_is_not_run(original, four_bits, tmp_path):
    edit_config(folder := shutil.copytree(four_bits, tmp_path / "model"), model_file="own.py")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(isoeval.ModelError, match="code of its own"):
        compared(original, folder)
    assert not (tmp_path / "ran").exists()


def test_a_missing_folder_is_named(original, tmp_path):
    with pytest.raises(isoeval.ModelError, match="does not exist"):
        compared(original, f"mlx:{tmp_path}/missing")


def test_importing_mlx_lm_leaves_the_process_alone():
    code = """
import os, resource
from isoeval_mlx.loading import mlx_lm
def state():
    return resource.getrlimit(resource.RLIMIT_NOFILE), os.environ.get("TRANSFORMERS_NO_ADVISORY_WARNINGS")
before = state()
mlx_lm()
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
