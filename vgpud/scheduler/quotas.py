"""A namespace's quota of GPU memory and cores. Kubernetes would count a container's figure once;
as in HAMi, it counts here for each card."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from vgpud.core import pods
from vgpud.core.pods import Ask, Held
from vgpud.core.room import Load
from vgpud.core.share import Card
from vgpud.core.units import MIB, format_size
from vgpud.errors import UsageError
from vgpud.kube.objects import ResourceQuota
from vgpud.kube.quantities import amount_in

MEMORY = "limits.nvidia.com/gpumem"
CORES = "limits.nvidia.com/gpucores"


def trimmed(quota: ResourceQuota) -> ResourceQuota | None:
    return quota if {MEMORY, CORES} & quota.spec.hard.keys() else None


def demand_of(members: Iterable[Held]) -> Load:
    """The pod's peak, with all its cards as one."""

    def lumped(each: Held) -> Held:
        total = Load(*map(sum, zip(Load(), *each.loads.values(), strict=True)))
        return Held(each.container, each.role, {"": total})

    return pods.peak(map(lumped, members)).get("", Load())


def least_demand(asks: Sequence[Ask], cards: Sequence[Card]) -> Load:
    """Before cards are chosen, a percentage is taken of the smallest."""
    card = cards[0] if cards else Card("", "", 0)
    planned = {ask.container: (ask.request.on(card),) * ask.needs.count for ask in asks}
    return demand_of(pods.held_by(asks, planned))


class Allowance(NamedTuple):
    quotas: Sequence[ResourceQuota]
    used: Load

    def refusal(self, demand: Load) -> str | None:
        for quota in self.quotas:
            over = f"of the ResourceQuota {quota.metadata.name}, which has"
            if (mib := _hard(quota, MEMORY)) is not None:
                left = max(0, mib * MIB - self.used.memory_bytes)
                if demand.memory_bytes > left:
                    return (
                        f"needs {format_size(demand.memory_bytes)} {over} {format_size(left)} left"
                    )
            if (cores := _hard(quota, CORES)) is not None:
                left = max(0, cores - self.used.cores)
                if demand.cores > left:
                    return f"needs {demand.cores} cores {over} {left} left"
        return None


def _hard(quota: ResourceQuota, name: str) -> int | None:
    with suppress(UsageError):
        return amount_in(quota.spec.hard, name)
    return None
