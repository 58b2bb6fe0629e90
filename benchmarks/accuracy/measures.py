"""Figures from a recording, in points of the card's time unless they say otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from benchmarks.accuracy.stage import STEP_SECONDS, Recording

SETTLED_POINTS = 5


def mean_error(
    recording: Recording, due: Sequence[float], start: float = 0, end: float | None = None
) -> float:
    """That of the tenant which is furthest off, with its sign."""
    return max((recording.share(n, start, end) - each for n, each in enumerate(due)), key=abs)


def window_errors(recording: Recording, due: Sequence[float]) -> list[float]:
    return [
        abs(recording.share(n, second, second + 1) - each)
        for n, each in enumerate(due)
        for second in range(recording.seconds)
    ]


def settling_seconds(recording: Recording, due: Sequence[float], since: float, end: float) -> float:
    """Until the first of three 1 s windows in which every tenant is close to its due."""
    for step in range(round((end - since - 3) / STEP_SECONDS) + 1):
        start = since + step * STEP_SECONDS
        errors = (mean_error(recording, due, start + n, start + n + 1) for n in range(3))
        if all(abs(error) <= SETTLED_POINTS for error in errors):
            return start - since
    return math.inf
