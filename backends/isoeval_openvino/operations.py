"""Running a model in OpenVINO one node at a time. What depends only on the weights stays with its reader."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isoeval.plugin_api import Array, OnOperation, Operation, Step, Stepper, UnsupportedError, step_through
from isoeval_onnx.files import module_in
from isoeval_openvino.framework import core, ov, plain_errors
from isoeval_openvino.models import EXACT, infer, is_quantised, names_of, read

Key = tuple[int, int]

# Each of the many models would else start threads of its own.
_SETTINGS = {**EXACT, "EXCLUSIVE_ASYNC_REQUESTS": True}
_SCALING = ("Convert", "Subtract", "Multiply")


class OpenVinoOperations:
    def stepper(self, source: Path | tuple[bytes, ...], device: str) -> Stepper:
        model, _ = read(source)
        if model.get_sinks():
            raise UnsupportedError("It keeps a state between its calls. Export it with that state as inputs.")
        inputs = dict(zip(names_of(model.inputs, "input"), map(_key_of, model.inputs), strict=True))
        ends = (_key_of(result.input_value(0)) for result in model.get_results())
        outputs = dict(zip(names_of(model.outputs, "output"), ends, strict=True))
        varying, steps = set(inputs.values()), []
        rounded: dict[Key, list[Any]] = {}
        for node in model.get_ordered_ops():
            ports = [port for port in node.inputs() if _key_of(port.get_source_output()) in varying]
            made = [port for port in node.outputs() if port.get_target_inputs() and node.get_type_name() != "Result"]
            if made and (ports or any(_key_of(port) in set(outputs.values()) - varying for port in made)):
                operation = _operation_of(node, varying)
                if ports and (first := rounded.get(_key_of(ports[0].get_source_output()))):
                    operation, ports = replace(operation, name="FakeQuantize", quantised=True), [*first, *ports[1:]]
                reads, makes = [_key_of(port.get_source_output()) for port in ports], list(map(_key_of, made))
                if operation.name == "FakeQuantize" and _gives_levels(node):
                    rounded[makes[0]] = ports
                else:
                    steps.append(Step(operation, reads, makes, _Alone(node, ports, made)))
                varying.update(makes)

        def run(given: Mapping[str, Any], on_operation: OnOperation) -> dict[str, Any]:
            return step_through(steps, {inputs[name]: value for name, value in given.items()}, outputs, on_operation)

        return run


class _Alone:
    """One node as a model of its own, which is compiled for the shapes that it gets."""

    def __init__(self, node: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._node, self._inputs, self._outputs = node, inputs, outputs  # The ports do not keep their node alive.
        self._types = [port.get_element_type() for port in inputs]
        self._compiled_for: list[Any] | None = None

    @plain_errors()
    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        wanted = [(array.shape, array.tolist() if _is_setting(array) else None) for array in arrays]
        if wanted != self._compiled_for:
            sources = [
                ov.op.Constant(array) if _is_setting(array) else ov.op.Parameter(kind, ov.Shape(array.shape))
                for array, kind in zip(arrays, self._types, strict=True)
            ]
            for port, source in zip(self._inputs, sources, strict=True):
                port.replace_source_output(source.output(0))
            model = ov.Model(self._outputs, [source for source in sources if isinstance(source, ov.op.Parameter)])
            model.validate_nodes_and_infer_types()
            self._request, self._compiled_for = (
                core.compile_model(model, "CPU", _SETTINGS).create_infer_request(),
                wanted,
            )
        return infer(self._request, [array for array in arrays if not _is_setting(array)])


def _gives_levels(node: Any) -> bool:
    """Return whether a node is within ONNX's quantising and dequantising, which become five nodes and are one step."""
    readers = node.output(0).get_target_inputs()
    nodes = [port.get_node() for port in readers]
    if node.get_type_name() == "FakeQuantize":
        return all(own.get_type_name() == "Convert" and own.get_element_type().is_integral() for own in nodes)
    is_first_operand = not any(port.get_index() for port in readers)
    return node.get_type_name() != "Multiply" and is_first_operand and all(n.get_type_name() in _SCALING for n in nodes)


def _is_setting(array: Array) -> bool:
    """Return whether an array may be a shape or some axes, which many of the CPU's kernels take only as constants."""
    return array.dtype.kind == "i" and array.ndim <= 1 and array.size <= 16


def _key_of(port: Any) -> Key:
    return port.get_node().get_instance_id(), port.get_index()


def _operation_of(node: Any, varying: set[Key]) -> Operation:
    with_weights = [node]
    for own in with_weights:
        with_weights += [port.get_node() for port in own.input_values() if _key_of(port) not in varying]
    name = node.get_friendly_name()
    # From torch, a name is like __module.layer1.0.conv1/aten::_convolution/Convolution.
    module = name.removeprefix("__module.").partition("/")[0] if name.startswith("__module.") else ""
    module = module_in(name.removesuffix("/WithoutBiases")) if name.startswith("/") else module
    return Operation(node.get_type_name(), module, node=name, quantised=is_quantised(with_weights))
