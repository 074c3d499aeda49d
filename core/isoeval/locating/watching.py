"""Running a model with a function around each of its layers."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from isoeval.dependencies.stand_ins import without_interception
from isoeval.errors import UnsupportedError
from isoeval.host import Array
from isoeval.locating.held import Held
from isoeval.locating.values import Copier
from isoeval.models.callees import Args, Kwargs
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer, Weight

Forward = Callable[..., Any]
Around = Callable[[str, Forward, Args, Kwargs], Any]


class Call(NamedTuple):
    """One call of a layer of the reference."""

    inputs: dict[str, Held]
    outputs: dict[str, Held]


def run_around(callee: LiveCallee, layers: Mapping[str, Layer], around: Around, args: Args, kwargs: Kwargs) -> Any:
    """Run a model, with ``around(path, forward, args, kwargs)`` in place of the model's and each layer's call."""
    with ExitStack() as stack:
        stack.enter_context(callee.session())
        stack.enter_context(_weights_kept(layers.values()))
        stack.enter_context(callee.backend.modules.layer_by_layer())
        for path, layer in layers.items():
            if layer.module is not None:
                # The model's own call may be of another method than forward.
                stack.enter_context(_replacing_forward(layer.module, partial(around, path) if path else None))
        return around("", callee.function, *callee.prepare(args, kwargs, True))


class Recorder:
    """Notes the order in which layers are called and, if asked to, their inputs and outputs."""

    def __init__(self, values: bool, host_bytes: float = math.inf) -> None:
        self.order: list[str] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self._values = values
        self._copier = Copier(host_bytes)

    def __call__(self, path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self.order.append(path)
        if not self._values:
            return forward(*args, **kwargs)
        call = Call(self._copier.copies_of((args, kwargs)), {})
        self.calls[path].append(call)
        result = forward(*args, **kwargs)
        call.outputs.update(self._copier.copies_of(result))
        return result


@contextmanager
def _weights_kept(layers: Iterable[Layer]) -> Iterator[None]:
    """Undo what layers write to their own weights, as a norm that uses the batch's statistics does."""
    kept: list[tuple[Weight, Array]] = []
    for layer in layers:
        if layer.kind in ("batch_norm", "instance_norm", "other") or layer.settings.get("max norm"):
            with suppress(UnsupportedError):
                kept += [(weight, np.array(weight.read())) for weight in layer.weights.values()]
    try:
        yield
    finally:
        for weight, before in kept:
            if (now := weight.read()).shape == before.shape and now.tobytes() != before.tobytes():
                weight.write(before)


@contextmanager
def _replacing_forward(module: Any, around: Callable[[Forward, Args, Kwargs], Any] | None) -> Iterator[None]:
    attributes, thread = vars(module), threading.get_ident()
    had, before = "forward" in attributes, attributes.get("forward")
    if had and "forward" not in without_interception(attributes):  # A cache's hit would skip the layers within.
        del attributes["forward"]
    original = getattr(module, "forward", None)

    def forward(*args: Any, **kwargs: Any) -> Any:
        assert original is not None
        assert around is not None
        return around(original, args, kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    try:
        if around is not None and original is not None:
            attributes["forward"] = forward
        yield
    finally:
        attributes.pop("forward", None)
        if had:
            attributes["forward"] = before
