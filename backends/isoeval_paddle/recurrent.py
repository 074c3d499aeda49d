"""Running Paddle's recurrent layers without their fused kernel.

That kernel has its own list of the weights, and in evaluation mode keeps nothing for a backward pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from isoeval_paddle.framework import paddle

_rnn = paddle.nn.layer.rnn
_KERNEL = "_cudnn_impl"


@contextmanager
def step_by_step(module: Any) -> Iterator[None]:
    """Have each recurrent layer of a module call its cells."""
    with ExitStack() as undo:
        for layer in module.sublayers(True):
            if isinstance(layer, _rnn.RNNBase) and _KERNEL not in vars(layer):
                vars(layer)[_KERNEL] = partial(_call_cells, layer)
                undo.callback(vars(layer).pop, _KERNEL)
        yield


def _call_cells(layer: Any, inputs: Any, states: Any, lengths: Any) -> Any:
    # Paddle's own path without the kernel fails on a GRU's or a simple RNN's state, which it has put in a list.
    layout, finals = (layer.num_directions == 2, layer.state_components), list[Any]()
    starts = _rnn.split_states(states[0] if layer.state_components == 1 else states, *layout)
    for cells, start in zip(layer, starts, strict=True):
        if finals:
            inputs = paddle.nn.functional.dropout(inputs, layer.dropout, training=layer.training)
        inputs, final = cells(inputs, start, lengths)
        finals.append(final)
    return inputs, _rnn.concat_states(finals, *layout)
