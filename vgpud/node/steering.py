"""Deciding each card's rates from what its tenants did, and writing them to their policies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

from vgpud.core import control
from vgpud.core.share import Card
from vgpud.gpu.monitor import Monitor
from vgpud.node.registry import Registry
from vgpud.node.tenant import Tenant

# On a node with more GPU processes than this the cards take turns.
MOST_PROCESSES_A_TICK = 80
MOST_TURNS = 4
# Should the daemon die while NVML hangs, the shims try it again after so long.
SHUN_NS = 10 * 10**9


class Steering:
    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry = registry
        self._monitor = monitor
        self._memories: dict[str, control.Memory] = {}
        self._turn, self._turns = 0, 1
        self._is_shunning = False

    @property
    def is_crowded(self) -> bool:
        return self._turns > 1

    def warn_of_nvml(self, now_ns: int) -> None:
        """A shim can't give up on a call, so it is told not to make one that may never return."""
        was_shunning, self._is_shunning = self._is_shunning, self._monitor.is_late
        for tenant in self._registry if was_shunning or self._is_shunning else ():
            tenant.directory.policy.shun_nvml(now_ns + SHUN_NS if self._is_shunning else 0)

    def cards_due(self, awake: Collection[Tenant]) -> set[str]:
        """Those with a tenant that is awake, as far as it is their turn."""
        cards = sorted({share.uuid for tenant in awake for share in tenant.record.shares})
        processes = sum(len(each.processes) for each in awake)
        self._turns = min(MOST_TURNS, max(1, math.ceil(processes / MOST_PROCESSES_A_TICK)))
        self._turn = (self._turn + 1) % self._turns
        return set(cards[self._turn :: self._turns])

    def steer(self, now_ns: int, uuids: Collection[str], *, is_tick: bool) -> None:
        """Between ticks nothing new has been observed, so the running means stay as they are."""
        seats: dict[str, dict[str, tuple[Tenant, int]]] = defaultdict(dict)
        for tenant_id, tenant in self._registry.tenants.items() if uuids else ():
            for index, share in enumerate(tenant.record.shares):
                if share.uuid in uuids:
                    seats[share.uuid][tenant_id] = tenant, index
        cards = {each.card.uuid: each.card for each in self._monitor.latest.cards}
        utilization = self._monitor.utilization()
        for uuid, tenants in seats.items():
            memory, terms = control.decide(
                self._memories.get(uuid, control.Memory()),
                cards.get(uuid) or Card(uuid, "missing", 1 << 62),
                {key: tenant.observed(index) for key, (tenant, index) in tenants.items()},
                utilization.get(uuid),
                self._turns,
            )
            if is_tick:
                self._memories[uuid] = memory
            for key, (tenant, index) in tenants.items():
                tenant.apply(index, terms[key], now_ns)
