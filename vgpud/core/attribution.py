"""Whose time was it? Turns what the shims measured on one card into what each process used.

The time between two CUDA events includes the turns of every other process, so on a busy card the
measurements add up to far more than the card has. NVML can't settle it: it names one process about
six times a second. But a process that has work alongside k rivals gets 1 / (1 + k) of the card,
and the measurements say how often each has work. Taking the rivals as independent, the mean of
1 / (1 + k) is the integral over x in 0..1 of the product of (1 - x * p), where p is the part of
the time that a rival has work. That mean is `own`.

What error is left, such as the gaps in launch-bound work, is common to the card. `fit` removes it
by scaling all claims to the card's utilization.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul, truediv
from typing import NamedTuple

from vgpud.core import quadrature

SMOOTHING = 0.3
FIT_SMOOTHING = 0.1
LEAST_FIT = 0.2
# NVML reports the period that ended last, and a period is 1/6 s to 1 s.
NVML_LAG_TICKS = 12
# Below this the card is idle, and a ratio of two small figures is noise.
LEAST_CLAIMS = 0.01
# Makes a process that shows no sign of anything want nothing, not 0 / 0.
_TRACE = 0.001
# Queues drain one after another into a rest, so a tenant is on the card for longer than any of its
# processes: up to 1.3 times, as measured. Too high a guess is safe, since `fit` only scales down.
_STAGGER = 1.5


class Activity(NamedTuple):
    """How a process spent its time, each as a part of it."""

    busy: float = 0.0
    """Between its batches' events."""
    clean: float = 0.0
    """The part of `busy` known to be undisturbed."""
    slept: float = 0.0
    """In debt."""
    waited: float = 0.0
    """Blocked on the GPU."""

    def toward(self, latest: Activity, gain: float) -> Activity:
        busy, clean, slept, waited = self
        return Activity(
            busy + gain * (latest.busy - busy),
            clean + gain * (latest.clean - clean),
            slept + gain * (latest.slept - slept),
            waited + gain * (latest.waited - waited),
        )


class Calibration(NamedTuple):
    """Running means of what NVML says of a card and of what its processes claim."""

    recent_utilization: float = 0.0
    utilization: float = 0.0
    claims: tuple[float, ...] = (0.0,)
    """The last few means, newest first."""

    def toward(self, utilization: float | None, claims: float, ticks: int = 1) -> Calibration:
        quick, slow = gain_over(ticks), gain_over(ticks, FIT_SMOOTHING)
        recent = blend(self.recent_utilization, 1.0 if utilization is None else utilization, quick)
        return Calibration(
            recent,
            blend(self.utilization, recent, slow),
            (blend(self.claims[0], claims, slow), *self.claims[: NVML_LAG_TICKS // ticks]),
        )

    @property
    def fit(self) -> float:
        # Work that NVML has yet to report must not pass for an overcharge, and be forgiven.
        claims = min(self.claims)
        if claims < LEAST_CLAIMS:
            return 1.0
        return min(1.0, max(LEAST_FIT, self.utilization / claims))


def gain_over(ticks: int, each: float = SMOOTHING) -> float:
    """Moves a running mean as far in one step as so many ticks would."""
    return 1 - (1 - each) ** ticks


def blend(old: float, new: float, gain: float) -> float:
    return old + gain * (new - old)


def own_parts(tenants: Sequence[Sequence[Activity]]) -> list[list[float]]:
    """For each process of each tenant, the part of its contended time in which it had the card."""
    presences = [_presence(processes) for processes in tenants]
    rivalry = sum(awake * sum(presence) for awake, presence in presences)
    rivalry += max((sum(presence) for _, presence in presences), default=0)
    # The integrand falls about as exp(-rivalry * x), which these points follow to within 1%.
    points, weights = quadrature.rule(3 + int(1.5 * math.sqrt(rivalry)))
    # Each product is taken once, and a member divided out of it again: linear, not quadratic.
    everyone, groups = weights, []
    for awake, presence in presences:
        factors = [[1 - x * p for x in points] for p in presence]
        within = list(map(math.prod, zip(*factors, strict=True)))
        seen = [1 - awake + awake * each for each in within]  # as others meet it, awake or not
        everyone = list(map(mul, everyone, seen)) if presence else everyone
        groups.append((factors, list(map(truediv, within, seen))))
    parts = []
    for factors, correction in groups:
        shared = list(map(mul, everyone, correction))
        parts.append([sum(map(truediv, shared, each)) for each in factors])
    return parts


def _presence(processes: Sequence[Activity]) -> tuple[float, list[float]]:
    """How much of the time a tenant is awake, and how often each process then has work.

    Its processes rest together, so they are independent only while it is awake.
    """
    if not processes:
        return 0.0, []
    presence = [min(1.0, max(0.0, each.busy - each.clean)) for each in processes]
    resting = max([each.slept for each in processes])
    awake = min(1.0, max(1 - resting, _STAGGER * max(presence), _TRACE))
    return awake, [p / awake for p in presence]


def claim(activity: Activity, own: float) -> float:
    return activity.clean + own * max(0.0, activity.busy - activity.clean)


def want(activity: Activity, use: float) -> float:
    """The part of the card to keep for the process.

    Alone, it would take use / (use + idle). But holding a borrower back helps it only in the
    moments when it has work, so little is kept beyond its use for one that is mostly idle.
    """
    idle = max(0.0, 1 - activity.slept - max(activity.busy, activity.waited))
    alone = (use + _TRACE) / (use + _TRACE + idle)
    present = 1 - idle
    return use + (alone - use) * present**2 * (3 - 2 * present)
