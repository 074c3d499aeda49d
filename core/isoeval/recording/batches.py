"""The batches on which a model's layers are recorded, shrunk if their tensors take too much memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from isoeval.base.errors import DataError
from isoeval.base.host import Array
from isoeval.base.sizes import whole_number
from isoeval.data.adapters import made_data
from isoeval.data.options import DataOptions
from isoeval.data.padding import mask_name, mask_of
from isoeval.data.schema import Step, check_arguments
from isoeval.data.sources import EMPTY_DATA
from isoeval.evaluation.picking import first_steps, steps_at
from isoeval.models.callees import Callee
from isoeval.recording.sides import resized
from isoeval.recording.values import OutOfRoom
from isoeval.tensors.batches import to_index

# If a batch's tensors take more than this on the host, the batches are made smaller.
HOST_BYTES = 4 * 1024**3


@dataclasses.dataclass
class Batches:
    """``size`` is reduced if the first batch is too large, unless ``is_stated``. ``sizes`` are those a file accepts."""

    model: Callee
    data: Any
    options: DataOptions
    samples: int | Iterable[int]
    size: int
    is_stated: bool
    mask: str | bool | None
    sizes: range | None = None

    def feed(self, look: Callable[[Step, Array | None, float], bool]) -> tuple[int, bool]:
        """Call ``look(step, mask, room)`` until it returns False. Return the sample count, and if any was padded."""
        data, count, is_masked = made_data(self.data), 0, False
        size = self.size if self.sizes is None else min(max(self.size, self.sizes[0]), self.sizes[-1])
        picks = to_index(list(self.samples)).tolist() if isinstance(self.samples, Iterable) else None
        while True:
            options = dataclasses.replace(self.options, default_batch_size=size)
            picked = (
                first_steps(data, options, whole_number(self.samples, "samples"))
                if picks is None
                else steps_at(data, options, picks)
            )
            can_shrink = not self.is_stated and size > 1 and not picked.is_stream
            with suppress(OutOfRoom):
                for step in picked.steps:
                    if not count and self.model.signature is not None:
                        check_arguments(step, self.model.signature)
                    real = mask_of(step, mask_name(self.mask), isinstance(self.mask, str))
                    fitted, real = resized(step, None if real is None or real.all() else real, self.sizes)
                    room = HOST_BYTES if can_shrink and not count and len(step.indices) > 1 else math.inf
                    goes_on = look(fitted, real, room)
                    count, is_masked = count + len(fitted.indices), is_masked or real is not None
                    if not goes_on:
                        break
                break
            size = max(size // 4, 1)
        if not count:
            raise DataError(EMPTY_DATA)
        return count, is_masked
