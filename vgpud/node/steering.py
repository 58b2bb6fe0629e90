"""Deciding each card's rates from what its tenants did, and writing them to their policies."""

from __future__ import annotations

from collections import defaultdict

from vgpud.core import control
from vgpud.core.share import Card
from vgpud.gpu.monitor import Monitor
from vgpud.node.registry import Registry


class Steering:
    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry = registry
        self._monitor = monitor
        self._memories: dict[str, control.Memory] = {}

    def steer(self, now_ns: int, *, is_tick: bool) -> None:
        """Between ticks nothing new has been observed, so the running means stay as they are."""
        observed: dict[str, dict[str, control.Observed]] = defaultdict(dict)
        for tenant_id, tenant in self._registry.tenants.items():
            for index, share in enumerate(tenant.record.shares):
                observed[share.uuid][tenant_id] = tenant.observed(index)
        cards = {each.card.uuid: each.card for each in self._monitor.latest.cards}
        utilization = self._monitor.utilization()
        memories, terms = {}, {}
        for uuid, tenants in observed.items():
            memories[uuid], terms[uuid] = control.decide(
                self._memories.get(uuid, control.Memory()),
                cards.get(uuid) or Card(uuid, "missing", 1 << 62),
                tenants,
                utilization.get(uuid),
            )
        if is_tick:
            self._memories = memories
        for tenant_id, tenant in self._registry.tenants.items():
            tenant.apply([terms[share.uuid][tenant_id] for share in tenant.record.shares], now_ns)
