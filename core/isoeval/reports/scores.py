"""Scorecards as terminal text, JSON and HTML."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from isoeval.base.text import aligned, cell_text, counted, metric_text, printable, slice_text
from isoeval.reports.pages import templates
from isoeval.reports.summaries import JSON_VERSION

if TYPE_CHECKING:
    from isoeval.metrics.scorecards import Scorecard, Scores
    from isoeval.metrics.scoring import By

_CLASSES_SHOWN = 20
_SLICES_SHOWN = 50
_MATRIX_SIDE = 24
_BY_CLASS = ("support", "precision", "recall", "f1", "iou")


def scores_text(cards: Sequence[Scorecard], by: By | None) -> str:
    """Return one table of all runs, and then each run's slices, classes and worst samples."""
    lines = _table("run", _titled(cards, " (INCOMPLETE)"))
    if any(card.overall.intervals for card in cards):
        lines.append("In brackets: 95% intervals.")
    lines += map(printable, _ranking_lines(cards))
    lines += [printable(line) for card in cards for _, line in _floor_lines(card)]
    for card in cards:
        of_run = f" in {printable(card.run)}" if len(cards) > 1 else ""
        if card.slices:
            slices = [(slice_text(key), scores) for key, scores in card.slices.items()]
            lines += ["", f"By {printable(slice_text(by))}{of_run}", *_table(slice_text(by), slices[:_SLICES_SHOWN])]
            lines += [f"And {len(slices) - _SLICES_SHOWN:,} more: see --json."] if len(slices) > _SLICES_SHOWN else []
        if card.classes:
            rows = [[row["class"], *(cell_text(row[name]) for name in _BY_CLASS)] for row in _classes_shown(card)]
            lines += ["", f"{_classes_title(card)}{of_run}", *aligned([["class", *_BY_CLASS], *rows])]
        if card.worst:
            lines += ["", f"The worst samples{of_run}", *aligned(_worst_rows(card))]
    return "\n".join(lines)


def scores_json(cards: Sequence[Scorecard], by: By | None) -> dict[str, Any]:
    runs = [
        {
            "run": card.run,
            "complete": card.complete,
            **vars(card.overall),
            "slices": [{"value": _text(key), **vars(scores)} for key, scores in card.slices.items()],
            "standing": card.standing and card.standing._asdict(),
            "passed": card.passed,
            "floors": [{**vars(floor), "where": _text(floor.where), "passed": floor.passed} for floor in card.floors],
            "classes": card.classes,
            "worst": [{name: _text(value) for name, value in sample.items()} for sample in card.worst],
        }
        for card in cards
    ]
    return {"version": JSON_VERSION, "by": by, "runs": runs}


def scores_page(cards: Sequence[Scorecard], by: By | None) -> str:
    """Return the page, with each metric's slices as bars, and the confusion matrix as a grid."""
    sections = [
        {
            "card": card,
            "floors": _floor_lines(card),
            "slices": _bars(
                [(slice_text(key), scores) for key, scores in list(card.slices.items())[: 4 * _SLICES_SHOWN]]
            ),
            "classes_title": _classes_title(card),
            "classes": [[row["class"], *(cell_text(row[name]) for name in _BY_CLASS)] for row in _classes_shown(card)],
            "matrix": _matrix(card),
            "worst": _worst_rows(card) if card.worst else [],
        }
        for card in cards
    ]
    overall = _rows("run", _titled(cards, " (incomplete)"))
    return str(
        templates()
        .get_template("score.html")
        .render(overall=overall, ranking=_ranking_lines(cards), runs=sections, by=slice_text(by), columns=_BY_CLASS)
    )


def _titled(cards: Sequence[Scorecard], incomplete: str) -> list[tuple[str, Scores]]:
    """Return the runs, the best first."""
    ranked = sorted(cards, key=lambda card: card.standing.rank if card.standing else 0)
    return [(card.run + ("" if card.complete else incomplete), card.overall) for card in ranked]


def _ranking_lines(cards: Sequence[Scorecard]) -> list[str]:
    lines = []
    for (rank, metric, interval, beyond_chance), run in sorted(
        ((card.standing, card.run) for card in cards if card.standing), key=lambda pair: pair[0].rank
    ):
        verdict = "worse than the best beyond chance" if beyond_chance else "could be as good as the best"
        said = "not paired with the best" if interval is None else "{} ({:+.4g} to {:+.4g})".format(verdict, *interval)
        lines.append(f"{rank}. {run}: {f'the best by {metric}' if rank == 1 else said}")
    return lines


def _floor_lines(card: Scorecard) -> list[tuple[bool, str]]:
    shown = [floor for floor in card.floors if floor.where is None or not floor.passed]
    lines = [(floor.passed, f"{'PASS' if floor.passed else 'FAIL'}  {card.run}: {floor}") for floor in shown]
    if lines and not card.complete:
        lines.append((False, f"FAIL  {card.run} is incomplete"))
    return lines


def _flat(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]


def _rows(title: str, named: Sequence[tuple[str, Scores]]) -> list[list[str]]:
    values = [dict(_flat(scores.metrics)) for _, scores in named]
    names = list(dict.fromkeys(name for own in values for name in own))
    rows = [[title, "samples", *names]]
    for (name, scores), own in zip(named, values, strict=True):
        rows.append(
            [name, f"{scores.samples:,}", *(_with_interval(own.get(n), scores.intervals.get(n)) for n in names)]
        )
    return rows


def _table(title: str, named: Sequence[tuple[str, Scores]]) -> list[str]:
    rows = _rows(title, named)
    return aligned(list(zip(*rows, strict=True)) if len(rows[0]) > 6 and len(rows) < len(rows[0]) else rows)


def _with_interval(value: Any, interval: tuple[float, float] | None) -> str:
    if isinstance(value, list) and all(isinstance(item, float) for item in value):
        return metric_text(" ".join(map(metric_text, value)))
    return metric_text(value) + ("" if interval is None else " [{}, {}]".format(*map(metric_text, interval)))


def _text(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_text, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _classes_shown(card: Scorecard) -> list[dict[str, Any]]:
    if len(card.classes) <= _CLASSES_SHOWN:
        return card.classes
    return sorted(card.classes, key=lambda row: (row["f1"], -row["support"]))[:_CLASSES_SHOWN]


def _classes_title(card: Scorecard) -> str:
    count = len(card.classes)
    return "By class" if count <= _CLASSES_SHOWN else f"The {_CLASSES_SHOWN} of {count:,} classes with the lowest f1"


def _worst_rows(card: Scorecard) -> list[list[str]]:
    names = sorted(card.worst[0], key=lambda name: name.startswith(("keep/", "inputs/")))
    rows = [
        [str(sample[name]) if name == "index" else cell_text(sample[name]) for name in names] for sample in card.worst
    ]
    return [names, *rows]


def _bars(named: Sequence[tuple[str, Scores]]) -> dict[str, list[dict[str, Any]]]:
    """Return, for each metric that is a number, a bar for each slice. Lengths are percentages."""
    charts: dict[str, list[dict[str, Any]]] = {}
    for label, scores in named:
        for name, value in _flat(scores.metrics):
            if isinstance(value, (int, float)):
                low, high = scores.intervals.get(name, (value, value))
                title = f"{label} ({counted(scores.samples, 'sample')})"
                charts.setdefault(name, []).append(
                    {"label": title, "text": metric_text(value), "at": [value, low, high]}
                )
    for bars in charts.values():
        numbers = np.nan_to_num(np.array([bar["at"] for bar in bars], float), posinf=0, neginf=0).clip(0)
        top = 1.0 if 0.2 < numbers.max() <= 1 else numbers.max() or 1.0
        for bar, at in zip(bars, 100 * numbers / top, strict=True):
            bar["at"] = at.tolist()
    return charts


def _matrix(card: Scorecard) -> dict[str, Any] | None:
    """Return the confusion matrix or, if it is large, only the most confused classes."""
    if card.confusion is None:
        return None
    counts = card.confusion
    errors = counts - np.diag(np.diag(counts))
    shown = np.sort(np.argsort(-(errors.sum(0) + errors.sum(1)), kind="stable")[:_MATRIX_SIDE])
    totals = np.maximum(counts.sum(1), 1)
    rows = [
        {
            "name": card.class_names[row],
            "cells": [(int(counts[row, c]), counts[row, c] / totals[row], c == row) for c in shown],
        }
        for row in shown
    ]
    return {"rows": rows, "classes": len(counts)}
