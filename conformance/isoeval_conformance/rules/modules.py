"""Rules for modules."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array, Weight
from isoeval_conformance.expectations import NotApplicable, Violation, expect, expect_bits, expect_close, expect_equal
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.subject import Subject

NEEDS = ("modules", "tensors")


def new_model(subject: Subject, weights: dict[str, Array] | None = None) -> Any:
    """Return the kit's model on the device."""
    subject.given("the kit's model")
    model = subject.kit.model(weights or model_weights())
    return (
        model
        if subject.device == "cpu"
        else subject.backend.modules.copy_to(model, subject.backend.device(subject.device))
    )


def weights_in(subject: Subject, model: Any) -> dict[str, Weight]:
    layers = subject.backend.modules.layers(model)
    return {f"{layer.path}.{role}".lstrip("."): weight for layer in layers for role, weight in layer.weights.items()}


def expect_outputs(subject: Subject, model: Any, weights: dict[str, Array]) -> None:
    expect_close(subject.kit.values(subject.run(model, model_inputs())), model_outputs(weights, model_inputs()))


@contextmanager
def where_supported() -> Iterator[None]:
    """Make the rule unsupported if an optional method refuses."""
    try:
        yield
    except isoeval.UnsupportedError as error:
        raise NotApplicable(str(error)) from None


def expect_weights(subject: Subject, model: Any, expected: dict[str, Array], when: str) -> None:
    found = weights_in(subject, model)
    expect_equal(sorted(found), sorted(expected))
    for name, array in expected.items():
        subject.given(f"{name} of the kit's model {when}")
        expect_equal(found[name].shape, array.shape)
        expect_bits(found[name].read(), array)


@rule("MODULE-001", *NEEDS, call="modules.is_module(), unwrap(), forward_of()")
def recognises_modules(subject: Subject) -> None:
    """The backend recognises its modules and nothing else, and gives the function that they run."""
    model, modules = new_model(subject), subject.backend.modules
    expect_equal({"is_module": modules.is_module(model)}, {"is_module": True})
    expect_equal({"backend": isoeval.backend_of(model).name}, {"backend": subject.name})
    expect(modules.unwrap(model) is model, "unwrap gives another module", "a plain module itself")
    expect_equal({"inputs": len(isoeval.load_model(model).inputs)}, {"inputs": 1})
    for other in (subject.tensor(model_inputs()), len, type(model), None):
        subject.given(f"is_module of a {type(other).__qualname__}")
        expect_equal(modules.is_module(other), False)


@rule("MODULE-002", *NEEDS, call="model(x) within modules.inference(model)")
def inference_is_evaluation(subject: Subject) -> None:
    """In inference, dropout is off, batch norm uses its stored statistics, and no weight or buffer changes."""
    model = new_model(subject)
    expect_outputs(subject, model, model_weights())
    expect_weights(subject, model, model_weights(), "after inference")


@rule("MODULE-003", *NEEDS, call="model(x) within modules.inference(model)")
def inference_has_no_gradients(subject: Subject) -> None:
    """Gradients are off in inference, also without a module or after an inner block, and on again after it."""
    model, x = new_model(subject), subject.tensor(model_inputs())
    if not subject.kit.needs_gradient(model(x)):
        raise NotApplicable("its outputs never need gradients")
    for module in (model, None):
        subject.given(f"whether the output needs a gradient in inference({'model' if module else None}), and after it")
        with subject.backend.modules.inference(module):
            with subject.backend.modules.inference(module):
                pass
            within = subject.kit.needs_gradient(model(x))
        expect_equal((within, subject.kit.needs_gradient(model(x))), (False, True))


@rule("MODULE-004", *NEEDS, call="modules.inference(model)")
def inference_restores_modes(subject: Subject) -> None:
    """After inference, also one that raises, each layer's mode and the framework's own switches are as before."""
    for frozen in ((), ("norm",)):
        for fails in (False, True):
            model = new_model(subject)
            for path in frozen:
                subject.kit.freeze(model, path)
            subject.given(f"the kit's model with {frozen or 'no layer'} in evaluation mode{', and an error' * fails}")
            before = dict(subject.kit.modes(model)), subject.kit.process_state()
            with suppress(InterruptedError), subject.backend.modules.inference(model):
                if fails:
                    raise InterruptedError
            expect_equal((dict(subject.kit.modes(model)), subject.kit.process_state()), before)


@rule("MODULE-005", *NEEDS, call="modules.layers(model), weight.read()")
def weights_are_canonical(subject: Subject) -> None:
    """Layers have their paths and kinds, and weights have canonical names and layouts, with no step counters."""
    model = new_model(subject)
    kinds = [(layer.path, layer.kind) for layer in subject.backend.modules.layers(model)]
    expect_equal(
        kinds,
        [
            ("", "other"),
            ("conv", "conv"),
            ("norm", "batch_norm"),
            ("drop", "other"),
            ("flat", "other"),
            ("fc", "linear"),
        ],
    )
    expect_weights(subject, model, model_weights(), "as it was built")


@rule("MODULE-006", *NEEDS, call="weight.write(array), then model(x)")
def weights_can_be_written(subject: Subject) -> None:
    """Writing canonical weights changes the result, in the same tensors or variables, and keeps no reference."""
    model = new_model(subject, {name: np.ones_like(array) for name, array in model_weights().items()})
    before = weights_in(subject, model)
    for name, array in model_weights().items():
        before[name].write(array)
        array[...] = 0
    expect_outputs(subject, model, model_weights())
    replaced = [name for name, weight in weights_in(subject, model).items() if weight.holder is not before[name].holder]
    expect(not replaced, f"new tensors for {replaced}", "those that an optimizer may hold, or Weight.variable set")


@rule("MODULE-007", *NEEDS, call="weight.read()")
def weights_are_read_afresh(subject: Subject) -> None:
    """Every way of changing a weight shows when the weights are next read."""
    if not subject.kit.weight_updates():
        raise NotApplicable("its kit knows no way to change a weight")
    for way, double in subject.kit.weight_updates().items():
        model, weights = new_model(subject), model_weights()
        expect_weights(subject, model, weights, "as it was built")
        double(model)
        expect_weights(subject, model, {**weights, "fc.weight": 2 * weights["fc.weight"]}, f"after {way}")


@rule("MODULE-008", *NEEDS, call="modules.numeric_state()")
def numeric_state_shows_settings(subject: Subject) -> None:
    """The numeric state is JSON, and changes with each setting that can change a result and with any threads."""
    modules = subject.backend.modules
    usual = json.dumps(modules.numeric_state())
    with suppress(isoeval.UnsupportedError):
        with suppress(InterruptedError), modules.threads(5):
            raise InterruptedError
        with modules.threads(1):
            one = json.dumps(modules.numeric_state())
            with modules.threads(3):
                subject.given("threads(3) within threads(1)")
                expect(json.dumps(modules.numeric_state()) != one, f"still {one}", "another state")
    for setting, switched in {"threads": None, **subject.kit.numeric_switches()}.items():
        subject.given(f"the numeric state with {setting} changed, and changed back")
        if switched is not None:
            with switched():
                expect(json.dumps(modules.numeric_state()) != usual, f"still {usual}", "another state")
        expect_equal(json.dumps(modules.numeric_state()), usual)


@rule("MODULE-009", *NEEDS, "devices", call="modules.copy_to(model, device)")
def copies_are_apart(subject: Subject) -> None:
    """copy_to gives a model of its own on the device, and leaves the original where and as it was."""
    model, device = subject.kit.model(model_weights()), subject.backend.device(subject.device)
    subject.given(f"the kit's model, copied to {device}")
    with where_supported():
        copied = subject.backend.modules.copy_to(model, device)
    expect_outputs(subject, copied, model_weights())
    for name, weight in weights_in(subject, copied).items():
        subject.given(f"the devices of {name} in the kit's model and in its copy")
        homes = [subject.backend.devices.device_of(w.tensor) for w in (weights_in(subject, model)[name], weight)]
        expect_equal(homes, ["cpu", device])
        weight.write(np.zeros(weight.shape, "float32"))
    expect_weights(subject, model, model_weights(), "after its copy was changed")


@rule("MODULE-010", *NEEDS, call="isoeval.evaluate(model, data)")
def evaluates(subject: Subject) -> None:
    """evaluate gives the model's outputs and accuracy, as NumPy computes them."""
    x = model_inputs(23)
    expected = model_outputs(model_weights(), x)
    labels = np.where(np.arange(23) < 20, expected.argmax(1), expected.argmin(1))
    subject.given("the kit's model on 23 samples in batches of 5, three of them with a wrong label")
    run = isoeval.evaluate(
        subject.kit.model(model_weights()), (x, labels), batch_size=5, metrics="accuracy", device=subject.device
    )
    expect_close(np.asarray(run.read("outputs/output")), expected)
    expect_equal(run.metrics, {"accuracy": 20 / 23})


@rule("MODULE-011", *NEEDS, by_name=True, call="isoeval.load_model(model, mode='compiled')(x)")
def compiling_keeps_results_and_the_module(subject: Subject) -> None:
    """A compiled model gives the model's outputs, follows its weights, and leaves the module as it was."""
    model, x = new_model(subject), model_inputs()
    before = set(vars(model)), dict(subject.kit.modes(model))
    with where_supported():
        subject.backend.modules.compile(subject.backend.modules.replicate(model), {})
    compiled = isoeval.load_model(model, mode="compiled")
    expect_close(subject.kit.values(compiled(x)), model_outputs(model_weights(), x))
    doubled = {**model_weights(), "fc.weight": 2 * model_weights()["fc.weight"]}
    weights_in(subject, model)["fc.weight"].write(doubled["fc.weight"])
    expect_close(subject.kit.values(compiled(x)), model_outputs(doubled, x))
    expect_equal((set(vars(model)), dict(subject.kit.modes(model))), before)
    expect(compiled.decisions[0].graphs != 0, "no graph was compiled", "at least one")


@rule("MODULE-012", *NEEDS, call="modules.layers(model), isoeval.locate()")
def settings_are_canonical(subject: Subject) -> None:
    """Layers give their settings by canonical names, and locate sees the calls of each."""
    model = new_model(subject)
    layers = {layer.path: layer for layer in subject.backend.modules.layers(model)}
    expected = {"kernel size": 2, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    expect_equal({name: layers["conv"].settings.get(name) for name in expected}, expected)
    norm = {"batch statistics": False, **layers["norm"].settings}
    expect_equal((norm, layers["flat"].operation), ({"batch statistics": False, "epsilon": 1e-5}, "flatten"))
    subject.given("locate, on the kit's model and one whose convolution is transposed")
    weights = {**model_weights(), "conv.weight": model_weights()["conv.weight"].transpose(1, 0, 2, 3).copy()}
    found = isoeval.locate(model, new_model(subject, weights), model_inputs())
    expect_equal([finding.layer for finding in found.findings], ["conv"])
    subject.given("the layers whose calls locate saw, through modules.intercept()")
    expect_equal([layer.layer for layer in found.layers if layer.error is not None], [*list(layers)[1:], ""])


@rule("MODULE-013", *NEEDS, call="modules.inference(model)")
def modes_are_set_by_the_module(subject: Subject) -> None:
    """Inference sets and restores the mode through the module's own method, in which adapters merge their weights."""
    subject.given("a training module that overrides the method which sets its mode")
    model, trains = subject.kit.adapter()
    with subject.backend.modules.inference(model):
        within = trains()
    expect_equal({"trains within": within, "afterwards": trains()}, {"trains within": False, "afterwards": True})


@rule("MODULE-014", *NEEDS, call="model(x) within modules.inference(model)")
def inference_leaves_ordinary_tensors(subject: Subject) -> None:
    """A tensor that is made in inference, such as a table that the module keeps, can be trained with later."""
    result = subject.run(new_model(subject), model_inputs())
    expect_equal({"can be trained with": subject.kit.can_train_with(result)}, {"can be trained with": True})


@rule("MODULE-015", *NEEDS, call="model(x) within modules.watch_training_calls(on_call)")
def training_calls_are_seen(subject: Subject) -> None:
    """A module that is called in training mode is reported before it computes. Others, and later calls, are not."""
    subject.require_member("modules", "watch_training_calls")
    modules, x, seen = subject.backend.modules, subject.tensor(model_inputs()), list[Any]()
    model, frozen, later = (new_model(subject) for _ in range(3))
    subject.kit.freeze(frozen, "")

    def freeze(module: Any) -> None:
        seen.append(module)
        subject.kit.freeze(module, "")

    subject.given("a model in evaluation mode, and one that trains until on_call switches it")
    with suppress(InterruptedError), modules.watch_training_calls(freeze):
        frozen(x)
        expect_equal({"reports in evaluation mode": len(seen)}, {"reports in evaluation mode": 0})
        result = model(x)
        raise InterruptedError
    expect_close(subject.kit.values(result), model_outputs(model_weights(), model_inputs()))
    seen.clear()
    later(x)
    expect_equal({"reports after the block": len(seen)}, {"reports after the block": 0})


@rule("MODULE-016", *NEEDS, call="modules.export(model, function, inputs, False), then the reproducer's code")
def exports_run_by_themselves(subject: Subject) -> None:
    """An exported function of a module gives each of its results from its own files. The module stays as it was."""
    model, modules = subject.kit.model(model_weights()), subject.backend.modules
    x, offset = model_inputs(), np.arange(8, dtype="float32")
    subject.given("the kit's model, in a function of two inputs with two results")

    def function(image: Any, added: Any) -> list[Any]:
        result = modules.as_function(model)(image)
        return [result, result + added]

    with where_supported(), modules.inference(model):
        reproducer = modules.export(model, function, {"x": x, "offset": offset}, False)
    expected = model_outputs(model_weights(), x)
    expect_close(np.array(subject.outputs_of(reproducer)), np.stack([expected, expected + offset]))
    expect_weights(subject, model, model_weights(), "after its export")


@rule("MODULE-017", *NEEDS, call="modules.compile_part(model, layer)")
def parts_are_compiled_like_their_model(subject: Subject) -> None:
    """A layer of a compiled model is compiled alone, with its own result. One that was not compiled gives None."""
    subject.require_member("modules", "compile_part")
    modules, weights, x = subject.backend.modules, model_weights(), model_inputs().reshape(-1)[:24].reshape(3, 8)

    def last_of(model: Any) -> Any:
        return next(layer.module for layer in modules.layers(model) if layer.path == "fc")

    for name, model in subject.kit.compiled_models(lambda: new_model(subject)).items():
        plain = new_model(subject)
        subject.given(f"fc of a plain model, as a part of that and of the kit's model after {name}")
        expect_equal([modules.compile_part(outer, last_of(plain)) for outer in (plain, model)], [None, None])
        subject.given(f"fc of the kit's model after {name}")
        with modules.inference(model):
            compiled = modules.compile_part(model, last_of(model))
            if compiled is None:
                raise Violation("None", "a compiled function")
            result = compiled(subject.tensor(x))
        expect_close(subject.kit.values(result), x @ weights["fc.weight"].T + weights["fc.bias"])
