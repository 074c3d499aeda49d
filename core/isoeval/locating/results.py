"""The result classes of ``locate`` and ``compare_training``."""

from __future__ import annotations

from dataclasses import dataclass

from isoeval.plugin_api import Operation


@dataclass(frozen=True)
class LayerComparison:
    """The comparison of a reference layer with the corresponding candidate layer, on the reference's input.

    Attributes:
        layer: The layer's path in the reference; empty for the model itself.
        candidate_layer: The layer's path in the candidate.
        error: The worst relative L2 error of the layer's output, or of an input that its own code passes to a sublayer.
            Infinite if the shapes differ; None if the layer was not run.
        tolerance: The largest error allowed.
        causes: Descriptions of the faults. Empty if there are none.
        operation: The first differing operation in the reference, if known.
        candidate_operation: The first differing operation in the candidate, if known.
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
        """Whether the layer has no fault."""
        return not self.causes

    @property
    def title(self) -> str:
        """The layer's name in reports."""
        return " = ".join(dict.fromkeys(path or "(the model)" for path in (self.layer, self.candidate_layer)))


@dataclass(frozen=True)
class Location:
    """The result of ``locate``. It is truthy if no fault was found, and ``str()`` gives the report.

    Attributes:
        reference: The reference's display name.
        candidate: The candidate's display name.
        samples: The number of samples that were run.
        layers: Every pair of layers, in execution order.
        only_reference: The reference's unpaired layers.
        only_candidate: The candidate's unpaired layers.
        output_error: The scaled error between the two models' final outputs. Infinite if the candidate fails.
        float32_error: The same error in float32, if a model computes in lower precision. The layers' errors then come
            from the float32 run.
        notes: How the models were compared, and what was skipped.
        ranked: Whether ``layers`` lists operations ranked by the error that each adds, as for a quantised or float16
            file.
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
        """The layers that have a fault."""
        return tuple(layer for layer in self.layers if not layer.passed)

    @property
    def first(self) -> str | None:
        """The reference path of the first finding; empty for the model's own code, and None if there is none."""
        return next((finding.layer for finding in self.findings), None)

    @property
    def passed(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def to_html(self) -> str:
        """Return the report as a self-contained HTML page. Requires the ``report`` extra."""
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
        step: The first step that showed a fault in that stage, counting from 1.
        layer: The layer's path in the reference; empty for the model itself.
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
    """The result of ``compare_training``. It is truthy if no fault was found, and ``str()`` gives the report.

    Attributes:
        reference: The reference's display name.
        candidate: The candidate's display name.
        losses: The reference's and the candidate's loss at each step.
        findings: The differences that were found.
        notes: What was not compared.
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
