"""What ``locate`` found."""

from __future__ import annotations

from dataclasses import dataclass

from isoeval.plugin_api import Operation

UNOBSERVED = "only weights and settings were compared where no call was seen"


@dataclass(frozen=True)
class LayerComparison:
    """A layer of the reference against its partner in the candidate, on the reference's input.

    Attributes:
        layer: Its path in the reference; empty for the model itself.
        candidate_layer: Its partner's path.
        error: The relative L2 error of its output, or of what its own code gives a layer within it, at worst.
            Infinite for another shape; None if it was not run.
        tolerance: The largest error allowed.
        causes: What is wrong with it. Empty if nothing is.
        operation: The first operation of the reference that differs, if that is known.
        candidate_operation: Likewise.
    """

    layer: str
    candidate_layer: str
    error: float | None
    tolerance: float
    causes: tuple[str, ...] = ()
    operation: Operation | None = None
    candidate_operation: Operation | None = None

    @property
    def passed(self) -> bool:
        """Whether nothing is wrong with it."""
        return not self.causes

    @property
    def title(self) -> str:
        """What a report calls it."""
        return " = ".join(dict.fromkeys(path or "(the model)" for path in (self.layer, self.candidate_layer)))


@dataclass(frozen=True)
class Location:
    """The result of ``locate``. It is true if it found nothing, and ``str()`` gives the report.

    Attributes:
        reference: What the reference is called.
        candidate: What the candidate is called.
        samples: The number of samples that were run.
        layers: Every pair of layers, in the order in which they run.
        only_reference: The reference's layers that have no partner.
        only_candidate: Likewise.
        output_error: The scaled error of the two models' own outputs. Infinite if the candidate fails.
        float32_error: That error in float32, if a model computes in less. The layers' errors are then of that run.
        notes: How the two were compared, and what was left out.
        ranked: Whether ``layers`` has operations by the error that each adds, as for a quantised or float16 file.
    """

    reference: str
    candidate: str
    samples: int
    layers: tuple[LayerComparison, ...]
    only_reference: tuple[str, ...]
    only_candidate: tuple[str, ...]
    output_error: float
    float32_error: float | None = None
    notes: tuple[str, ...] = ()
    ranked: bool = False

    @property
    def findings(self) -> tuple[LayerComparison, ...]:
        """The layers at which something is wrong."""
        return tuple(layer for layer in self.layers if not layer.passed)

    @property
    def first(self) -> str | None:
        """The reference's path of the first of them; empty for the model's own code, and None if there is none."""
        return next((finding.layer for finding in self.findings), None)

    @property
    def passed(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def to_html(self) -> str:
        """Return the report as one self-contained page. It needs the extra ``report``."""
        from isoeval.reports.pages import location_page

        return location_page(self)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from isoeval.reports.location import report

        return report(self)

    __repr__ = __str__


@dataclass(frozen=True)
class TrainingFinding:
    """One way in which two models train differently.

    Attributes:
        stage: ``forward``, ``loss``, ``backward``, ``optimizer`` or ``settings``.
        step: The first step that showed a fault in that stage, from 1.
        layer: The reference's path; empty for the model itself.
        error: The relative error, if one was measured.
        causes: What differs.
    """

    stage: str
    step: int
    layer: str
    error: float | None
    causes: tuple[str, ...]


@dataclass(frozen=True)
class TrainingComparison:
    """The result of ``compare_training``. It is true if it found nothing, and ``str()`` gives the report.

    Attributes:
        reference: What the reference is called.
        candidate: What the candidate is called.
        losses: The two losses of each step.
        findings: What differs.
        notes: What was left out.
    """

    reference: str
    candidate: str
    losses: tuple[tuple[float, float], ...]
    findings: tuple[TrainingFinding, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from isoeval.reports.training import report

        return report(self)

    __repr__ = __str__
