"""A folder with a config.json, or hf:NAME, as a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import isoeval
from isoeval import DataError, ModelError, evaluate
from isoeval_conformance import check_backend
from tests.language.ports import load
from tests.support import ROOT, assert_documented, cli

TEXTS = ["the tide turns", "a long and a very slow tide", "turns"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "tide", "turn", "##s", "a", "long", "and", "very", "slow"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
NAMES = {0: "ebb", 1: "flood", 2: "slack"}
SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def saved(folder, kind, config=None):
    torch.manual_seed(0)
    config = config or transformers.BertConfig(
        vocab_size=len(WORDS), id2label=NAMES, max_position_embeddings=32, initializer_range=0.5, **SIZES
    )
    model, tokenizer = kind(config).eval(), transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)})
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def test_the_backend_conforms():
    report = check_backend("transformers")
    assert_documented(report)
    assert sum(result.status == "passed" for result in report.results if result.id.startswith("LANGUAGE")) == 5


def test_a_classifier_takes_texts_pairs_and_the_names_of_its_classes(tmp_path):
    model, tokenizer = saved(tmp_path, transformers.BertForSequenceClassification)
    run = evaluate(tmp_path, {"text": TEXTS, "label": ["slack", "ebb", "ebb"]}, metrics="accuracy")
    expected = np.concatenate([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    np.testing.assert_allclose(run.read("outputs/logits"), expected, atol=1e-5)
    assert run.metrics["accuracy"] == np.mean(expected.argmax(-1) == [2, 0, 0])
    pairs = {"premise": TEXTS, "hypothesis": TEXTS[::-1]}
    expected = model(**tokenizer(*pairs.values(), padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(
        evaluate(tmp_path, pairs, inputs=list(pairs)).read("outputs/logits"), expected, atol=1e-5
    )
    by_name = evaluate(tmp_path, pairs, inputs={"text_pair": "hypothesis", "text": "premise"})
    np.testing.assert_allclose(by_name.read("outputs/logits"), expected, atol=1e-5)
    with pytest.raises(DataError, match="inputs="):
        evaluate(tmp_path, pairs)
    assert len(evaluate(tmp_path, {"text": ["tide " * 100]})) == 1


def test_a_tagger_scores_each_word_once(tmp_path):
    model, tokenizer = saved(tmp_path, transformers.BertForTokenClassification)
    rows = [
        {"tokens": ["turns", "the", "tide"], "labels": ["ebb", "slack", "ebb"]},
        {"tokens": ["a"], "labels": ["flood"]},
    ]
    (tmp_path / "tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = evaluate(tmp_path, tmp_path / "tags.jsonl", metrics="accuracy")
    first, second = (model(**tokenizer(text, return_tensors="pt")).logits[0] for text in ("turns the tide", "a"))
    expected = np.concatenate([first[[1, 3, 4]], second[[1]]])
    np.testing.assert_allclose(np.concatenate(run.read("outputs/logits")), expected, atol=1e-5)
    assert run.metrics["accuracy"] == np.mean(expected.argmax(-1) == [0, 2, 0, 1])
    with pytest.raises(DataError, match="the model takes 32"):
        evaluate(tmp_path, {"text": ["tide " * 100]})


def test_an_image_classifier_takes_a_folder_of_some_of_its_classes(tmp_path):
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=NAMES, **SIZES)
    model = transformers.ViTForImageClassification(config).eval().requires_grad_(False)
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    images = [Image.fromarray(np.random.default_rng(n).integers(0, 255, (9 + n, 12, 3), "uint8")) for n in range(2)]
    for name, image in zip(("ebb", "slack"), images, strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        image.save(tmp_path / "photos" / name / "a.png")
    run = evaluate(tmp_path / "model", tmp_path / "photos", metrics="accuracy")
    expected = model(**processor(images, return_tensors="pt")).logits
    np.testing.assert_allclose(run.read("outputs/logits"), expected, atol=1e-5)
    assert run.read("labels/label").tolist() == [0, 2]


def test_a_sentence_encoder_pools_as_its_files_say(tmp_path):
    model, tokenizer = saved(tmp_path, transformers.BertModel)
    modules = [
        {"type": f"sentence_transformers.models.{n}", "path": n} for n in ("Transformer", "Pooling", "Normalize")
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    means = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS])
    found = evaluate(tmp_path, {"text": TEXTS}).read("outputs/embedding")
    np.testing.assert_allclose(found, means / means.norm(dim=1, keepdim=True), atol=1e-5)
    (tmp_path / "modules.json").write_text(json.dumps([*modules, {"type": "Dense", "path": "Dense"}]))
    with pytest.raises(ModelError, match=r"Dense.* does not repeat"):
        evaluate(tmp_path, {"text": TEXTS})


def test_a_causal_models_perplexity_is_that_of_its_own_loss(tiny):
    model, tokenizer = load(tiny()).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(tiny())
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    loss = np.average([model(ids, labels=ids).loss for ids in rows], weights=[ids.numel() - 1 for ids in rows])
    run = evaluate(tiny(), {"text": TEXTS}, metrics="perplexity,shift=1", outputs=False)
    assert list(run.metrics.values()) == [pytest.approx(np.exp(loss), rel=1e-4)]


@pytest.mark.parametrize("chat", [False, True])
def test_generated_text_is_that_of_each_prompt_alone(tiny, chat):
    model, tokenizer = load(tiny()), transformers.AutoTokenizer.from_pretrained(tiny())
    expected = []
    for text in TEXTS:
        asked = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True) if chat else tokenizer(text)
        tokens = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=5)[0, len(ids["input_ids"]) :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    data = {"text": TEXTS, "label": expected}
    run = evaluate(tiny(), data, metrics="cer", generate={"max_new_tokens": 5, "chat": chat})
    assert (list(run.read("outputs/text")), run.metrics["cer"]) == (expected, 0)


def test_a_run_of_generation_resumes_only_with_the_same_options(tiny, tmp_path):
    for _ in range(2):
        evaluate(tiny(), {"text": TEXTS}, out=tmp_path, generate={"max_new_tokens": 3}, resume=True)
    with pytest.raises(isoeval.IsoevalError, match="max_new_tokens"):
        evaluate(tiny(), {"text": TEXTS}, out=tmp_path, generate={"max_new_tokens": 4}, resume=True)
    with pytest.raises(ModelError, match="no option 'max_tokns'"):
        evaluate(tiny(), {"text": TEXTS}, generate={"max_tokns": 4})
    with pytest.raises(ModelError, match="counts a batch's padding"):
        evaluate(tiny(), {"text": TEXTS}, generate={"max_length": 14})


def test_a_sequence_to_sequence_model_generates(tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(WORDS), initializer_factor=5.0, **sizes)
    model, tokenizer = saved(tmp_path, transformers.T5ForConditionalGeneration, config)
    tokens = [model.generate(tokenizer(text, return_tensors="pt")["input_ids"], max_new_tokens=4)[0] for text in TEXTS]
    found = evaluate(tmp_path, {"text": TEXTS}, generate={"max_new_tokens": 4}).read("outputs/text")
    assert list(found) == tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert any(found)
    with pytest.raises(DataError, match="generate=True"):
        evaluate(tmp_path, {"text": TEXTS})


def test_weights_that_would_be_random_are_refused(tmp_path):
    saved(tmp_path, transformers.BertModel)
    with pytest.raises(ModelError, match="would be random"):
        isoeval.load_model(tmp_path, options={"auto_class": "AutoModelForSequenceClassification"})


def test_remote_code_runs_only_when_asked(tiny, tmp_path, monkeypatch):
    folder, mark = Path(shutil.copytree(tiny(), tmp_path / "model")), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "architectures": ["Own"]}
    own["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **own}))
    for call in (lambda: isoeval.load_model(folder), lambda: isoeval.compare_lm(tiny(), folder)):
        with pytest.raises(ModelError, match="not run unasked"):
            call()
    assert not mark.exists()
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert len(evaluate(isoeval.load_model(folder, options={"trust_remote_code": True}), {"text": TEXTS})) == 3
    assert mark.exists()


def test_a_model_gets_only_the_inputs_that_it_takes(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=len(WORDS), dim=16, hidden_dim=16, n_heads=2, n_layers=1)
    saved(tmp_path / "model", transformers.DistilBertForSequenceClassification, config)
    isoeval.record(tmp_path / "model", {"text": TEXTS}, out=tmp_path / "recording")
    assert isoeval.locate(tmp_path / "recording", tmp_path / "model").passed


def test_a_gate_on_perplexity_takes_runs_of_two_batch_sizes(tiny):
    options = {"metrics": "perplexity,shift=1", "outputs": False}
    runs = [evaluate(tiny(), {"text": TEXTS}, batch_size=size, **options) for size in (1, 3)]
    assert isoeval.compare(*runs, max_drop={"perplexity": 0.1}).passed


def test_compare_and_locate_lend_the_tokenizer_to_the_other_side(tmp_path):
    model, _ = saved(tmp_path, transformers.BertForSequenceClassification)
    assert isoeval.compare(tmp_path, model, data={"text": TEXTS}).passed
    model.bert.encoder.layer[0].output.LayerNorm.eps = 0.1
    assert not isoeval.compare(tmp_path, model, data={"text": TEXTS}).passed
    assert isoeval.locate(model, tmp_path, {"text": TEXTS}).first == "bert.encoder.layer.0.output.LayerNorm"


@pytest.mark.pretrained
def test_a_hub_name_needs_no_python_file_and_its_revision_is_recorded(tmp_path):
    data = ROOT / "examples" / "own_data" / "reviews.csv"
    done = cli("run", f"hf:{SST}", "--data", data, "--metric", "accuracy", "--nproc", 2, "--out", tmp_path / "run")
    assert "0.9000" in done.stdout, done.stderr
    revision = isoeval.open_run(tmp_path / "run").provenance["origin"]["revision"]
    assert len(revision) == 40
    assert isoeval.compare(tmp_path / "run", f"hf:{SST}@{revision}", data=data).passed
    with pytest.raises(ModelError, match="Check the name, the revision"):
        isoeval.load_model(f"hf:{SST}@no-such-branch")


@pytest.mark.pretrained
def test_the_command_generates_and_scores_text(tmp_path):
    (tmp_path / "a.csv").write_text(
        "text,target\ntranslate English to German: The house is small.,Das Haus ist klein.\n"
    )
    arguments = ("--data", "a.csv", "--generate", "max_new_tokens=8,num_beams=2", "--metric", "wer", "--out", "run")
    done = cli("run", "hf:google-t5/t5-small", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert list(isoeval.open_run(tmp_path / "run").read("outputs/text")) == ["Das Haus ist klein."]
