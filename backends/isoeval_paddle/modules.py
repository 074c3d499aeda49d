"""Paddle layers: modes, numeric state and copies."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from isoeval.plugin_api import (
    Around,
    Array,
    Compiled,
    Layer,
    Modules,
    Reproducer,
    checked_options,
    intercept_method,
    watching_calls,
)
from isoeval_paddle.devices import PaddleDevices, place_of
from isoeval_paddle.framework import paddle
from isoeval_paddle.layers import describe_layer, walk

_flags = paddle.base.core.globals()
# A build without CUDA lacks CUDA's flags.
_FLAGS = [
    flag
    for flag in ("FLAGS_use_onednn", "FLAGS_cudnn_deterministic", "FLAGS_gemm_use_half_precision_compute_type")
    if flag in _flags
]
_LOAD = """import paddle

result = paddle.jit.load(str(folder / "layer"))(*map(paddle.to_tensor, inputs.values()))
outputs = [output.numpy() for output in (result if isinstance(result, (list, tuple)) else [result])]"""


class PaddleModules(Modules):
    def __init__(self) -> None:
        # Paddle can set its number of threads but cannot report it.
        self._threads: int = paddle.get_flags("FLAGS_paddle_num_threads")["FLAGS_paddle_num_threads"]

    def is_module(self, value: object) -> bool:
        return isinstance(value, paddle.nn.Layer)

    def unwrap(self, module: Any) -> Any:
        if isinstance(module, paddle.Model):
            module = module.network
        return module._layers if isinstance(module, paddle.DataParallel) else module

    def forward_of(self, module: Any) -> Callable[..., Any]:
        forward: Callable[..., Any] = module.forward
        return forward

    @contextmanager
    def inference(self, module: Any | None) -> Iterator[None]:
        modes = [] if module is None else [(inner, inner.training) for _, inner in walk("", module)]
        try:
            if module is not None:
                _switch(module.eval)
            with paddle.no_grad(), _default_device_of(module):
                yield
        finally:
            # Through train(), because adapters such as LoRA merge and unmerge their weights there.
            if modes and modes[0][1]:
                _switch(modes[0][0].train)
            for inner, training in modes:
                inner.training = training

    def watch_training_calls(self, on_call: Callable[[Any], None]) -> AbstractContextManager[None]:
        def on_any(module: Any, *_: Any) -> None:
            if getattr(module, "training", False):
                on_call(module)

        return watching_calls(paddle.nn.Layer, "__call__", on_any, paddle.base.dygraph.base.in_sot_simulation_mode)

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        before, self._threads = self._threads, count
        paddle.base.core.set_num_threads(count)
        try:
            yield
        finally:
            self._threads = before
            paddle.base.core.set_num_threads(before)

    def numeric_state(self) -> dict[str, Any]:
        amp = paddle.base.core._get_amp_attrs()
        level = int(amp._amp_level)
        state = {
            "threads": self._threads,
            "default_dtype": paddle.get_default_dtype(),
            "autocast": {f"level {level}": str(amp._amp_dtype)} if level else {},
        }
        state.update({flag.removeprefix("FLAGS_"): _flags[flag] for flag in _FLAGS})
        if paddle.is_compiled_with_cuda():
            state["tf32"] = [paddle.base.core.get_cublas_switch(), paddle.base.core.get_cudnn_switch()]
        return state

    def layers(self, module: Any) -> list[Layer]:
        layers, aliases, cells = [], {"": ""}, set[int]()
        for path, inner in walk("", self.unwrap(module)):
            for name in inner._sub_layers:
                renamed = name == "cross_attn" and isinstance(inner, paddle.nn.TransformerDecoderLayer)
                alias = f"{aliases[path]}.{'multihead_attn' if renamed else name}"
                aliases[f"{path}.{name}".lstrip(".")] = alias.lstrip(".")
            own = describe_layer(path, inner, aliases[path])
            if isinstance(inner, paddle.nn.layer.rnn.RNNBase):
                cells.update(map(id, inner.sublayers()))
            # The recurrent layer around a cell has told its weights.
            layers += [dataclasses.replace(own[0], weights={})] if id(inner) in cells else own
        return layers

    def intercept(self, module: Any, around: Around) -> Callable[[], None]:
        wrap = partial(
            intercept_method, module, "forward", is_compiling=paddle.base.dygraph.base.in_sot_simulation_mode
        )
        stack, attributes = ExitStack(), vars(module)
        stack.callback(wrap(around))
        if isinstance(module, paddle.nn.BatchNorm) and (name := attributes["_act"]):
            # In other frameworks the activation is no part of the layer, so it is applied outside the interception.
            activation = getattr(paddle.nn.functional, name)
            stack.callback(attributes.update, _act=name)
            attributes["_act"] = None
            stack.callback(wrap(lambda call, args, kwargs: activation(call(*args, **kwargs))))
        return stack.close

    @contextmanager
    def layer_by_layer(self) -> Iterator[None]:
        before = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(before)

    def copy_to(self, module: Any, device: str) -> Any:
        copied = copy.deepcopy(module)
        copied.to(device=place_of(device))
        return copied

    def compile(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Compiled:
        own = checked_options(options, ("backend", "full_graph", "build_strategy"), "paddle.jit.to_static")
        compiled = paddle.jit.to_static(function, **{"full_graph": True, **own})

        def counts() -> dict[str, int]:
            if not own.get("full_graph", True):  # Only a whole graph keeps its programs.
                return {}
            static = compiled.forward if isinstance(compiled, paddle.nn.Layer) else compiled
            programs = [program.main_program for program in static.program_cache.concrete_programs()]
            operations = sum(len(program.global_block().ops) for program in programs)
            return {"graphs": len(programs), "operations": operations}

        return Compiled(compiled, counts, seconds=0.5)

    def compile_part(self, module: Any, part: Any) -> Callable[..., Any] | None:
        static = paddle.jit.dy2static.program_translator.StaticFunction
        for outer in module.sublayers(True):
            if isinstance(outer.forward, static) and any(inner is part for inner in outer.sublayers(True)):
                return self.compile(self.replicate(part), {}).function
        return None

    def export(
        self, module: Any, function: Callable[..., Any], inputs: Mapping[str, Array], compiled: bool
    ) -> Reproducer:
        class Part(paddle.nn.Layer):  # type: ignore[misc]
            def forward(self, tensors: Sequence[Any]) -> Any:
                return traced(*tensors)

        # Converting the function's code would replace the forward of the user's layers.
        part, traced = Part(), paddle.jit.not_to_static(function)
        part.add_sublayer("layer", module)
        specs = [paddle.static.InputSpec(array.shape, array.dtype.name) for array in inputs.values()]
        with tempfile.TemporaryDirectory(prefix="isoeval-") as folder:
            paddle.jit.save(paddle.jit.to_static(part, input_spec=[specs], full_graph=True), f"{folder}/layer")
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return Reproducer(files, inputs, _LOAD)


def _switch(set_mode: Callable[[], Any]) -> None:
    """Call a layer's ``eval`` or ``train``, but keep the flag for the whole process that they switch too."""
    tracer = paddle.base.framework._dygraph_tracer()
    before = tracer._train_mode
    try:
        set_mode()
    finally:
        tracer._train_mode = before


@contextmanager
def _default_device_of(module: Any | None) -> Iterator[None]:
    # Paddle runs an operation on its default device, wherever the operands are.
    weights = module.parameters() if module is not None and paddle.is_compiled_with_cuda() else []
    if not weights:
        yield
        return
    before = paddle.get_device()
    paddle.set_device(PaddleDevices().device_of(weights[0]).replace("cuda", "gpu"))
    try:
        yield
    finally:
        paddle.set_device(before)
