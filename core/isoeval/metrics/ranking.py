"""Ranking several runs, and telling which are worse than the best beyond chance."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from isoeval.metrics.definitions import (
    direction_key,
    directions_of,
)
from isoeval.metrics.intervals import paired_interval
from isoeval.metrics.scorecards import Scorecard, Standing


def ranked(cards: Sequence[Scorecard]) -> list[Scorecard]:
    """Return several cards with their standings by the first metric, if it is one number of a known direction."""
    name = next(iter(cards[0].overall.metrics))
    values = [card.overall.metrics.get(name) for card in cards if next(iter(card.overall.metrics)) == name]
    higher = directions_of(cards[0].first[0])[direction_key()]
    numbers = [-value if higher else value for value in values if isinstance(value, (int, float))]
    if len(numbers) < max(len(cards), 2) or higher is None:
        return list(cards)
    order = sorted(range(len(cards)), key=lambda place: (math.isnan(numbers[place]), numbers[place]))
    _, best, samples = cards[order[0]].first
    standings = {}
    for rank, place in enumerate(order, 1):
        _, own, own_samples = cards[place].first
        interval = paired_interval(best, own) if rank > 1 and best and own and own_samples == samples else None
        standings[place] = Standing(rank, name, interval, interval and not interval[0] <= 0 <= interval[1])
    return [dataclasses.replace(card, standing=standings[place]) for place, card in enumerate(cards)]
