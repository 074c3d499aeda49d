"""What each rank does to check real metrics against a plain loop."""

import io
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch

import isoeval
from isoeval import Metric, evaluate

RANDOM = np.random.default_rng(0)


def on_one_and_two(name, model, data, expected, **options):
    """Check a metric with and without stored outputs, alone and on both ranks, and after a resume."""

    def stopping(outputs, batch):
        if (calls := next(count)) == 2:
            raise KeyboardInterrupt(calls)
        return outputs

    for outputs in (options.pop("outputs", None), False):
        for group in (False, None):
            run = evaluate(model, data, group=group, outputs=outputs, batch_size=4, **options)
            assert next(iter(run.metrics.values())) == pytest.approx(expected, rel=1e-5), (name, outputs, group)
        out, count = Path(sys.argv[2]) / f"{name}-{outputs}", iter(range(99))
        if torch.distributed.get_rank() == 0:
            with pytest.raises(KeyboardInterrupt):
                evaluate(
                    model, data, group=False, out=out, outputs=outputs, batch_size=4, postprocess=stopping, **options
                )
        torch.distributed.barrier()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*computed again")
            run = evaluate(model, data, out=out, resume=True, outputs=outputs, batch_size=4, **options)
        assert next(iter(run.metrics.values())) == pytest.approx(expected, rel=1e-5), (name, outputs, "resumed")


def library_metrics():
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.metrics.test_libraries import check_values

    check_values()


def mean_iou():
    scores, labels = RANDOM.normal(size=(37, 3, 8, 8)).astype("float32"), RANDOM.integers(3, size=(37, 8, 8))
    labels[:, 0] = 255
    both, either = np.zeros((2, 3))
    for score, label in zip(scores, labels, strict=True):
        for number in range(3):
            predicted, true = (score.argmax(0) == number) & (label != 255), label == number
            both[number] += (predicted & true).sum()
            either[number] += (predicted | true).sum()
    on_one_and_two("iou", lambda x: x, (scores, labels), (both / either).mean(), metrics="iou,ignore=255")


def coco_map(true, found):
    from faster_coco_eval import COCO, COCOeval_faster

    def annotations(columns):
        return [
            {"image_id": image, "category_id": int(columns["labels"][image][k]), "bbox": box.tolist(), "iscrowd": 0}
            | {
                "area": float(box[2] * box[3]),
                "score": float(columns["scores"][image][k]) if "scores" in columns else 1,
            }
            for image, boxes in enumerate(columns["boxes"])
            for k, box in enumerate(boxes)
        ]

    images, categories = [{"id": k} for k in range(len(true["boxes"]))], [{"id": 0}, {"id": 1}]
    known = [{**one, "id": k + 1} for k, one in enumerate(annotations(true))]
    truth = COCO({"images": images, "categories": categories, "annotations": known})
    with redirect_stdout(io.StringIO()):
        result = COCOeval_faster(truth, truth.loadRes(annotations(found)), "bbox")
        result.run()
    return result.stats[0]


def detection():
    targets = [
        {"boxes": RANDOM.uniform(20, 90, (k % 4, 4)), "labels": RANDOM.integers(2, size=k % 4)} for k in range(37)
    ]
    found = [
        {**t, "boxes": t["boxes"] + RANDOM.normal(0, 4, t["boxes"].shape), "scores": RANDOM.random(len(t["labels"]))}
        for t in targets
    ]
    expected = coco_map(*({key: [row[key] for row in rows] for key in rows[0]} for rows in (targets, found)))
    assert 0.1 < expected < 0.9
    metric = Metric(coco_map, output=["boxes", "scores", "labels"], label=["boxes", "labels"])
    on_one_and_two("map", lambda images: [found[k] for k in images], (np.arange(37), targets), expected, metrics=metric)


def word_errors():
    import torchmetrics

    right = [" ".join(RANDOM.choice(list("abcde"), 3 + k % 5)) for k in range(37)]
    plain = torchmetrics.text.WordErrorRate(sync_on_compute=False)
    for text in right:
        plain.update(text[2:].replace("a", "b"), text)
    metric = torchmetrics.text.WordErrorRate()
    data = {"text": right, "labels": right}
    on_one_and_two(
        "wer", lambda texts: [t[2:].replace("a", "b") for t in texts], data, float(plain.compute()), metrics=metric
    )
    assert metric.update_count == 0


def area_under_the_curve():
    import paddle

    labels = RANDOM.integers(2, size=(37, 1))
    logits = (RANDOM.normal(size=(37, 2)) + np.eye(2)[labels[:, 0]]).astype("float32")
    plain = paddle.metric.Auc()
    for row, label in zip(logits, labels, strict=True):
        plain.update(torch.tensor(row[None]).softmax(1).numpy(), label[None])
    metric = Metric(paddle.metric.Auc(), takes="probabilities")
    on_one_and_two("auc", lambda x: x, (logits, labels), plain.accumulate(), metrics=metric)


def small():
    for part in (mean_iou, detection, word_errors, area_under_the_curve):
        part()


def perplexity():
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    tokens = tokenizer(
        [f"The number {k} is{' very' * (k % 4)} small." for k in range(11)], padding=True, return_tensors="pt"
    )
    data = {**tokens, "labels": tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)}
    with torch.no_grad():
        expected = float(net(**data).loss.exp())
    for group in (False, None):
        run = evaluate(net, data, metrics="perplexity,shift=1,ignore=-100", outputs=False, batch_size=4, group=group)
        assert (run.metrics["perplexity"], list(run.fields)) == (pytest.approx(expected, rel=1e-4), ["labels/labels"])


if __name__ == "__main__":
    warnings.simplefilter("error", isoeval.IsoevalWarning)
    torch.distributed.init_process_group("gloo")
    globals()[sys.argv[1]]()
