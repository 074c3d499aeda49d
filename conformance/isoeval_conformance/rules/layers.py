"""Rules for describing layers: a nested model, and single layers of each kind."""

from __future__ import annotations

import numpy as np

import isoeval
from isoeval_conformance import nested
from isoeval_conformance.catalogue import CATALOGUE
from isoeval_conformance.expectations import NotApplicable, expect_bits, expect_close, expect_equal
from isoeval_conformance.inputs import array_of, floats_among
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import NEEDS, expect_weights, weights_in
from isoeval_conformance.subject import Subject


@rule("LAYER-001", *NEEDS, call="modules.layers(model), weight.read()")
def nested_layers_are_described(subject: Subject) -> None:
    """Nested layers have their whole paths, kinds, settings and weights, with attention's projections apart."""
    subject.given("the kit's nested model")
    model = subject.kit.nested_model(nested.weights())
    layers = {layer.path: layer for layer in subject.backend.modules.layers(model)}
    # A framework's attention may have further layers without weights, such as its softmax.
    kinds = {path: layer.kind for path, layer in layers.items() if layer.weights or path in nested.KINDS}
    expect_equal(kinds, nested.KINDS)
    expect_equal([path for path in layers if path and "." not in path], ["stem", "embed", "block", "head"])
    expect_equal({"aliases": {layers[path].alias for path in nested.KINDS}}, {"aliases": {None}})
    for path, expected in nested.SETTINGS.items():
        subject.given(f"the settings of {path} in the kit's nested model")
        expect_equal({name: layers[path].settings.get(name) for name in expected}, expected)
    expect_weights(subject, model, nested.weights(), "(the nested one)")


@rule("LAYER-002", *NEEDS, call="weight.write(array), then isoeval.evaluate(model, data)")
def nested_weights_can_be_written(subject: Subject) -> None:
    """With canonical weights written to it, the nested model gives NumPy's result for its two inputs by name."""
    subject.given("the kit's nested model, built with weights of 1")
    model = subject.kit.nested_model({name: np.ones_like(array) for name, array in nested.weights().items()})
    for name, weight in weights_in(subject, model).items():
        weight.write(nested.weights()[name])
    image, tokens = nested.inputs()
    run = isoeval.evaluate(model, {"tokens": tokens, "image": image}, batch_size=4)
    expect_close(np.asarray(run.read("outputs/output")), nested.outputs(nested.weights()))


@rule("LAYER-003", *NEEDS, call="isoeval.locate(reference, candidate, data)")
def nested_faults_are_located(subject: Subject) -> None:
    """locate names a changed weight of the nested model at its layer, and at no other."""
    data = dict(zip(("image", "tokens"), nested.inputs(), strict=True))
    for path in ("stem.conv", "embed", "block.norm", "block.attn.k_proj", "head"):
        subject.given(f"the kit's nested model, and one with twice the weight in {path}")
        changed = {**nested.weights(), f"{path}.weight": 2 * nested.weights()[f"{path}.weight"]}
        found = isoeval.locate(subject.kit.nested_model(nested.weights()), subject.kit.nested_model(changed), data)
        expect_equal([finding.layer for finding in found.findings], [path])


@rule("LAYER-004", *NEEDS, call="modules.layers(layer), weight.write(array), then layer(x)")
def each_kind_is_canonical(subject: Subject) -> None:
    """Each layer of the catalogue that the kit builds has its kind and settings, and canonical weights."""
    if not (layers := subject.kit.layer_samples()):
        raise NotApplicable("its kit builds no layer of the catalogue")
    random, is_last = np.random.default_rng(0), subject.kit.has("channels_last") and subject.kit.channels_last
    for name, module in layers.items():
        sample, layer = CATALOGUE[name], subject.backend.modules.layers(module)[0]
        subject.given(sample.built_as)
        expect_equal(
            {
                "kind": layer.kind,
                "quantised": layer.quantised,
                **{key: layer.settings.get(key) for key in sample.settings},
            },
            {"kind": sample.kind, "quantised": False, **sample.settings},
        )
        expect_equal({"operation": layer.operation}, {"operation": sample.operation or layer.operation})
        if sample.shapes is None:
            continue
        weights = weights_in(subject, module)
        expect_equal({role: weight.shape for role, weight in weights.items()}, sample.shapes)
        values = {role: random.normal(size=shape).astype("float32") for role, shape in sample.shapes.items()}
        for role, array in values.items():
            weights[role].write(array)
            expect_bits(weights_in(subject, module)[role].read(), array)
        if sample.compute is not None:
            inputs = [random.normal(size=shape).astype("float32") for shape in sample.inputs]
            axis = -1 if is_last and inputs[0].ndim == 4 else 1
            result = subject.run(module, *(np.moveaxis(x, 1, axis) for x in inputs))
            found = subject.kit.values(result[0] if isinstance(result, tuple) else result)
            expect_close(np.moveaxis(found, axis, 1), sample.compute(values, *inputs))


@rule("LAYER-005", *NEEDS, call="modules.layers(layer)[0].training")
def training_settings_are_canonical(subject: Subject) -> None:
    """Dropout rates, shared masks and a batch norm's momentum have their canonical names and meanings."""
    layers = {name: own for name, own in subject.kit.layer_samples().items() if CATALOGUE[name].training is not None}
    if not layers:
        raise NotApplicable("its kit builds no layer of the catalogue that has settings for training")
    for name, module in layers.items():
        subject.given(CATALOGUE[name].built_as)
        found, expected = subject.backend.modules.layers(module)[0].training, CATALOGUE[name].training
        expect_equal({key: found.get(key) for key in expected} if expected else dict(found), expected)


@rule("LAYER-006", *NEEDS, call="weight.read(), weight.write(array), weight.arrange(array)")
def weights_keep_their_dtype(subject: Subject) -> None:
    """A nested weight that is not square is read and written bit for bit, in each float of 16 to 64 bits."""
    for dtype in floats_among(subject.dtypes):
        subject.given(f"the kit's typed model, with a {dtype} weight of shape (5, 3)")
        first, second = (array_of(dtype, (5, 3), seed) for seed in (0, 1))
        if (model := subject.kit.typed_model(first)) is None:
            continue
        expect_weights(subject, model, {"block.fc.weight": first}, f"(the typed one, in {dtype})")
        weights_in(subject, model)["block.fc.weight"].write(np.asfortranarray(second))
        weight = weights_in(subject, model)["block.fc.weight"]
        expect_bits(weight.read(), second)
        expect_bits(weight.arrange(subject.kit.values(weight.tensor)), second)
