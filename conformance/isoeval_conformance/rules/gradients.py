"""Rules for backward passes and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isoeval.plugin_api import Array
from isoeval_conformance import nested
from isoeval_conformance.expectations import expect, expect_close, expect_equal
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import NEEDS, expect_outputs, new_model, weights_in, where_supported
from isoeval_conformance.subject import Subject

_SEED = np.random.default_rng(2).normal(size=(5, 8)).astype("float32")
_TRAINED = [name for name in model_weights() if "running" not in name]


def _true_gradient(name: str) -> Array:
    """The kit's model is linear in its input and in each trained weight, so a step of 1 gives the exact slope."""

    def total(change: Array) -> float:
        values = {**model_weights(), "x": model_inputs()}
        values[name] = values[name] + change
        return float((model_outputs(values, values["x"]) * _SEED).sum())

    shape = {**model_weights(), "x": model_inputs()}[name].shape
    steps = np.eye(int(np.prod(shape))).reshape(-1, *shape)
    return np.reshape([total(step) - total(0 * step) for step in steps], shape)


def _backward(
    subject: Subject, model: Any, function: Callable[[Any, Sequence[Any]], Sequence[Any]], seed: Array
) -> dict[str, Array]:
    """Return the canonical gradients of the input ``x`` and of the weights that are trained."""
    weights, x = weights_in(subject, model), subject.tensor(model_inputs())
    with subject.backend.modules.inference(model):
        first, *rest = subject.backend.gradients.backward(
            model, function, [x], list(weights.values()), [subject.tensor(seed)]
        )
    found = {name: weights[name].arrange(own) for name, own in zip(weights, rest, strict=True) if own is not None}
    expect_equal({"trained": sorted(found)}, {"trained": sorted(_TRAINED)})
    return {"x": np.asarray(first), **found}


@rule("GRADIENT-001", "gradients", *NEEDS, call="gradients.backward(model, function, [x], weights, [seed])")
def gradients_are_true(subject: Subject) -> None:
    """The gradients of the input and the weights are NumPy's, also the second time. A running statistic has None."""
    model, as_function = new_model(subject), subject.backend.modules.as_function
    for time in ("first", "second"):
        subject.given(f"the kit's model, the {time} time")
        for name, gradient in _backward(subject, model, lambda own, x: [as_function(own)(*x)], _SEED).items():
            subject.given(f"the gradient of {name} in the kit's model, the {time} time")
            expect_close(gradient, _true_gradient(name))
    expect_outputs(subject, model, model_weights())


@rule("GRADIENT-002", "gradients", *NEEDS, call="gradients.backward(model, function, [x], weights, [seed])")
def unreached_gradients_are_zero(subject: Subject) -> None:
    """A weight that the result does not depend on has a gradient of zeros."""
    model = new_model(subject)
    subject.given("a function that returns 2 * x and never calls the kit's model")
    found = _backward(subject, model, lambda own, x: [x[0] * 2], model_inputs())
    expect_close(found.pop("x"), 2 * model_inputs())
    for name, gradient in found.items():
        expect_close(gradient, 0 * model_weights()[name])


@rule("GRADIENT-003", "gradients", *NEEDS, call="gradients.trainer(model, optimizer), then step(weights, gradients)")
def steps_change_only_the_copy(subject: Subject) -> None:
    """Each step applies just the given gradients to the copy, whether the optimizer is an object or a function."""
    model = new_model(subject)
    forms = {
        "an optimizer": subject.kit.sgd([weights_in(subject, model)["fc.bias"].tensor]),
        "a function": subject.kit.sgd,
    }
    for form, optimizer in forms.items():
        subject.given(f"the kit's model and {form}, after two steps with a gradient of ones for fc.bias")
        with where_supported():
            twin, step = subject.backend.gradients.trainer(model, optimizer)
        for _ in range(2):
            step([weights_in(subject, twin)["fc.bias"]], [np.ones(8, "float32")])
        for name, weight in weights_in(subject, twin).items():
            expect_close(weight.read(), model_weights()[name] - (1 if name == "fc.bias" else 0))
        expect_outputs(subject, model, model_weights())


@rule("GRADIENT-004", "gradients", *NEEDS, call="gradients.backward(model, function, [image], weights, [seed])")
def nested_gradients_are_true(subject: Subject) -> None:
    """The nested model's gradients, arranged in the canonical layout, give NumPy's slope along a random direction."""
    subject.given("the kit's nested model")
    model, modules, random = (
        subject.kit.nested_model(nested.weights()),
        subject.backend.modules,
        np.random.default_rng(0),
    )
    weights, (image, tokens) = weights_in(subject, model), map(subject.kit.tensor, nested.inputs())
    exact = {name: array.astype("float64") for name, array in nested.weights().items()}
    seed = random.normal(size=nested.outputs(exact).shape).astype("float32")
    with modules.inference(model):
        _, *gradients = subject.backend.gradients.backward(
            model,
            lambda own, x: [modules.as_function(own)(x[0], tokens)],
            [image],
            list(weights.values()),
            [subject.kit.tensor(seed)],
        )
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        subject.given(f"the gradient of {name} in the kit's nested model")
        direction, found = random.normal(size=weight.shape), weight.arrange(np.asarray(gradient))
        expect_equal(found.shape, weight.shape)
        ahead, behind = (nested.outputs({**exact, name: exact[name] + step * direction}) for step in (1e-6, -1e-6))
        slope, expected = float((found * direction).sum()), float(((ahead - behind) * seed).sum() / 2e-6)
        expect(abs(slope - expected) <= 1e-2 * (1 + abs(expected)), f"a slope of {slope:.4g}", f"{expected:.4g}")


@rule("GRADIENT-005", "gradients", *NEEDS, call="gradients.trainer(model, optimizer), then the copy's result")
def copies_train_on_batch_statistics(subject: Subject) -> None:
    """The copy's batch norm uses the batch's statistics in any mode, unless it is frozen within a training model."""
    weights, x = model_weights(), model_inputs()
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), axis=(2, 3))
    pixels = np.einsum("ncyxij,ocij->onyx", windows, weights["conv.weight"]).reshape(2, -1)
    of_batch = {
        **weights,
        "norm.running_mean": pixels.mean(1) + weights["conv.bias"],
        "norm.running_var": pixels.var(1),
    }
    for frozen, expected in (("drop", of_batch), ("", of_batch), ("norm", weights)):
        model = new_model(subject)
        subject.given(f"the kit's model with {frozen or 'every layer'} in evaluation mode")
        subject.kit.freeze(model, frozen)
        with where_supported():
            twin, _ = subject.backend.gradients.trainer(model, subject.kit.sgd)
        expect_outputs(subject, twin, expected)
        expect_outputs(subject, model, weights)
