"""The result classes of ``compare_lm``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Finding:
    """One way in which two language models differ.

    Attributes:
        step: ``tokens``, ``function``, ``cost`` or ``decoding``.
        place: The tensor, the setting or the check.
        cause: What differs there.
    """

    step: str
    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


@dataclass(frozen=True)
class Cost:
    """How far the candidate's predictions are from the reference's, as the two really run. KL is in nats a token.

    Attributes:
        tokens: The number of predictions that were compared.
        kl: The mean of KL(reference ‖ candidate).
        interval: Its 95% interval, with each 32 tokens in a row as one observation. None for fewer than two.
        tail: The ``median``, the ``99%`` quantile, both to about 1%, and the ``largest``.
        top1_agreement: The share of the predictions whose likeliest token is the same.
        perplexities: The reference's and the candidate's. None for a server, which scores only its own text.
        by_position: The mean KL at each position of a window, and None where there was no token.
        top_k: For a server, how many tokens it gave at each step. The KL is then a lower bound.
    """

    tokens: int
    kl: float
    interval: tuple[float, float] | None
    tail: dict[str, float]
    top1_agreement: float
    perplexities: tuple[float, float] | None
    by_position: tuple[float | None, ...]
    top_k: int | None = None


class Measured(NamedTuple):
    """An error, and the largest that passes."""

    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Greedy:
    """The candidate's greedy continuation of the text's start.

    Attributes:
        text: The continuation.
        steps: Its number of tokens.
        agrees_for: How many of them come before the first that the reference would not have chosen.
        margin: There, how much more the reference likes its own choice, in nats. Else None.
    """

    text: str
    steps: int
    agrees_for: int
    margin: float | None


@dataclass(frozen=True)
class LanguageComparison:
    """The result of ``compare_lm``. It is truthy if no fault was found, and ``str()`` gives the report.

    Attributes:
        reference: The reference's display name.
        candidate: The candidate's display name.
        findings: The differences, in the order of the steps.
        checked: What the steps ``tokens``, ``function`` and ``decoding`` have compared.
        float32_error: The scaled error of the logits, with both models in float32 on the same weights.
        cost: The figures of the two as they really run. None if their vocabularies do not fit.
        max_kl: The limit that the KL was held to, if any.
        greedy: The candidate's greedy text, unless it is a server.
        notes: What was not compared, and what the figures cannot show.
    """

    reference: str
    candidate: str
    findings: tuple[Finding, ...]
    checked: dict[str, str]
    float32_error: float | None = None
    cost: Cost | None = None
    max_kl: float | None = None
    greedy: Greedy | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    @property
    def causes(self) -> tuple[str, ...]:
        """Each finding, as a line of text."""
        return tuple(map(str, self.findings))

    @property
    def kl(self) -> float | None:
        """The mean KL divergence of the candidate from the reference, in nats a token."""
        return self.cost.kl if self.cost else None

    @property
    def top1_agreement(self) -> float | None:
        """The share of the predictions whose likeliest token is the same."""
        return self.cost.top1_agreement if self.cost else None

    @property
    def perplexity_ratio(self) -> float | None:
        """The candidate's perplexity over the reference's."""
        return self.cost.perplexities[1] / self.cost.perplexities[0] if self.cost and self.cost.perplexities else None

    def to_html(self) -> str:
        """Return the report as a self-contained HTML page. Requires the ``report`` extra."""
        from isoeval.reports.language import page

        return page(self)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from isoeval.reports.language import report

        return report(self)

    __repr__ = __str__
