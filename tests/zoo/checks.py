"""What isoeval must get right on any model. A check raises `Unfit` if the model does not lend itself to it."""

import copy
import itertools
import tempfile
from contextlib import contextmanager, suppress

import torch

import isoeval
from tests.zoo.models import Scores, with_bent_layer, with_edited_forward


class Unfit(Exception):
    pass


@contextmanager
def preparing():
    try:
        yield
    except Exception as cause:
        raise Unfit from cause


@torch.no_grad()
def gap(one, other, batch):
    def scores(model):
        inputs = {name: own.to(model.dtype) if own.is_floating_point() else own for name, own in batch.items()}
        return model(**inputs).logits.float()

    ours, theirs = scores(one), scores(other)
    if "attention_mask" in batch:
        ours, theirs = (own[batch["attention_mask"] == 1] for own in (ours, theirs))
    return ((ours - theirs).abs().max() / ours.abs().max()).item()


def faulty(model, batch, copies):
    with preparing():
        for twin, path in itertools.islice(copies(model), 12):
            with suppress(RuntimeError, IndexError, TypeError):  # An edit may break a shape.
                if 3e-3 < gap(model, twin, batch) < 1e3:
                    return twin, path
    raise Unfit


def assert_agree(one, other, batch):
    for result in (isoeval.compare(one, other, data=batch), isoeval.locate(one, other, batch)):
        assert result, str(result)


def fused_attention(model, batch):
    with preparing():
        twin = copy.deepcopy(model)
        twin.set_attn_implementation("sdpa")
        assert gap(model, twin, batch) < 1e-5
    assert_agree(model, twin, batch)


def bfloat16(model, batch):
    with preparing():
        twin = copy.deepcopy(model).bfloat16()
        assert gap(model, twin, batch) < 1
    assert_agree(model, twin, batch)


def fault_in_a_layer(model, batch, copies=with_bent_layer):
    twin, path = faulty(model, batch, copies)
    found = isoeval.locate(model, twin, batch)
    assert [finding.layer for finding in found.findings] == [path], f"not {path}: {found}"


def fault_in_a_forward(model, batch):
    fault_in_a_layer(model, batch, with_edited_forward)


def fault_in_bfloat16(model, batch):
    twin, path = faulty(model, batch, with_edited_forward)
    with preparing():
        ours, theirs = copy.deepcopy(model).bfloat16(), twin.bfloat16()
        gap(ours, theirs, batch)
    assert not (result := isoeval.compare(ours, theirs, data=batch)), f"missed {path}: {result}"


def weights_found(model, batch):
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    isoeval.copy_weights(model, twin, names="auto", data=batch)
    assert gap(model, twin, batch) < 1e-5


@contextmanager
def exported(model, batch):
    with tempfile.TemporaryDirectory() as folder:
        with preparing():
            scores, names = Scores(model, list(batch)).eval(), ["a", "b"][: len(batch)]
            torch.onnx.export(scores, tuple(batch.values()), f"{folder}/model.onnx", input_names=names, verbose=False)
            inputs = dict(zip(names, batch.values(), strict=True))
            expected = scores(**inputs).detach()
            error = (torch.tensor(isoeval.load_model(f"{folder}/model.onnx")(**inputs)) - expected).abs().max()
            assert error < 2e-5 * expected.abs().max()
        yield f"{folder}/model.onnx", inputs


def export(model, batch):
    with exported(model, batch) as (path, inputs):
        assert_agree(Scores(model, list(batch)), path, inputs)


def fault_in_an_export(model, batch):
    twin, layer = faulty(model, batch, with_bent_layer)
    with exported(twin, batch) as (path, inputs):
        found = isoeval.locate(Scores(model, list(batch)), path, inputs)
    places = [(finding.layer, finding.candidate_layer) for finding in found.findings]
    assert [f"model.{layer}" in place for place in places] == [True], f"not {layer}: {found}"


CHECKS = {
    check.__name__: check
    for check in (
        *(fused_attention, bfloat16, fault_in_a_layer, fault_in_a_forward),
        *(fault_in_bfloat16, weights_found, export, fault_in_an_export),
    )
}
