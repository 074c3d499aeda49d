"""Rules for the operations within a module or a model file, and for recordings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import isoeval
from isoeval.plugin_api import Array, OnOperation, Operation, RunnerOptions
from isoeval_conformance import nested
from isoeval_conformance.expectations import NotApplicable, expect, expect_close, expect_equal
from isoeval_conformance.inputs import model_inputs, model_outputs, model_weights
from isoeval_conformance.rule import rule
from isoeval_conformance.rules.modules import NEEDS, expect_outputs, new_model, where_supported
from isoeval_conformance.subject import Subject

# Runs the kit's model on a tensor, reports each operation, and returns the result.
Watched = Callable[[Any, OnOperation], Any]


def _values(tensor: Any) -> Array:
    return np.array(isoeval.convert(tensor, "numpy"))


def _expect_a_chain(run: Watched, x: Any) -> None:
    dependent, names = [x], []

    def note(operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        if any(tensor is known for tensor in inputs for known in dependent):
            dependent.extend(outputs)
            names.append(operation.name)
        return outputs

    result = run(x, note)
    expect_close(_values(result), model_outputs(model_weights(), model_inputs()))
    expect(any(result is known for known in dependent), f"a chain that ends after {names}", "one up to the result")
    expect(len(names) >= 2 and all(names), f"the operations {names}", "at least a convolution and a product, by name")


def _expect_a_replacement(run: Watched, x: Any) -> None:
    """Put zeros in place of the last layer's input, which leaves its bias."""
    weights = model_weights()
    hidden = model_outputs({**weights, "fc.weight": np.eye(8), "fc.bias": np.zeros(8)}, model_inputs())

    def replaced(tensor: Any) -> Any:
        values = _values(tensor)
        is_hidden = values.shape == hidden.shape and np.allclose(values, hidden, atol=0.05)
        return tensor * 0 if is_hidden else tensor

    result = run(x, lambda operation, inputs, outputs: [replaced(tensor) for tensor in outputs])
    expect_close(_values(result), np.tile(weights["fc.bias"], (len(hidden), 1)))


def _watched_module(subject: Subject) -> Watched:
    model = new_model(subject)

    def run(x: Any, on_operation: OnOperation) -> Any:
        modules = subject.backend.modules
        with where_supported(), modules.inference(model), subject.backend.operations.watch(on_operation):
            return modules.as_function(model)(x)

    return run


@rule("OPERATION-001", "operations", *NEEDS, call="model(x) within operations.watch(on_operation)")
def operations_form_a_chain(subject: Subject) -> None:
    """The reported operations lead from a module's input to its result, which stays the same."""
    _expect_a_chain(_watched_module(subject), subject.tensor(model_inputs()))


@rule("OPERATION-002", "operations", *NEEDS, call="model(x) within operations.watch(on_operation)")
def results_can_be_replaced(subject: Subject) -> None:
    """A module goes on with the tensors that on_operation returns."""
    _expect_a_replacement(_watched_module(subject), subject.tensor(model_inputs()))


@rule("OPERATION-003", "operations", *NEEDS, call="operations.watch(on_operation)")
def only_this_block_is_watched(subject: Subject) -> None:
    """Nothing is reported of another thread, of on_operation itself, or after the block, even if that failed."""
    model, x, names = new_model(subject), subject.tensor(model_inputs()), []

    def note(operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        names.append(operation.name)
        return [tensor + 0 for tensor in outputs] if len(names) == 1 else outputs

    subject.given("x * x within the block, and the kit's model on another thread and afterwards")
    with where_supported(), suppress(InterruptedError), subject.backend.operations.watch(note):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(expect_outputs, subject, model, model_weights()).result()
        x * x
        raise InterruptedError
    expect_outputs(subject, model, model_weights())
    expect(len(names) == 1, f"the operations {names}", "only the product")


@rule("OPERATION-004", "operations", "runners", call="operations.stepper(file, device)(inputs, on_operation)")
def files_are_stepped_through(subject: Subject) -> None:
    """A file's operations lead from its input to its result and can be replaced, unless its kind is refused."""
    checked = 0
    for kind, path in subject.model_files.items():
        subject.given(kind)
        try:
            stepper = subject.backend.operations.stepper(path, subject.backend.device(subject.device))
        except isoeval.UnsupportedError:
            continue

        def run(name: str, stepper: Any, x: Any, on_operation: OnOperation) -> Any:
            (result,) = stepper({name: x}, on_operation).values()
            return result

        watched = partial(run, isoeval.load_model(path).inputs[0].name, stepper)
        x = subject.tensor(model_inputs()) if "tensors" in subject.backend.capabilities else model_inputs()
        _expect_a_chain(watched, x)
        _expect_a_replacement(watched, x)
        checked += 1
    if not checked:
        raise NotApplicable("it shows the inner values of no kind of file")


@rule("OPERATION-005", *NEEDS, call="isoeval.locate(isoeval.record(model, x, out=folder), candidate)")
def recordings_name_a_fault(subject: Subject) -> None:
    """A module agrees with its recording, and a changed weight is named at its layer. This needs only layers."""
    folder = isoeval.record(new_model(subject), model_inputs(), out=subject.folder())
    for path in ("conv", "fc"):
        candidate = new_model(subject, {**model_weights(), f"{path}.bias": model_weights()[f"{path}.bias"] + 0.1})
        subject.given(f"a recording of the kit's model, and a model with another bias in {path}")
        expect_equal([finding.layer for finding in isoeval.locate(folder, candidate).findings], [path])
    expect_equal(isoeval.locate(folder, new_model(subject)).findings, ())


@rule("OPERATION-006", "operations", "runners", call="operations.subgraph(file, inputs, first, last), then its code")
def nodes_are_cut_out(subject: Subject) -> None:
    """A file's nodes from one to another run by themselves, and give what the last one gives within the file."""
    subject.require_member("operations", "subgraph")
    x = subject.tensor(model_inputs()) if "tensors" in subject.backend.capabilities else model_inputs()
    for kind, path in subject.model_files.items():
        given = {subject.backend.runners.load(path, RunnerOptions()).inputs[0].name: x}
        with where_supported():
            chain = _chain_of(partial(subject.backend.operations.stepper(path, "cpu"), given), x)
        for (first, _), (last, made) in ((chain[0], chain[0]), (chain[1], chain[-1])):
            subject.given(f"{kind}: the nodes from {first.node!r} to {last.node!r}")
            with where_supported():
                reproducer = subject.backend.operations.subgraph(path, given, first.node, last.node)
            expect_close(subject.outputs_of(reproducer)[0], _values(made[0]))


@rule("OPERATION-007", "operations", *NEEDS, call="model(image, tokens) within operations.watch(on_operation)")
def nested_operations_form_chains(subject: Subject) -> None:
    """The operations of the nested model lead from each input through attention to its result, which stays the same."""
    subject.given("the kit's nested model")
    model, modules = subject.kit.nested_model(nested.weights()), subject.backend.modules
    inputs, results = [subject.kit.tensor(array) for array in nested.inputs()], list[Any]()

    def run(on_operation: OnOperation) -> None:
        watch = subject.backend.operations.watch
        with where_supported(), modules.inference(model), modules.layer_by_layer(), watch(on_operation):
            results.append(modules.as_function(model)(*inputs))

    for name, x in zip(("image", "tokens"), inputs, strict=True):
        made = [tensor for _, outputs in _chain_of(run, x) for tensor in outputs]
        expect(any(own is results[-1] for own in made), f"a chain from {name} that breaks off", "one up to the result")
        expect_close(_values(results[-1]), nested.outputs(nested.weights()))


@rule("OPERATION-008", "operations", *NEEDS, call="function(x) within operations.watch(on_operation)")
def unusual_results_can_be_replaced(subject: Subject) -> None:
    """The results of an operation that works in place, or gives several tensors, can be replaced too."""
    array = np.arange(1, 9, dtype="float32").reshape(2, 4)
    for name, function in subject.kit.roundabouts().items():
        subject.given(f"a function that {name}, with each result that depends on its input doubled")
        dependent, names = [subject.tensor(array)], list[str]()
        with where_supported(), subject.backend.operations.watch(partial(_doubled, dependent, names)):
            result = function(dependent[0])
        expect(bool(names), "no operation read the input", "at least one")
        expect_close(_values(result), array * 2 ** len(names))


def _doubled(
    dependent: list[Any], names: list[str], operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Sequence[Any]:
    if not any(tensor is known for tensor in inputs for known in dependent):
        return outputs
    replaced = [tensor * 2 for tensor in outputs]
    dependent += [*outputs, *replaced]
    names.append(operation.name)
    return replaced


def _chain_of(run: Callable[[OnOperation], Any], x: Any) -> list[tuple[Operation, Sequence[Any]]]:
    """Return the operations that depend on a tensor, with their results."""
    dependent, chain = [x], []

    def note(operation: Operation, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        if any(tensor is known for tensor in inputs for known in dependent):
            dependent.extend(outputs)
            chain.append((operation, outputs))
        return outputs

    run(note)
    return chain
