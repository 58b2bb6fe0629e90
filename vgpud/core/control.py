"""One tick's decision for one card."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from vgpud.core import attribution, fairness
from vgpud.core.attribution import Activity, Calibration
from vgpud.core.manners import Manners, arrears_after, manners
from vgpud.core.share import Card, Share

# A tenant that uses more of the card than this is at work.
AT_WORK = 0.001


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

    activities: Mapping[tuple[str, Hashable], Activity] = {}
    calibration: Calibration = Calibration()
    arrears: Mapping[str, float] = {}


def decide(
    memory: Memory, card: Card, tenants: Mapping[str, Observed], utilization: float | None
) -> tuple[Memory, dict[str, Terms]]:
    activities = {
        (tenant, process): memory.activities.get((tenant, process), Activity()).toward(latest)
        for tenant, observed in tenants.items()
        for process, latest in observed.processes.items()
    }
    parts = attribution.own_parts(
        [
            [activities[tenant, process] for process in each.processes]
            for tenant, each in tenants.items()
        ]
    )
    own = dict(zip(activities, itertools.chain(*parts), strict=True))
    claims = {key: attribution.claim(activity, own[key]) for key, activity in activities.items()}
    calibration = memory.calibration.toward(utilization, sum(claims.values()))
    fit = calibration.fit

    use = dict.fromkeys(tenants, 0.0)
    want = dict.fromkeys(tenants, 0.0)
    for key, activity in activities.items():
        use[key[0]] += fit * claims[key]
        want[key[0]] += attribution.want(activity, fit * claims[key])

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
            memory.arrears.get(tenant, 0), share.cores / 100, want[tenant], use[tenant]
        )
        for tenant, (share, _) in tenants.items()
    }
    terms = {
        tenant: Terms(
            rate=rate,
            fit=fit,
            manners=manners(share.priority, top_rank, arrears[tenant]),
            metered=len(tenants) > 1 or not is_whole_card(share, card),
            own={process: own[tenant, process] for process in processes},
        )
        for (tenant, (share, processes)), rate in zip(tenants.items(), rates, strict=True)
    }
    return Memory(activities, calibration, arrears), terms


def is_whole_card(share: Share, card: Card) -> bool:
    everything = share.cores == 100 or share.memory_bytes >= card.real_bytes
    return everything and share.max_cores == 100
