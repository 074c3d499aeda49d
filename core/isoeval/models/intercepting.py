"""Running a model with a hook around each of its layers, and leaving the model unchanged."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.base.stand_ins import watching_layers
from isoeval.models.callees import Args, Kwargs
from isoeval.models.live import LiveCallee
from isoeval.plugin_api import Layer, Weight

Forward = Callable[..., Any]
Around = Callable[[str, Forward, Args, Kwargs], Any]


def distinct_layers(layers: Iterable[Layer]) -> dict[str, Layer]:
    """Return layers by path. A shared layer appears only under its first path."""
    firsts: dict[int, Layer] = {}
    for layer in layers:
        firsts.setdefault(id(layer if layer.module is None else layer.module), layer)
    return {layer.path: layer for layer in firsts.values()}


def run_around(
    callee: LiveCallee, layers: Iterable[Layer], around: Around, args: Args, kwargs: Kwargs, keep_weights: bool = True
) -> Any:
    """Run a model, with ``around(path, forward, args, kwargs)`` in place of the model's and each layer's call."""
    layers = list(layers)
    with callee.session(), weights_kept(layers if keep_weights else ()), intercepting(callee, layers, around):
        return around("", callee.function, *callee.prepare(args, kwargs, True))


@contextmanager
def intercepting(callee: LiveCallee, layers: Iterable[Layer], around: Around | None) -> Iterator[None]:
    """Wrap each layer's call in ``around``, if given. Module caches are bypassed within the block."""
    modules, thread = callee.backend.modules, threading.get_ident()
    is_sharded = callee.lockstep is not None and "sharding" in callee.backend.capabilities

    def on_this_thread(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        assert around is not None
        return around(path, forward, args, kwargs) if threading.get_ident() == thread else forward(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(modules.layer_by_layer())
        stack.callback(watching_layers.reset, watching_layers.set(True))
        for layer in layers:
            # Not the model's own call, which may be of any of its methods.
            if around is not None and layer.module is not None and layer.path:
                hook = partial(on_this_thread, layer.path)
                undo = callee.backend.sharding.intercept(layer.module, hook) if is_sharded else None
                stack.callback(undo or modules.intercept(layer.module, hook))
        yield


@contextmanager
def attributes_kept(layers: Iterable[Layer]) -> Iterator[None]:
    """On exit, restore the layers' attributes, such as a position table cached in the dtype of the input."""
    owners = [vars(layer.module) for layer in layers if layer.module is not None]
    held = [value for own in owners for value in own.values() if isinstance(value, (dict, list))]
    kept: list[tuple[Any, Any]] = [(own, dict(own) if isinstance(own, dict) else list(own)) for own in (*owners, *held)]
    try:
        yield
    finally:
        for own, before in kept:
            values = (own.values(), before.values()) if isinstance(own, dict) else (own, before)
            if len(own) != len(before) or any(now is not then for now, then in zip(*values, strict=True)):
                own.clear()
                (own.update if isinstance(own, dict) else own.extend)(before)


@contextmanager
def weights_kept(layers: Iterable[Layer]) -> Iterator[None]:
    """On exit, restore weights that layers modify themselves, such as a norm's running statistics."""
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
