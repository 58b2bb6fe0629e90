"""One tick's decision for one card."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from vgpud.core import attribution, fairness
from vgpud.core.attribution import Activity, Calibration
from vgpud.core.manners import Manners, arrears_after, manners
from vgpud.core.share import Card, Share

# A tenant that uses more of the card than this is at work.
AT_WORK = 0.001
_STILL = Activity()


class Observed(NamedTuple):
    """A tenant's share, and what each of its processes did during the tick."""

    share: Share
    processes: Mapping[Hashable, Activity]


class Terms(NamedTuple):
    """What a tenant's shims are to follow on this card until the next tick."""

    rate: float
    fit: float
    manners: Manners
    metered: bool
    own: Mapping[Hashable, float]


class Memory(NamedTuple):
    """What the controller carries from one tick to the next."""

    activities: Mapping[str, Mapping[Hashable, Activity]] = {}
    calibration: Calibration = Calibration()
    arrears: Mapping[str, float] = {}


def decide(
    memory: Memory,
    card: Card,
    tenants: Mapping[str, Observed],
    utilization: float | None,
    ticks: int = 1,
) -> tuple[Memory, dict[str, Terms]]:
    """`ticks` have passed since the last decision."""
    gain = attribution.gain_over(ticks)
    activities: dict[str, dict[Hashable, Activity]] = {}
    for tenant, observed in tenants.items():
        before = memory.activities.get(tenant, {})
        activities[tenant] = {
            process: before.get(process, _STILL).toward(latest, gain)
            for process, latest in observed.processes.items()
        }
    groups = [list(each.values()) for each in activities.values()]
    parts = attribution.own_parts(groups)
    claims = [list(map(attribution.claim, *each)) for each in zip(groups, parts, strict=True)]
    calibration = memory.calibration.toward(utilization, sum(map(sum, claims)), ticks)
    fit = calibration.fit

    use, want = {}, {}
    for tenant, group, claimed in zip(tenants, groups, claims, strict=True):
        uses = [fit * each for each in claimed]
        use[tenant], want[tenant] = sum(uses), sum(map(attribution.want, group, uses))

    rates = fairness.rates(
        [
            fairness.Demand(share.cores / 100, share.max_cores / 100, share.weight, want[tenant])
            for tenant, (share, _) in tenants.items()
        ]
    )
    top_rank = max(
        (share.priority.rank for tenant, (share, _) in tenants.items() if use[tenant] > AT_WORK),
        default=0,
    )
    arrears = {
        tenant: arrears_after(
            memory.arrears.get(tenant, 0), share.cores / 100, want[tenant], use[tenant], ticks
        )
        for tenant, (share, _) in tenants.items()
    }
    terms = {
        tenant: Terms(
            rate=rate,
            fit=fit,
            manners=manners(share.priority, top_rank, arrears[tenant]),
            metered=len(tenants) > 1 or not is_whole_card(share, card),
            own=dict(zip(processes, own, strict=True)),
        )
        for (tenant, (share, processes)), rate, own in zip(
            tenants.items(), rates, parts, strict=True
        )
    }
    return Memory(activities, calibration, arrears), terms


def is_whole_card(share: Share, card: Card) -> bool:
    everything = share.cores == 100 or share.memory_bytes >= card.real_bytes
    return everything and share.max_cores == 100
