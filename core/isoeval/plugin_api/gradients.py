"""The capability ``gradients``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from isoeval.errors import UnsupportedError
from isoeval.host import Array
from isoeval.plugin_api.defaults import optional
from isoeval.plugin_api.layers import Weight


class Gradients(Protocol):
    """The capability ``gradients``, beside ``modules``: backward passes and optimizers.

    A weight's gradient is laid out as its tensor is. ``Weight.arrange`` gives the canonical layout.
    """

    def backward(
        self,
        module: Any,
        function: Callable[[Any, Sequence[Any]], Sequence[Any]],
        inputs: Sequence[Any],
        weights: Sequence[Weight],
        seeds: Sequence[Any],
    ) -> list[Array | None]:
        """Send gradients back through ``function(module, inputs)``. It is called within ``modules.inference``.

        Args:
            module: The function gets it, or a copy whose calls are intercepted as its own are.
            function: Returns tensors of floats.
            inputs: Tensors of floats.
            weights: Some of the module's.
            seeds: The gradient of each of the function's results.

        Returns:
            The gradient of each input and then of each weight: zeros if none reaches it, and None for a weight that
            is not trained. The gradients that the module holds stay as they are.
        """

    @optional
    def trainer(self, module: Any, optimizer: Any) -> tuple[Any, Callable[[Sequence[Weight], Sequence[Array]], None]]:
        """Return a copy of a module, and a function that takes one step with gradients for some of the copy's weights.

        The copy's batch norms use each batch's statistics in any mode, but for those that are frozen within a training
        module. ``optimizer`` is one of the module, which is copied too, or a function that makes one from a list of
        parameters. By default ``UnsupportedError``.
        """
        raise UnsupportedError("This backend cannot take an optimizer's step. See locate(..., backward=True).")
