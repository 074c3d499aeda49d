"""Rules for intercepting a module's calls, and for replicas."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from isoeval_conformance.expectations import NotApplicable, expect, expect_close, expect_equal
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import NEEDS, expect_outputs, new_model, weights_in
from isoeval_conformance.subject import Subject


def _module_at(subject: Subject, model: Any, path: str) -> Any:
    return next(layer.module for layer in subject.backend.modules.layers(model) if layer.path == path)


@rule("CALL-001", *NEEDS, call="modules.intercept(layer, around), then model(x)")
def calls_are_intercepted(subject: Subject) -> None:
    """around runs in place of a layer's call, with its input. Other models are left alone, and undoing restores all."""
    model, other, x = new_model(subject), new_model(subject), model_inputs()
    subject.run(model, x)
    layer, seen = _module_at(subject, model, "fc"), []
    before = type(layer), set(vars(layer))

    def around(call: Any, args: Any, kwargs: Any) -> Any:
        seen.append(subject.kit.values([*args, *kwargs.values()][0]).shape)
        return subject.tensor(-subject.kit.values(call(*args, **kwargs)))

    subject.given("the layer fc of the kit's model, with its result negated")
    undo = subject.backend.modules.intercept(layer, around)
    expect_close(subject.kit.values(subject.run(model, x)), -model_outputs(model_weights(), x))
    subject.given("another model meanwhile, and the first after undoing")
    expect_outputs(subject, other, model_weights())
    undo()
    expect_outputs(subject, model, model_weights())
    expect_equal({"inputs seen": seen}, {"inputs seen": [(5, 8)]})
    expect_equal((type(layer), set(vars(layer))), before)


@rule("CALL-002", *NEEDS, call="modules.intercept(model, around), then model(x)")
def interceptions_nest(subject: Subject) -> None:
    """Several interceptions of one module nest, the latest outermost, and can be undone in any order."""
    model = new_model(subject)
    order: list[str] = []

    def around(name: str, call: Any, args: Any, kwargs: Any) -> Any:
        order.append(name)
        return call(*args, **kwargs)

    undos = {name: subject.backend.modules.intercept(model, partial(around, name)) for name in "abc"}
    for name, expected in (("b", "cba"), ("a", "ca"), ("c", "c"), ("", "")):
        subject.given(f"the interceptions a, b and c, of which {expected or 'none'} are left")
        order.clear()
        expect_outputs(subject, model, model_weights())
        expect_equal({"order": "".join(order)}, {"order": expected})
        if name:
            undos[name]()


@rule("CALL-003", *NEEDS, call="modules.replicate(model)")
def replicas_share_weights(subject: Subject) -> None:
    """A replica follows the model's weights, and its modes are its own."""
    model = new_model(subject)
    replica, modes = subject.backend.modules.replicate(model), dict(subject.kit.modes(model))
    subject.given("the model's modes, after its replica was put in evaluation mode")
    subject.kit.freeze(replica, "")
    expect_equal(dict(subject.kit.modes(model)), modes)
    subject.given("the replica, after fc.weight of the model was doubled")
    doubled = {**model_weights(), "fc.weight": 2 * model_weights()["fc.weight"]}
    weights_in(subject, model)["fc.weight"].write(doubled["fc.weight"])
    expect_outputs(subject, replica, doubled)


@rule("CALL-004", *NEEDS, fresh=True, call="modules.layer_by_layer()")
def switches_are_restored(subject: Subject) -> None:
    """layer_by_layer keeps the result, and restores the framework's switches, also after an error."""
    model, modules = new_model(subject), subject.backend.modules
    before = subject.kit.process_state(), modules.numeric_state()
    with suppress(InterruptedError), modules.layer_by_layer():
        expect_outputs(subject, model, model_weights())
        raise InterruptedError
    expect_equal((subject.kit.process_state(), modules.numeric_state()), before)


@rule("CALL-005", *NEEDS, call="model(x) within modules.layer_by_layer()")
def shortcuts_are_turned_off(subject: Subject) -> None:
    """Within layer_by_layer, the layers of a compiled or fused module are called, with tensors that have values."""
    if not (shortcuts := subject.kit.shortcuts()):
        raise NotApplicable("its kit knows no shortcut")
    x, seen = np.ones((2, 3, 4), "float32"), []

    def around(call: Any, args: Any, kwargs: Any) -> Any:
        seen.append(subject.kit.values(args[0]))
        return call(*args, **kwargs)

    for name, (model, path) in shortcuts.items():
        subject.given(f"the layer {path} of {name}, which has run before")
        subject.run(model, x)
        undo = subject.backend.modules.intercept(_module_at(subject, model, path), around)
        seen.clear()
        with subject.backend.modules.layer_by_layer():
            subject.run(model, x)
        undo()
        expect(len(seen) == 1, f"{len(seen)} calls were seen", "one")
