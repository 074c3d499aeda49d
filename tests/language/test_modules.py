"""compare_lm on live modules."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import isoeval
from isoeval import DataError, ModelError, UnsupportedError, compare_lm
from isoeval.language.texts import SAMPLE
from tests.language.files import SMOL
from tests.language.ports import load, paddle_port, with_wrong_cache_position
from tests.support import cli

TEXT = SAMPLE.read_text("utf-8")[:400]


def places(result):
    return [(finding.step, finding.place) for finding in result.findings]


@pytest.fixture(params=["tiny", pytest.param(SMOL, marks=pytest.mark.faults)])
def source(request, tiny):
    return tiny() if request.param == "tiny" else request.param


def test_a_model_is_itself(tiny):
    result = compare_lm(tiny(), load(tiny()), TEXT)
    assert (result.passed, result.causes, result.top1_agreement) == (True, (), 1)
    assert result.kl < 1e-6
    assert result.perplexity_ratio == pytest.approx(1)
    assert result.greedy.agrees_for == result.greedy.steps


def test_a_bfloat16_copy_passes_and_with_a_wrong_cache_position_fails_in_decoding(source):
    original, copy = load(source), load(source, "bfloat16")
    result = compare_lm(original, copy, TEXT)
    assert result.passed
    assert 0 < result.kl < 0.01
    assert result.float32_error < 1e-5
    assert places(compare_lm(original, with_wrong_cache_position(copy), TEXT)) == [("decoding", "cache")]


def test_a_paddle_port_passes_and_its_faults_in_decoding_are_named(source):
    original = load(source)
    port = paddle_port(original)
    assert compare_lm(original, port, TEXT).causes == ()
    for port.fault, place in (("cache position", "cache"), ("mask", "padded batch")):
        assert places(compare_lm(original, port, TEXT)) == [("decoding", place)]


def test_an_int8_copy_passes_and_its_faults_are_named(source, monkeypatch):
    original, copy, scaled = (load(source) for _ in range(3))
    monkeypatch.syspath_prepend(Path(sys.prefix, "torchao"))
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    scaled.model.layers[1].mlp.up_proj.weight.data *= 1.05
    for model in (copy, scaled):
        quantize_(model, Int8WeightOnlyConfig(), lambda layer, path: path.endswith("proj"))
    result = compare_lm(original, copy, TEXT)
    assert result.passed
    assert 0 < result.kl < 0.05
    assert result.float32_error < 1e-5
    causes = compare_lm(original, scaled, TEXT).causes
    assert causes == ("model.layers.1.mlp.up_proj.weight: it is the original times 1.05",)
    assert places(compare_lm(original, with_wrong_cache_position(copy), TEXT)) == [("decoding", "cache")]


def test_a_fault_that_bfloat16_would_hide_fails_in_float32(tiny):
    copy = load(tiny(), "bfloat16")
    copy.model.layers[1].self_attn.scaling *= 1.01
    assert places(compare_lm(load(tiny()), copy, TEXT)) == [("function", "float32 check")]
    unchecked = compare_lm(load(tiny()), copy, TEXT, check_float32=False)
    assert unchecked.passed
    assert "were not checked" in unchecked.notes[0]


def test_a_setting_and_a_weight_are_named(tiny):
    other = transformers.AutoModelForCausalLM.from_pretrained(tiny(), rms_norm_eps=1e-3)
    other.model.norm.weight.data += 1
    assert compare_lm(tiny(), other, TEXT).causes == (
        "rms_norm_eps: the candidate has 0.001, and the reference 1e-06",
        "model.norm.weight: it is the original plus 1",
    )


def test_a_copy_that_was_saved_in_16_bits_passes(tiny, tmp_path):
    for dtype in ("bfloat16", "float16"):
        load(tiny(), dtype).save_pretrained(tmp_path)
        assert compare_lm(tiny(), tmp_path, TEXT).causes == compare_lm(tmp_path, tiny(), TEXT).causes == ()


class Wrapper(torch.nn.Module):
    def __init__(self, model, factor=lambda ids: 1):
        super().__init__()
        self.inner, self.factor = model, factor

    def forward(self, ids):
        return self.inner(ids).logits * self.factor(ids)


def test_a_fault_late_in_the_window_or_in_the_text_fails(tiny):
    original, ids = load(tiny()), np.random.default_rng(0).integers(10, 400, (3, 512))
    late = Wrapper(original, lambda ids: 1 + 0.01 * (torch.arange(ids.shape[1]) > 500)[:, None])
    assert places(compare_lm(original, late, ids)) == [("function", "float32 check")]
    ids[2, 5] = 7
    rare = Wrapper(original, lambda ids: 1 + 0.1 * (ids == 7).any())
    assert places(compare_lm(original, rare, ids)) == [("cost", "KL")]


def test_the_weights_within_a_wrapper_are_compared(tiny):
    other = load(tiny())
    other.model.embed_tokens.weight.data[400] = 0
    assert places(compare_lm(load(tiny()), Wrapper(other), [5, 6, 7])) == [
        ("function", "inner.model.embed_tokens.weight")
    ]


def test_other_architectures_are_themselves_and_no_other():
    def built(kind, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.2, **options)
        return transformers.AutoModelForCausalLM.from_config(config)

    heads, ids = {"num_attention_heads": 2, "num_key_value_heads": 2}, list(range(3, 43))
    assert compare_lm(built("mamba"), built("mamba"), ids).causes == ()
    result = compare_lm(built("mixtral", **heads), built("mixtral", hidden_act="gelu", **heads), ids)
    assert places(result) == [("function", "float32 check")]


def test_max_kl_gates_the_cost(tiny):
    original, copy = load(tiny()), load(tiny(), "bfloat16")
    kl = compare_lm(original, copy, TEXT).kl
    assert compare_lm(original, copy, TEXT, max_kl=kl * 1.1).passed
    assert places(compare_lm(original, copy, TEXT, max_kl=kl * 0.9)) == [("cost", "KL")]


def test_nan_never_passes(tiny):
    broken = load(tiny())
    broken.lm_head.register_forward_hook(lambda layer, args, output: output * torch.nan)
    for check in (True, False):
        result = compare_lm(tiny(), broken, TEXT, check_float32=check, max_kl=100)
        assert ("cost", "KL") in places(result)
        assert "DIFFERENT" in str(result)
        assert "DIFFERENT" in result.to_html()


def test_neither_model_is_changed(tiny):
    models = load(tiny()).train(), load(tiny(), "bfloat16").train()
    before = [isoeval.fingerprint(dict(model.state_dict())) for model in models]
    compare_lm(*models, TEXT)
    assert [isoeval.fingerprint(dict(model.state_dict())) for model in models] == before
    assert all(layer.training and "forward" not in vars(layer) for model in models for layer in model.modules())


def test_two_ports_take_a_tokenizer_or_ids(tiny):
    ports = [paddle_port(load(tiny())) for _ in range(2)]
    assert compare_lm(*ports, TEXT, tokenizer=tiny()).passed
    assert compare_lm(*ports, np.arange(40).reshape(2, 20)).cost.tokens == 38
    with pytest.raises(DataError, match="Neither model has a tokenizer"):
        compare_lm(*ports, TEXT)


def test_what_cannot_be_compared_is_refused(tiny):
    with pytest.raises(ModelError, match="no causal language model"):
        compare_lm(tiny(), load(tiny()).model, TEXT)
    with pytest.raises(DataError, match="takes 1,024 tokens"):
        compare_lm(tiny(), tiny(), context=2048)
    with pytest.raises(DataError, match="finite number"):
        compare_lm(tiny(), tiny(), max_kl=float("nan"))
    model = load(tiny())
    with pytest.raises(UnsupportedError, match="check_float32=False"):
        compare_lm(model, isoeval.load_model(lambda ids: model(ids).logits, backend="torch"), TEXT)


def test_the_command_gives_its_verdict_as_text_json_and_a_page(tiny, tmp_path):
    other = transformers.AutoModelForCausalLM.from_pretrained(tiny(), rms_norm_eps=1e-3)
    other.save_pretrained(tmp_path / "<b>other")
    (tmp_path / "text.txt").write_text(TEXT)
    done = cli("compare-lm", tiny(), "<b>other", "--text", "text.txt", "--json", "--html", "page.html", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["passed"], found["causes"][0][:13]) == (1, False, "rms_norm_eps:")
    assert found["kl"] == found["cost"]["kl"] > 0
    assert 0 < found["top1_agreement"] <= 1
    page = (tmp_path / "page.html").read_text()
    assert "<polyline" in page
    assert "<b>other" not in page
    done = cli("compare-lm", tiny(), tiny(), "--text", "none.txt", cwd=tmp_path)
    assert done.returncode == 2
    assert "'none.txt' is no file" in done.stderr
