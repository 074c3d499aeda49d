"""The ``gradients`` capability: backward passes and optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from isoeval.base.errors import UnsupportedError
from isoeval.base.host import Array
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.layers import Weight


class Gradients(Protocol):
    """The ``gradients`` capability (with ``modules``): backward passes and optimizers.

    A weight's gradient has the same layout as its tensor. ``Weight.arrange`` gives the canonical layout.
    """

    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        """Backpropagate through ``function(module, inputs)``. This is called within ``modules.inference``.

        Args:
            module: Passed to ``function``, either itself or as a copy whose calls are intercepted the same way.
            function: Returns tensors of floats.
            inputs: Tensors of floats.
            weights: The module's weights to return gradients for.
            seeds: The upstream gradient for each of the function's results.

        Returns:
            The gradient of each input and then of each weight: zeros if none reaches it, and None for a weight that
            is not trained. The gradients that the module holds stay as they are.
        """

    @optional
    def trainer(self, module: Any, optimizer: Any) -> tuple[Any, Callable[[Sequence[Weight], Sequence[Array]], None]]:
        """Return a copy of a module, and a function that takes an optimizer step from gradients of the copy's weights.

        The copy's batch norms use batch statistics in any mode, except those that are frozen within a training module.
        ``optimizer`` is the module's optimizer, which is copied too, or a function that builds an optimizer from a list
        of parameters. By default this raises ``UnsupportedError``.
        """
        raise UnsupportedError("This backend cannot take an optimizer's step. See locate(..., backward=True).")
