"""The options of a comparison."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from isoeval.base.differences import LineStatistics
from isoeval.base.host import Array
from isoeval.comparison.gates import Limits
from isoeval.comparison.limits import Stated
from isoeval.comparison.pairing import FieldChoice
from isoeval.metrics.definitions import Metric
from isoeval.metrics.scoring import By


@dataclass(frozen=True)
class Criteria:
    """The first attributes are the arguments of ``compare``.

    Attributes:
        metrics: The metrics that ``gates`` may name.
        only: The samples to compare, if not all.
        one_loader: Whether both sides are known to have had exactly the same data.
        precision: The precision that the sides computed in, if it is known more accurately than from their provenance.
        measured: The tolerances that were measured, by field.
        is_checked_in_float32: Whether another comparison shows if the two are the same function.
        on_device: Measures large outputs on a model's accelerator.
    """

    tolerance: Stated | Mapping[str, Stated] | None = None
    fields: FieldChoice | None = None
    equal_nan: bool = False
    check_inputs: bool = True
    mask: str | bool | None = None
    gates: Mapping[str, Limits] | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    only: Array | None = None
    one_loader: bool = False
    precision: str | None = None
    measured: Mapping[str, float] = field(default_factory=dict)
    by: By | None = None
    is_checked_in_float32: bool = False
    on_device: LineStatistics | None = None

    def against_itself(self, precision: str | None = None, *, is_checked_in_float32: bool = False) -> Criteria:
        """Return the criteria for two runs of one model: the same mask, and none of the user's other choices."""
        return Criteria(
            equal_nan=True,
            check_inputs=False,
            mask=self.mask,
            precision=precision,
            is_checked_in_float32=is_checked_in_float32,
            on_device=self.on_device,
        )

    @property
    def names_all_fields(self) -> bool:
        return self.fields is not None and not isinstance(self.fields, Mapping)

    def in_float32(self) -> Criteria:
        """Return the criteria for a few samples in float32. A precision's name said only how a side was run."""
        tolerance = None if isinstance(self.tolerance, str) else self.tolerance
        if isinstance(tolerance, Mapping):
            tolerance = {name: limit for name, limit in tolerance.items() if not isinstance(limit, str)}
        return Criteria(
            tolerance, self.fields, self.equal_nan, False, self.mask, precision="float32", on_device=self.on_device
        )
