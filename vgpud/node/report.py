"""The parts of a snapshot that are not a tenant's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from vgpud.core.room import Room
from vgpud.core.share import Priority
from vgpud.core.snapshot import CardStatus, ForeignProcess, TenantCardStatus, TenantStatus
from vgpud.gpu.messages import CardSample
from vgpud.store.hami import HamiContainer


def card_status(
    sample: CardSample, room: Room, foreign: Sequence[ForeignProcess], *, fresh: bool
) -> CardStatus:
    utilization = sample.utilization if fresh else None
    return CardStatus(
        uuid=sample.card.uuid,
        name=sample.card.name,
        healthy=sample.fault is None,
        problem=sample.fault,
        memory_total_bytes=sample.card.memory_bytes,
        memory_used_bytes=sample.memory_used_bytes if fresh else None,
        memory_reserved_bytes=room.promised.memory_bytes,
        cores_reserved=room.promised.cores,
        cores_used=None if utilization is None else round(100 * utilization, 1),
        memory_foreign_bytes=room.foreign_bytes,
        foreign_processes=tuple(foreign),
        excluded=sample.card.excluded,
        kept_whole=sample.card.kept_whole,
        numa_node=sample.card.numa_node,
    )


def hami_status(container: HamiContainer) -> TenantStatus:
    return TenantStatus(
        id=container.name,
        name=container.name,
        enforced=container.problem is None,
        problem=container.problem,
        pids=container.cache.host_pids if container.cache else (),
        cards=tuple(_hami_cards(container)),
        kind="hami",
    )


def _hami_cards(container: HamiContainer) -> Iterator[TenantCardStatus]:
    if not (cache := container.cache):
        return
    named = set()
    for index, device in enumerate(cache.devices):
        uuid = device.uuid if device.uuid and device.uuid not in named else f"unknown-{index}"
        named.add(uuid)
        yield TenantCardStatus(
            uuid=uuid,
            memory_limit_bytes=device.memory_limit_bytes,
            memory_used_bytes=device.memory_used_bytes,
            cores=device.cores,
            max_cores=device.cores or 100,
            cores_allowed=device.cores or 100,
            cores_used=device.cores_used,
            weight=1.0,
            priority=Priority.of_hami(cache.priority),
            gpu_seconds=0.0,
            throttled_seconds=0.0,
            refused_allocations=0,
            estimated_batches=0,
        )
