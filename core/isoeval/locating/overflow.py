"""Finding where a module that computes in float16 overflows."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from isoeval.base.host import as_numbers
from isoeval.models.callees import Args, Kwargs
from isoeval.models.intercepting import Forward, distinct_layers, run_around
from isoeval.models.live import LiveCallee
from isoeval.recording.values import arrays_in


def overflowing_layer(callee: LiveCallee, widened: LiveCallee, args: Args, kwargs: Kwargs) -> str | None:
    """Return the module whose own code first gives a NaN or an infinity that it does not give in float32."""
    own, exact = (_trace(one, args, kwargs) for one in (callee, widened))
    return next(
        (blamed for event, (blamed, finite) in own.items() if not finite and exact.get(event, ("", 0))[1]), None
    )


def _trace(callee: LiveCallee, args: Args, kwargs: Kwargs) -> dict[tuple[str, bool], tuple[str, bool]]:
    """For each layer's inputs and outputs, in order: the module that produced them, and whether they are finite."""
    events: dict[tuple[str, bool], tuple[str, bool]] = {}
    frames = [""]

    def note(path: str, is_output: bool, tree: Any) -> None:
        if events.get((path, is_output), ("", True))[1]:
            events.pop((path, is_output), None)
            finite = all(np.isfinite(as_numbers(np.asarray(array))).all() for _, array in arrays_in(tree))
            events[path, is_output] = frames[-1], finite

    def watch(path: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        note(path, False, (args, kwargs))
        frames.append(path)
        try:
            note(path, True, result := forward(*args, **kwargs))
        finally:
            frames.pop()
        return result

    with suppress(Exception):
        run_around(callee, distinct_layers(callee.backend.modules.layers(callee.module)).values(), watch, args, kwargs)
    return events
