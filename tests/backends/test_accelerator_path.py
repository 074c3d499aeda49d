"""What isoeval does for a model on an accelerator: on a GPU if there is one, and on the CPU treated as one."""

import copy
from collections import Counter

import numpy as np
import pytest

import isoeval
from isoeval import evaluate
from isoeval.plugin_api import host_dtype
from isoeval.tensors import on_device
from isoeval.tensors.device_hash import BLOCK_WORDS, row_digests
from tests.cache.nets import frozen
from tests.support import classifier, samples

RANDOM = np.random.default_rng(0)
SCORES = (RANDOM.integers(-6, 7, (37, 5, 11)) / 2).astype("float32")
LABELS = np.where(RANDOM.random((37, 5)) < 0.2, -100, RANDOM.integers(11, size=(37, 5)))
METRICS = [f"{name},ignore=-100" for name in ("accuracy", "top3", "f1", "confusion", "cross_entropy,shift=1")]


@pytest.fixture
def log(framework, monkeypatch):
    """Each transfer that starts and each wait for one, in order."""
    transfers, events = isoeval.get_backend(framework).transfers, []
    upload, download = transfers.upload, transfers.download

    def downloading(tensor):
        events.append(("down", tuple(tensor.shape)))
        arrived = download(tensor)
        return lambda: events.append(("wait", None)) or arrived()

    monkeypatch.setattr(transfers, "upload", lambda t, *rest: events.append(("up", tuple(t.shape))) or upload(t, *rest))
    monkeypatch.setattr(transfers, "download", downloading)
    return events


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("outputs", [None, False])
@pytest.mark.parametrize("overlap", [None, True])
def test_metrics_and_rows_are_those_of_the_host(framework, device, dtype, outputs, overlap):
    data = {"x": SCORES.astype(host_dtype(dtype)), "labels": LABELS}
    expected = evaluate(lambda x: x, data, metrics=METRICS).metrics
    options = {"backend": framework, "device": device, "batch_size": 8, "outputs": outputs, "overlap": overlap}
    run = evaluate(lambda x: x, data, metrics=METRICS, **options)
    if outputs is False:
        expected["cross_entropy"] = pytest.approx(expected["cross_entropy"], rel=1e-6)
    else:
        assert run.read("output").tobytes() == data["x"].tobytes()
    assert run.metrics == expected


def test_by_default_no_copy_is_left_running(framework, device, log):
    net, (x, labels) = classifier(framework), samples()
    evaluate(
        net, (x, labels), metrics=["accuracy", "top2", "cross_entropy"], device=device, batch_size=4, outputs=False
    )
    assert isoeval.locate(net, copy.deepcopy(net), x, device=device)
    isoeval.ResultsAccumulator().update(preds=isoeval.convert(x, framework, device=device))
    assert log == []


def test_with_overlap_only_shares_come_back_and_none_is_waited_for_before_the_next_call(framework, device, log):
    def model(x):
        log.append(("call", None))
        return x

    data, options = (SCORES[:32], LABELS[:32]), {"backend": framework, "device": device, "batch_size": 8}
    evaluate(model, data, metrics=["accuracy,ignore=-100"], outputs=False, overlap=True, **options)
    assert Counter(event for event in log if event[1]) == {("up", (8, 5, 11)): 4, ("down", (8, 5)): 4}
    order = " ".join(kind for kind, _ in log if kind in ("call", "wait"))
    assert order == "call wait call call wait call wait wait"


@pytest.mark.parametrize("overlap", [None, True])
def test_a_model_and_a_loader_that_refill_buffers_and_then_fail(framework, device, tmp_path, overlap):
    result = isoeval.convert(np.zeros((4, 2), "float32"), framework, device=device)

    def model(x):
        result[:] = x
        return {"dense": result, "rows": list(result)}

    def batches():
        x, labels = np.zeros((4, 2), "float32"), np.zeros(4, "int64")
        for number in range(5):
            x[:], labels[:] = number, number
            yield x, labels
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk"):
        evaluate(
            model,
            batches(),
            backend=framework,
            device=device,
            out=tmp_path,
            postprocess=lambda y, _: y,
            overlap=overlap,
        )
    run, numbers = isoeval.open_run(tmp_path), (np.arange(20) // 4).tolist()
    assert [run.read("dense")[:, 0].tolist(), run.read("rows")[:, 0].tolist(), run.read("labels").tolist()] == [
        numbers
    ] * 3


def test_a_resumed_run_without_outputs_has_the_bits_of_an_unbroken_one(framework, device, tmp_path):
    def stopped():
        for start in range(0, 16, 8):
            yield {
                "x": SCORES[start : start + 8],
                "labels": LABELS[start : start + 8],
                "index": range(start, start + 8),
            }
        raise OSError("the disk is gone")

    def model(x):
        return x

    data = {"x": SCORES, "labels": LABELS, "index": np.arange(37)}
    options = {"metrics": METRICS, "backend": framework, "device": device, "outputs": False, "batch_size": 8}
    with pytest.raises(OSError, match="disk"):
        evaluate(model, stopped(), out=tmp_path, **options)
    assert (
        evaluate(model, data, out=tmp_path, resume=True, **options).metrics == evaluate(model, data, **options).metrics
    )


def test_any_flipped_bit_or_swap_changes_its_rows_digest_alone(framework, device):
    backend, array = isoeval.get_backend(framework), RANDOM.standard_normal((3, BLOCK_WORDS + 3), "float32")

    def changed(other):
        before, after = (row_digests(backend, isoeval.convert(x, framework, device=device), 3) for x in (array, other))
        return (before != after).any(axis=(1, 2)).tolist()

    for column, bit in [(0, 0), (1, 15), (BLOCK_WORDS // 2, 16), (-1, 31)]:
        other = array.copy()
        other.view("uint32")[1, column] ^= np.uint32(1 << bit)
        assert changed(other) == [False, True, False]
    assert changed(array[:, np.r_[1, 0, 2 : array.shape[1]]].copy()) == [True] * 3


@pytest.mark.parametrize(("per_sample", "counts"), [(False, (1, 2)), (True, (15, 9))])
def test_a_cache_hits_by_digests_from_the_device(framework, device, per_sample, counts):
    net, x = frozen(classifier(framework)), samples()[0][:8]
    net.to(device)
    other = np.concatenate([x[:7], -x[7:]])
    tensors = [isoeval.convert(rows.copy(), framework, device=device) for rows in (x, x, other)]
    expected = [isoeval.convert(net(tensor), "numpy").copy() for tensor in tensors]
    with isoeval.cache_module(net, per_sample=per_sample) as handle:
        for tensor, right in zip(tensors, expected, strict=True):
            np.testing.assert_allclose(isoeval.convert(result := net(tensor), "numpy"), right, atol=1e-2)
            result[:] = 0
    assert (handle.stats.hits, handle.stats.misses) == counts


def test_the_keys_on_a_disk_are_the_same_in_every_process(framework, device, tmp_path, monkeypatch):
    net, x = frozen(classifier(framework)), isoeval.convert(samples()[0], framework, device=device)
    net.to(device)
    with isoeval.cache_module(net, isoeval.DiskCache(tmp_path)) as handle:
        net(x)
        monkeypatch.setattr(on_device, "is_accelerator", lambda *_: False)
        net(x)
    assert handle.stats.hits == 1


@pytest.mark.parametrize("room", [0, 2**30])
def test_locate_names_a_layer_whether_or_not_the_device_has_room(framework, device, room, monkeypatch):
    monkeypatch.setattr(isoeval.get_backend(framework).transfers, "free_memory", lambda _: room)
    original, x = classifier(framework), samples()[0]
    port = copy.deepcopy(original)
    assert isoeval.locate(original, port, x, device=device)
    isoeval.convert(port[3].weight, "numpy")[...] *= 2
    (finding,) = isoeval.locate(original, port, x, device=device).findings
    assert (finding.layer, finding.causes[0]) == ("3", "weight is 2 times the reference's")


def test_locate_follows_a_layer_that_works_in_place(framework, device):
    nn = __import__(framework).nn
    base = nn.Module if framework == "torch" else nn.Layer

    class Doubling(base):
        def forward(self, x):
            x[:] = x * 2
            return x

    class Net(base):
        def __init__(self):
            super().__init__()
            self.first, self.twice, self.last = nn.Linear(4, 4), Doubling(), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            self.twice(x)
            return self.last(x)

    net = Net()
    assert isoeval.locate(net, copy.deepcopy(net), samples()[0], device=device)


@pytest.mark.parametrize("width", [3, 2**17])
def test_an_accumulator_with_overlap_waits_for_a_batch_only_at_the_next(framework, device, log, width):
    rows, accumulator = RANDOM.random((40, width), "float32"), isoeval.ResultsAccumulator(40, overlap=True)
    buffer, labels = isoeval.convert(rows[:8].copy(), framework, device=device), np.zeros(8, "int64")
    for index in np.split(np.arange(40)[::-1].copy(), 5):
        buffer[:], labels[:] = isoeval.convert(rows[index], framework, device=device), index
        accumulator.update(index=index, preds=buffer, labels=labels)
        index[:] = 0
    assert " ".join(kind for kind, _ in log) == "down" + " down wait" * 4
    with pytest.raises(isoeval.DataError, match="8 rows"):
        accumulator.update(index=[0], preds=buffer, labels=[0])
    result = accumulator.accumulate()
    assert np.array_equal(isoeval.convert(result["preds"], "numpy"), rows)
    assert result["labels"].tolist() == list(range(40))
