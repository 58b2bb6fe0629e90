"""Admission, resizing, release and the tick.

No method awaits, so each runs whole between two others and the state needs no lock.
"""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
import msgspec
from opentelemetry import trace

from vgpud import __version__, procfs
from vgpud.core import control
from vgpud.core.environment import Environment
from vgpud.core.placement import Room, place, room_on
from vgpud.core.share import Card, Change, Request, Share
from vgpud.core.snapshot import CardStatus, Snapshot, SourceStatus
from vgpud.core.units import MIB, format_size, quoted
from vgpud.errors import AdmissionError
from vgpud.gpu.messages import CardSample
from vgpud.gpu.monitor import Monitor
from vgpud.node.tenant import Tenant
from vgpud.store.directories import Directories
from vgpud.store.records import ProcessTree, Record, Records

log = logging.getLogger(__name__)
tracer = trace.get_tracer("vgpud")

TICK_SECONDS = 0.1
# In case the kernel's word of a death came too early, or never.
SWEEP_TICKS = 50
MOST_TENANTS = 4096
DIRECTORY_VARIABLE = "VGPUD_TENANT_DIR"


@dataclass(frozen=True)
class Setup:
    shim: Path
    driver: Environment
    """What a program needs to find the driver: nothing, unless that is the simulator."""
    simulated: bool
    listen: str


class Node:
    def __init__(
        self, setup: Setup, records: Records, directories: Directories, monitor: Monitor
    ) -> None:
        self._setup = setup
        self._records = records
        self._directories = directories
        self._monitor = monitor
        self._tenants: dict[str, Tenant] = {}
        self._control: dict[str, control.Memory] = {}
        self._tick_seconds = 0.0
        self._ticks = 0
        self.ticked_at = 0.0
        self.snapshot: Snapshot
        self._recover()

    def _recover(self) -> None:
        records = self._records.load()
        for record in records:
            try:
                self._open(record)
            except (OSError, ValueError) as error:
                log.error("can't take up %s again: %s", record.name, error)
        self._directories.remove_unused(keep={record.id for record in records})
        self.tick()

    def _open(self, record: Record, admission: trace.SpanContext | None = None) -> Tenant:
        directory = self._directories.open(record.id, record.shares)
        tenant = self._tenants[record.id] = Tenant(record, directory, admission)
        return tenant

    def close(self) -> None:
        """Leaves every tenant's files as they are: its limits hold without us."""
        for tenant in self._tenants.values():
            tenant.directory.ledger.close()

    async def run(self) -> None:
        due = anyio.current_time()
        while True:
            due = max(due + TICK_SECONDS, anyio.current_time() + TICK_SECONDS / 2)
            await anyio.sleep_until(due)
            self.tick()

    def admit(self, request: Request, pid: int) -> Tenant:
        """Gives a share to the process `pid` and its descendants; 0 is one that we can't see."""
        with tracer.start_as_current_span(
            "admit", attributes={"vgpud.tenant": request.name}
        ) as span:
            shares = self._with_room(lambda: self._choose(request))
            record = Record(
                id=secrets.token_hex(16),
                name=request.name,
                admitted_at=time.time(),
                holder=ProcessTree(procfs.boot_id(), pid, procfs.start_ticks(pid) or 0),
                shares=shares,
            )
            tenant = self._create(record, span.get_span_context())
            span.set_attributes(_attributes(record))
            log.info("admitted %s: %s", record.name, _describe(shares))
            self._act(self._decide()[1], time.monotonic_ns())
            return tenant

    def _with_room(self, choose: Callable[[], tuple[Share, ...]]) -> tuple[Share, ...]:
        try:
            return choose()
        except AdmissionError:
            # What is in the way may have ended since the last tick.
            for tenant in self._tenants.values():
                tenant.stir()
            self._release_ended()
            return choose()

    def resize(self, change: Change) -> tuple[Share, ...]:
        """All of the change is made, or none."""
        with tracer.start_as_current_span(
            "resize", attributes={"vgpud.tenant": change.name}
        ) as span:
            shares = self._with_room(lambda: self._choose_again(change))
            tenant = self._named(change.name)
            before = tenant.record
            _check_holdings(tenant, before, shares)
            self._change(tenant, msgspec.structs.replace(before, shares=shares))
            try:
                _check_holdings(tenant, before, shares)  # it may have allocated meanwhile
            except AdmissionError:
                self._change(tenant, before)
                raise
            span.set_attributes(_attributes(tenant.record))
            log.info("resized %s: %s", change.name, _describe(shares))
            self._act(self._decide()[1], time.monotonic_ns())
            return shares

    def _named(self, name: str) -> Tenant:
        by_name = {tenant.record.name: tenant for tenant in self._tenants.values()}
        if name not in by_name:
            raise AdmissionError(f"no tenant is named {quoted(name)}: `vgpud status` lists them")
        return by_name[name]

    def _choose_again(self, change: Change) -> tuple[Share, ...]:
        tenant = self._named(change.name)
        others = [
            s for each in self._tenants.values() if each is not tenant for s in each.record.shares
        ]
        rooms = [room_on(each.card, others) for each in self._monitor.latest.cards]
        return tuple(new for old in tenant.record.shares for new in place(change.of(old), rooms))

    def _change(self, tenant: Tenant, record: Record) -> None:
        try:
            self._records.save(record)
        except OSError as error:
            raise AdmissionError(f"{record.name}: can't write its record: {error}") from None
        tenant.take_on(record)

    def _choose(self, request: Request) -> tuple[Share, ...]:
        if any(tenant.record.name == request.name for tenant in self._tenants.values()):
            raise AdmissionError(f"a tenant named {request.name} exists: choose another name")
        if len(self._tenants) >= MOST_TENANTS:
            raise AdmissionError(f"the node has {MOST_TENANTS} tenants, which is the most")
        return place(request, [room for _, room in self._rooms()])

    def _create(self, record: Record, admission: trace.SpanContext) -> Tenant:
        try:
            self._records.save(record)
            return self._open(record, admission)
        except OSError as error:
            self._erase(record.id)
            raise AdmissionError(f"{record.name}: can't write its files: {error}") from None

    def _erase(self, tenant_id: str) -> None:
        self._directories.remove(tenant_id)
        try:
            self._records.delete(tenant_id)
        except OSError as error:
            log.error("can't delete a tenant's record; the next start will: %s", error)

    def environment_of(self, tenant: Tenant) -> Environment:
        return self._setup.driver | Environment(
            assign={
                DIRECTORY_VARIABLE: str(tenant.directory.path),
                "CUDA_VISIBLE_DEVICES": ",".join(share.uuid for share in tenant.record.shares),
            },
            prepend={"LD_PRELOAD": str(self._setup.shim)},
        )

    def _release_ended(self) -> None:
        for tenant in [each for each in self._tenants.values() if each.has_ended()]:
            parent = trace.NonRecordingSpan(tenant.admission or trace.INVALID_SPAN_CONTEXT)
            with tracer.start_as_current_span(
                "release", trace.set_span_in_context(parent), attributes=_attributes(tenant.record)
            ):
                del self._tenants[tenant.record.id]
                tenant.directory.ledger.close()
                self._erase(tenant.record.id)
                log.info("released %s", tenant.record.name)

    def tick(self) -> None:
        now_ns = time.monotonic_ns()
        self._observe(now_ns)
        self._control, terms = self._decide()
        self._act(terms, now_ns)
        self.ticked_at = time.monotonic()
        self._tick_seconds = self.ticked_at - now_ns / 1e9

    def _observe(self, now_ns: int) -> None:
        self._ticks += 1
        stirred = self._directories.stirred()
        for tenant_id, tenant in self._tenants.items():
            if tenant_id in stirred or self._ticks % SWEEP_TICKS == 0:
                tenant.stir()
        self._release_ended()

        utilization = self._utilization()
        listing = self._monitor.latest_with_processes
        process_bytes = {each.card.uuid: each.process_bytes or {} for each in listing.cards}
        for tenant in self._tenants.values():
            tenant.observe(now_ns, utilization)
            for index, share in enumerate(tenant.record.shares):
                tenant.correct_hidden(index, listing.began_ns, process_bytes.get(share.uuid, {}))
            if tenant.has_processes:
                self._monitor.hurry()

    def _utilization(self) -> dict[str, float | None]:
        if self._monitor.problem:
            return {}
        return {each.card.uuid: each.utilization for each in self._monitor.latest.cards}

    def _decide(self) -> tuple[dict[str, control.Memory], dict[str, dict[str, control.Terms]]]:
        """By card: what the controller is to remember, and each tenant's terms."""
        observed: dict[str, dict[str, control.Observed]] = defaultdict(dict)
        for tenant_id, tenant in self._tenants.items():
            for index, share in enumerate(tenant.record.shares):
                observed[share.uuid][tenant_id] = tenant.observed(index)
        cards = {each.card.uuid: each.card for each in self._monitor.latest.cards}
        utilization = self._utilization()
        memories, terms = {}, {}
        for uuid, tenants in observed.items():
            memories[uuid], terms[uuid] = control.decide(
                self._control.get(uuid, control.Memory()),
                cards.get(uuid) or Card(uuid, "missing", 1 << 62),
                tenants,
                utilization.get(uuid),
            )
        return memories, terms

    def _act(self, terms: dict[str, dict[str, control.Terms]], now_ns: int) -> None:
        for tenant_id, tenant in self._tenants.items():
            tenant.apply([terms[share.uuid][tenant_id] for share in tenant.record.shares], now_ns)
        problem = self._monitor.problem
        self.snapshot = Snapshot(
            version=__version__,
            simulated=self._setup.simulated,
            listen=self._setup.listen,
            tick_seconds=self._tick_seconds,
            sources=(SourceStatus("nvml", problem is None, problem),),
            cards=tuple(_card_status(*each, fresh=problem is None) for each in self._rooms()),
            tenants=tuple(tenant.status() for tenant in self._tenants.values()),
        )

    def _rooms(self) -> Iterator[tuple[CardSample, Room]]:
        shares = [share for each in self._tenants.values() for share in each.record.shares]
        for sample in self._monitor.latest.cards:
            yield sample, room_on(sample.card, shares, sample.fault)


def _card_status(sample: CardSample, room: Room, *, fresh: bool) -> CardStatus:
    utilization = sample.utilization if fresh else None
    return CardStatus(
        uuid=sample.card.uuid,
        name=sample.card.name,
        healthy=sample.fault is None,
        problem=sample.fault,
        memory_total_bytes=sample.card.memory_bytes,
        memory_used_bytes=sample.memory_used_bytes if fresh else None,
        memory_reserved_bytes=sample.card.memory_bytes - room.memory_bytes,
        cores_reserved=100 - room.cores,
        cores_used=None if utilization is None else round(100 * utilization, 1),
    )


def _check_holdings(tenant: Tenant, before: Record, shares: Sequence[Share]) -> None:
    for old, new, held in zip(before.shares, shares, tenant.memory_now(), strict=True):
        if new.memory_bytes < min(old.memory_bytes, held):
            raise AdmissionError(
                f"{before.name} holds {math.ceil(held / MIB)} MiB of {new.uuid}, more than "
                f"{format_size(new.memory_bytes)}: have it free some first"
            )


def _describe(shares: Sequence[Share]) -> str:
    return "; ".join(map(str, shares))


def _attributes(record: Record) -> dict[str, str | list[str] | list[int]]:
    return {
        "vgpud.tenant": record.name,
        "vgpud.gpu_uuid": [share.uuid for share in record.shares],
        "vgpud.memory_limit_bytes": [share.memory_bytes for share in record.shares],
        "vgpud.cores": [share.cores for share in record.shares],
        "vgpud.max_cores": [share.max_cores for share in record.shares],
    }
