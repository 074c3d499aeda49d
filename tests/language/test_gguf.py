"""compare_lm and locate on GGUF files."""

import re
import subprocess

import numpy as np
import pytest

import isoeval
from isoeval import ModelError, UnsupportedError, compare_lm, locate
from isoeval.language.texts import SAMPLE
from isoeval_conformance import check_backend
from tests.language.files import FAMILIES, FAULTS, SMOL, converted, swapped, tensor, write
from tests.language.peer import kl_on_the_same_tokens, save_base
from tests.language.ports import load
from tests.support import assert_documented, cli

pytestmark = pytest.mark.llama
TEXT = SAMPLE.read_text("utf-8")[:400]


@pytest.mark.parametrize("name", ["llama_cpp", "openai"])
def test_the_backend_conforms(name):
    report = check_backend(name)
    assert_documented(report)
    passed = {result.id for result in report.results if result.status == "passed"}
    assert passed >= {f"LANGUAGE-00{number}" for number in ((1, 6) if name == "openai" else range(1, 6))}


@pytest.mark.parametrize("family", FAMILIES)
def test_right_files_pass_and_fewer_bits_cost_more(family, tiny, conversion, tmp_path):
    kinds = ("F32", "Q8_0", "Q4_K_M")
    results = [compare_lm(tiny(family), write(tmp_path / f"{k}.gguf", conversion(family), k), TEXT) for k in kinds]
    assert [result.causes for result in results] == [()] * 3
    assert max(result.float32_error for result in results) < 2e-5
    assert results[0].kl < results[1].kl < results[2].kl


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("family", "kind"), [("llama", "Q4_0"), ("qwen2", "Q4_K_M"), ("gemma", "Q8_0")])
def test_a_fault_is_named(fault, family, kind, tiny, conversion, tmp_path):
    result = compare_lm(tiny(family), write(tmp_path / "a.gguf", conversion(family), kind, fault), TEXT)
    assert any(re.match(FAULTS[fault][1], cause) for cause in result.causes), result


def test_a_file_is_compared_with_another_or_as_the_reference(tiny, conversion, tmp_path):
    plain, right = (write(tmp_path / f"{kind}.gguf", conversion(), kind) for kind in ("F16", "Q4_0"))
    assert compare_lm(plain, right, TEXT).causes == compare_lm(plain, load(tiny()), TEXT).causes == ()
    wrong = write(tmp_path / "wrong.gguf", conversion(), "Q4_0", "RoPE base halved")
    assert compare_lm(plain, wrong, TEXT).causes == ("rope_theta: the candidate has 5000, and the reference 10000",)


def test_a_lost_head_and_two_swapped_tokens_that_the_text_lacks_are_named(tiny, conversion, tmp_path):
    def plant(family, metadata, tensors):
        del tensors["output.weight"]
        pieces = metadata["tokenizer.ggml.tokens"] = list(metadata["tokenizer.ggml.tokens"])
        pieces[5], pieces[6] = pieces[6], pieces[5]

    result = compare_lm(tiny(), write(tmp_path / "a.gguf", conversion(), fault=plant), "The tide.")
    assert [finding.place for finding in result.findings] == ["vocabulary", "token_embd.weight"]
    assert "stands for lm_head.weight too" in result.causes[1]


def test_a_reference_whose_tables_were_cast_is_refused(tiny, conversion, tmp_path):
    with pytest.raises(UnsupportedError, match="Load it with dtype="):
        compare_lm(load(tiny()).bfloat16(), write(tmp_path / "a.gguf", conversion(), "BF16"), TEXT)


def test_a_split_file_is_one_model(tiny, conversion, tmp_path):
    command = ["llama-gguf-split", "--split-max-tensors", "20", write(tmp_path / "a.gguf", conversion()), "part"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert compare_lm(tiny(), tmp_path / "part-00001-of-00002.gguf", TEXT).passed


def test_a_broken_file_and_an_unknown_conversion_are_refused(tiny, conversion, tmp_path):
    write(path := tmp_path / "a.gguf", conversion())
    with pytest.raises(ModelError, match="start llama-server"):
        isoeval.evaluate(path, ["One."])
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(ModelError, match=r"cannot load .* Check that the file is whole"):
        compare_lm(tiny(), path)
    _, metadata, tensors = conversion()
    renamed = {key.replace("llama.", "internlm2."): value for key, value in metadata.items()}
    other = write(tmp_path / "b.gguf", ("internlm2", renamed, tensors))
    with pytest.raises(UnsupportedError, match="Compare it with its own f32"):
        compare_lm(tiny(), other, TEXT)
    assert compare_lm(other, write(tmp_path / "c.gguf", ("internlm2", renamed, tensors), "Q8_0"), TEXT).passed


@pytest.mark.parametrize(
    ("fault", "places"),
    [
        ("Q unpermuted in one block", ["blk.1.attn_q.weight"]),
        ("RoPE base halved", ["rope_theta", "model.layers.0.self_attn.o_proj"]),
    ],
)
def test_locate_names_the_tensor_or_the_setting(fault, places, tiny, conversion, tmp_path):
    result = locate(tiny(), write(tmp_path / "a.gguf", conversion(), "Q4_0", fault), TEXT)
    assert [finding.layer for finding in result.findings] == places


def test_locate_names_the_block_and_the_node_where_the_functions_part(tiny, conversion, tmp_path):
    original = load(tiny())
    original.model.layers[1].self_attn.scaling *= 1.01
    (finding,) = locate(original, write(tmp_path / "a.gguf", conversion(), "Q4_0"), TEXT).findings
    assert (finding.layer, finding.candidate_layer) == ("model.layers.1.self_attn.o_proj", "blk.1.attn_output")
    assert finding.candidate_operation.node == "kqv_out-1"


def test_locate_ranks_the_tensors_of_a_right_file_by_their_cost(tiny, conversion, tmp_path):
    write(tmp_path / "a.gguf", conversion())
    command = ["llama-quantize", "--tensor-type", "blk.1.ffn_down=q4_0", "a.gguf", "b.gguf", "Q8_0"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    result = locate(tiny(), tmp_path / "b.gguf", TEXT)
    assert (result.passed, result.ranked, result.layers[0].layer) == (True, True, "blk.1.ffn_down.weight")
    done = cli("locate", tiny(), "b.gguf", "--html", "page.html", cwd=tmp_path)
    assert done.returncode == 0
    assert "blk.1.ffn_down.weight" in done.stdout + (tmp_path / "page.html").read_text()


def test_a_nan_in_a_file_is_named(tiny, conversion, tmp_path):
    path = write(tmp_path / "a.gguf", conversion(), fault=tensor("output_norm.weight", lambda w: w * np.nan))
    assert compare_lm(tiny(), path, TEXT).causes[0] == "output_norm.weight: it has NaN or infinite values"


def test_a_real_models_file_passes(tmp_path):
    result = compare_lm(f"hf:{SMOL}", write(tmp_path / "a.gguf", converted(SMOL), "Q4_K_M"), TEXT)
    assert result.causes == ()
    assert 0.01 < result.kl < 0.3


def test_the_kl_is_that_of_llama_perplexity(conversion, tmp_path):
    # A fault's KL is the same on any CPU, as that of quantising is not.
    plain, wrong = write(tmp_path / "a.gguf", conversion()), write(tmp_path / "b.gguf", conversion(), "F32", swapped)
    ours, theirs = kl_on_the_same_tokens(plain, wrong, save_base(plain), adds_bos=True)
    assert ours == pytest.approx(theirs, rel=0.01)
