"""What one evaluation computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from isoeval.data.options import DataOptions
from isoeval.evaluation.forward import Postprocess
from isoeval.metrics.definitions import Metric
from isoeval.models.loaded import LoadedModel
from isoeval.models.lockstep import Lockstep
from isoeval.ranks.group import Group
from isoeval.ranks.heartbeat import Heartbeat


@dataclass(frozen=True)
class Evaluation:
    """A model, its data and the options of ``evaluate``.

    Attributes:
        outputs: Maps the names to store to the model's outputs.
        mask: The input to store as the padding mask, in place of ``attention_mask``.
        with_extras: Whether to store what has no rows of its own too: the tensors in a cache, and a batch's numbers.
        checks_float32: Whether a module of low precision stores a float32 check.
        probes_padding: Whether to store which outputs the padding affects.
    """

    model: LoadedModel
    data: Any
    options: DataOptions
    ranks: Group
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    outputs: Mapping[str, str | int] | None = None
    stores_outputs: bool = True
    postprocess: Postprocess | None = None
    progress: bool | None = None
    overlap: bool | None = None
    mask: str | None = None
    with_extras: bool = False
    checks_float32: bool = True
    probes_padding: bool = True

    @property
    def replicas(self) -> Sequence[Sequence[int]]:
        """The ranks of each copy of the model. The samples are divided among the copies."""
        lockstep = self.model.callee.lockstep
        return lockstep.replicas if lockstep and self.ranks.size > 1 else [[rank] for rank in range(self.ranks.size)]

    def heartbeat(self) -> Heartbeat | Lockstep:
        """Return what keeps the ranks in touch while the model runs."""
        return self.model.callee.lockstep or Heartbeat(self.ranks)
