"""Rules for computing a module in float32 and float64."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from isoeval.plugin_api import UnsupportedError, host_dtype
from isoeval_conformance.expectations import (
    NotApplicable,
    expect,
    expect_bits,
    expect_close,
    expect_equal,
    library_needed,
    shown,
)
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import expect_outputs, new_model, weights_in
from isoeval_conformance.subject import Subject

NEEDS = ("precision", "modules", "tensors")


@rule("PRECISION-001", *NEEDS, call="precision.cast(x, dtype)")
def casts_round_to_nearest(subject: Subject) -> None:
    """cast rounds float32 to 16 bits as NumPy does, and widens them exactly."""
    array = np.random.default_rng(0).standard_normal((16, 16), "float32")
    for dtype in [dtype for dtype in ("float16", "bfloat16") if dtype in subject.dtypes]:
        subject.given(f"cast({shown(array)}, {dtype!r}), and back")
        narrow = subject.backend.precision.cast(subject.tensor(array), dtype)
        subject.expect_tensor(narrow, array.astype(host_dtype(dtype)))
        wide = subject.backend.precision.cast(narrow, "float32")
        subject.expect_tensor(wide, array.astype(host_dtype(dtype)).astype("float32"))


@rule("PRECISION-002", *NEEDS, call="precision.tensors_of(model), precision.in_float32()")
def stand_ins_are_used(subject: Subject) -> None:
    """Within in_float32 a model uses the stand-in of each tensor, and afterwards, also after an error, its own."""
    model, precision, x = new_model(subject), subject.backend.precision, model_inputs()
    before = set(vars(model)), subject.backend.modules.numeric_state()
    listed = set(map(id, precision.tensors_of(model)))
    subject.given("the weights of the kit's model that tensors_of lacks")
    expect_equal([name for name, weight in weights_in(subject, model).items() if id(weight.tensor) not in listed], [])
    doubled = {id(tensor): subject.tensor(subject.kit.values(tensor) * 2) for tensor in precision.tensors_of(model)}
    subject.given("in_float32 of the kit's model, with stand-ins of twice its tensors")
    given = subject.tensor(x)
    widened = precision.in_float32(model, lambda tensor: doubled[id(tensor)])
    with subject.backend.modules.inference(model), suppress(InterruptedError), widened:
        result, read = model(given), np.array(weights_in(subject, model)["fc.weight"].read())
        raise InterruptedError
    expect_close(subject.kit.values(result), model_outputs({n: 2 * a for n, a in model_weights().items()}, x))
    subject.given("fc.weight, read within in_float32")
    expect_close(read, model_weights()["fc.weight"])
    subject.given("the kit's model after in_float32")
    expect_outputs(subject, model, model_weights())
    expect_equal((set(vars(model)), subject.backend.modules.numeric_state()), before)


@rule("PRECISION-003", *NEEDS, call="model(x) within precision.in_float32()")
def settings_do_not_lower_it(subject: Subject) -> None:
    """No numeric setting, such as autocast, lowers the precision within in_float32, and each is restored."""
    model, x, modules = new_model(subject), model_inputs(), subject.backend.modules
    expected, given = model_outputs(model_weights(), x), subject.tensor(x)
    for setting, switched in subject.kit.numeric_switches().items():
        subject.given(f"in_float32 of the kit's model, with {setting} changed")
        with switched(), modules.inference(model):
            before: Any = modules.numeric_state()
            with subject.backend.precision.in_float32(model, lambda tensor: tensor):
                result = model(given)
            expect_equal(modules.numeric_state(), before)
        expect_close(subject.kit.values(result), expected, 1e-5)


@rule("PRECISION-004", *NEEDS, call="model(x) within precision.in_float32()")
def models_do_not_lower_it(subject: Subject) -> None:
    """Within in_float32, a model that would round to 16 bits does not. Afterwards it does again."""
    x, precision = np.random.default_rng(0).standard_normal((2, 4), "float32"), subject.backend.precision
    for name, model in subject.kit.narrowing_models().items():
        subject.given(f"a model that {name}")
        moved = model if subject.device == "cpu" else subject.backend.modules.copy_to(model, subject.device)
        rounded = subject.kit.values(subject.run(moved, x))
        with precision.in_float32(moved, lambda tensor: precision.cast(tensor, "float32")):
            result = subject.run(moved, x)
        expect_close(subject.kit.values(result), x, 1e-6)
        subject.given(f"a model that {name}, after in_float32")
        subject.expect_tensor(subject.run(moved, x), rounded)


@rule("PRECISION-005", *NEEDS, call="model(x) within precision.in_float64()")
def float64_is_computed_in_float64(subject: Subject) -> None:
    """Within in_float64 a float32 model gives a float64 result that is far more exact. Afterwards it is as it was."""
    model, x = new_model(subject), model_inputs().astype("float64")
    subject.given("in_float64 of the kit's model")
    with subject.backend.modules.inference(model), ExitStack() as stack:
        try:
            stack.enter_context(subject.backend.precision.in_float64(model))
        except UnsupportedError as error:
            raise NotApplicable(str(error)) from None
        one, other = (subject.kit.values(model(subject.tensor(own))) for own in (x, x * (1 + 1e-10)))
    expect_close(one, model_outputs(model_weights(), model_inputs()))
    subject.given("the same on inputs that differ by 1e-10, which float32 cannot tell")
    expect_equal((one.dtype.name, bool(0 < np.abs(other - one).max() < 1e-8 * np.abs(one).max())), ("float64", True))
    subject.given("the kit's model after in_float64")
    expect_outputs(subject, model, model_weights())


@rule("PRECISION-006", *NEEDS, call="precision.float32_weights(model)")
def float32_copies_are_real(subject: Subject) -> None:
    """Within float32_weights a model holds float32 copies of its tensors, and then, also after an error, its own."""
    precision, random = subject.backend.precision, np.random.default_rng(0)
    for dtype in [dtype for dtype in ("float16", "bfloat16") if dtype in subject.dtypes]:
        subject.given(f"the kit's typed model, in {dtype}")
        weight, x = random.normal(size=(5, 3)).astype(host_dtype(dtype)), random.standard_normal((2, 3), "float32")
        subject.require_member("precision", "float32_weights")
        if (model := subject.kit.typed_model(weight)) is None:
            continue
        (own,) = precision.tensors_of(model)
        with suppress(InterruptedError), precision.float32_weights(model), subject.backend.modules.inference(model):
            held, result = weights_in(subject, model)["block.fc.weight"].read(), model(subject.kit.tensor(x))
            raise InterruptedError
        expect_bits(held, weight.astype("float32"))
        expect_close(subject.kit.values(result), x @ held.T, 1e-5)
        expect(precision.tensors_of(model)[0] is own, "another tensor afterwards", "its own")
        expect_bits(weights_in(subject, model)["block.fc.weight"].read(), weight)


@rule("PRECISION-007", *NEEDS, call="modules.layers(layer), precision.packed_weights(layer)")
def packed_weights_are_read(subject: Subject) -> None:
    """A quantised layer says so, and gives its packed weight with its bits, and its values within their rounding."""
    subject.require_member("precision", "packed_weights")
    subject.given("the kit's quantised linear layer, with a weight of shape (16, 32)")
    weight = np.random.default_rng(0).standard_normal((16, 32), "float32")
    with library_needed():
        module = subject.kit.quantised_linear(weight)
    layer = subject.backend.modules.layers(module)[0]
    expect_equal((layer.kind, layer.quantised, "weight" in layer.weights), ("linear", True, False))
    ((_, stored),) = subject.backend.precision.packed_weights(module)
    expect_equal({"bits": stored.format.bits, "dtype": stored.read().dtype.name}, {"bits": 8, "dtype": "float32"})
    expect_close(stored.read(), weight, 2**-7)


@rule("PRECISION-008", *NEEDS, call="model(x) within precision.without_tf32()")
def tf32_can_be_turned_off(subject: Subject) -> None:
    """Within without_tf32 a model has the precision of float32. Afterwards, also after an error, all is as it was."""
    model, x, modules = new_model(subject), model_inputs(), subject.backend.modules
    before = modules.numeric_state()
    with suppress(InterruptedError), subject.backend.precision.without_tf32():
        result = subject.run(model, x)
        raise InterruptedError
    expect_close(subject.kit.values(result), model_outputs(model_weights(), x), 1e-5)
    expect_equal(modules.numeric_state(), before)
