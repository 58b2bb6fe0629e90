"""The tick: observe, decide, act, and leave a snapshot for whatever reports."""

from __future__ import annotations

import copy
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import anyio
from opentelemetry.trace import StatusCode

from vgpud import __version__, procfs, spans
from vgpud.config import Config
from vgpud.core.snapshot import Counts, Snapshot, SourceStatus, Waiting
from vgpud.core.units import printable
from vgpud.gpu.messages import CardSample
from vgpud.gpu.monitor import Monitor
from vgpud.node import report
from vgpud.node.admission import Admission
from vgpud.node.auditor import Auditor
from vgpud.node.census import Census
from vgpud.node.pods import PodAdmission
from vgpud.node.registry import Registry, Storage
from vgpud.node.steering import Steering
from vgpud.runtimes.watcher import Runtimes
from vgpud.store.hami import HamiWatcher

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
SLOW_TICK_SECONDS = 0.1
# Slow and failing ticks are counted, and one in so long is logged and traced.
TROUBLE_SECONDS = 10.0
CENSUS_TICKS = 2
RESTING_TICKS = 5
# Spilled memory can be neither swapped nor reclaimed.
MOST_PINNED = 0.75
# In case the kernel's word of a death came too early, or never.
SWEEP_TICKS = 50


@dataclass(frozen=True)
class Senses:
    """Each runs a task of its own and holds what it last learnt, so the tick never waits."""

    monitor: Monitor
    runtimes: Runtimes
    hami: HamiWatcher


class Node:
    def __init__(self, config: Config, storage: Storage, senses: Senses, listen: str) -> None:
        self.config = config
        self.name = config.node_name or socket.gethostname().lower()
        self._listen = listen
        self._counts = Counts()
        self._senses = senses
        self._directories = storage.directories
        self.registry = Registry(storage)
        self._census = Census(self.registry, senses.runtimes, senses.hami)
        self._auditor = Auditor(self.registry, self._census)
        self._steering = Steering(self.registry, senses.monitor)
        self.admission = Admission(
            self.registry, senses.monitor, self._census, self._act, config, self._counts
        )
        self.pods = PodAdmission(self.registry, self.admission)
        self.other_sources: dict[str, SourceStatus] = {}
        self.waiting: tuple[Waiting, ...] = ()
        self._logged_down: set[str] = set()
        self._reported = anyio.Event()
        self._listed_at_ns = 0
        self._tick_seconds = 0.0
        self._ticks = self._census_at = 0
        self._stirred: set[str] = set()
        self._trouble_told_at = -TROUBLE_SECONDS
        self.ticked_at = 0.0
        self.snapshot: Snapshot
        self.tick()

    def reconfigure(self, config: Config) -> None:
        self.config = self.admission.config = config
        self._senses.monitor.health.rules = config.card_rules

    def note(self, source: str, problem: str | None, *, quietly: bool = False) -> None:
        """For a front door to say how one of its peers is. An outage is logged once."""
        problem = problem and printable(problem)
        if not problem:
            self._logged_down.discard(source)
        elif not quietly and source not in self._logged_down:
            self._logged_down.add(source)
            log.warning("%s: %s", source, problem)
        self.other_sources[source] = SourceStatus(source, not problem, problem)

    def samples(self) -> Sequence[CardSample]:
        return self._senses.monitor.latest.cards

    async def next_snapshot(self) -> Snapshot:
        await self._reported.wait()
        return self.snapshot

    def close(self) -> None:
        self.registry.close()

    async def run(self, after_tick: Callable[[float], None]) -> None:
        due = anyio.current_time()
        while True:
            due = max(due + TICK_SECONDS, anyio.current_time() + TICK_SECONDS / 2)
            await anyio.sleep_until(due)
            began, began_ns = time.monotonic(), time.time_ns()
            try:
                self._ticks += 1
                if self._is_at_rest():
                    self.ticked_at = began
                else:
                    self.tick()
            except Exception as error:  # the watchdog goes unfed, so one that lasts ends us
                self._counts.failed_ticks += 1
                self._tell_of_trouble("a tick failed", began_ns, error)
                continue
            after_tick(self.ticked_at)
            if (took := self.ticked_at - began) > SLOW_TICK_SECONDS:
                self._counts.slow_ticks += 1
                self._tell_of_trouble(f"a tick took {took:.3f} s", began_ns)

    def _is_at_rest(self) -> bool:
        """While no tenant is on a GPU, most ticks only make sure of that."""
        self._stirred |= self._directories.stirred()
        if self._stirred or self._ticks % RESTING_TICKS == 0:
            return False
        faults = [each.fault for each in self.samples()]
        is_news = faults != [each.problem for each in self.snapshot.cards]
        return not is_news and all(tenant.is_dormant() for tenant in self.registry)

    def _tell_of_trouble(self, what: str, began_ns: int, error: Exception | None = None) -> None:
        if time.monotonic() - self._trouble_told_at < TROUBLE_SECONDS:
            return
        self._trouble_told_at = time.monotonic()
        with spans.under(
            None, "tick", {"vgpud.tenants": len(self.registry.tenants)}, began_ns
        ) as span:
            if error:
                span.record_exception(error)
                span.set_status(StatusCode.ERROR, str(error))
            log.log(logging.ERROR if error else logging.WARNING, "%s", what, exc_info=error)

    def tick(self) -> None:
        now_ns = time.monotonic_ns()
        self._observe(now_ns)
        self._steering.steer(now_ns, is_tick=True)
        self._report()
        self.ticked_at = time.monotonic()
        self._tick_seconds = self.ticked_at - now_ns / 1e9
        self._counts.ticks += 1
        self._counts.tick_seconds += self._tick_seconds

    def _act(self) -> None:
        self._steering.steer(time.monotonic_ns(), is_tick=False)
        self._report()

    def _observe(self, now_ns: int) -> None:
        monitor, sweeping = self._senses.monitor, self._ticks % SWEEP_TICKS == 0
        stirred, self._stirred = self._stirred | self._directories.stirred(), set()
        for tenant_id, tenant in self.registry.tenants.items():
            if sweeping or tenant_id in stirred:
                tenant.stir()
        self.admission.release_ended()
        if sweeping:
            self.registry.sweep()

        utilization = monitor.utilization()
        for tenant in self.registry:
            tenant.observe(now_ns, utilization)
            if tenant.processes:
                monitor.hurry()

        listing = monitor.latest_with_processes
        if listing.began_ns != self._listed_at_ns:
            self._listed_at_ns = listing.began_ns
            self._census.take_listing(listing)
            self._auditor.examine(listing, stop_offenders=self.config.stop_offenders)
            for tenant in self.registry:
                tenant.correct_hidden(listing)
        elif self._ticks - self._census_at >= CENSUS_TICKS:
            self._census_at = self._ticks
            self._census.update()

    def _report(self) -> None:
        monitor, foreign = self._senses.monitor, self._census.foreign_processes()
        self.snapshot = Snapshot(
            version=__version__,
            simulated=self.config.simulate,
            listen=self._listen,
            tick_seconds=self._tick_seconds,
            sources=tuple(self._sources()),
            cards=tuple(
                report.card_status(
                    sample,
                    room,
                    foreign.get(sample.card.uuid, ()),
                    monitor.health.xid_counts[sample.card.uuid],
                    fresh=not monitor.problem,
                )
                for sample, room in zip(monitor.latest.cards, self.admission.rooms(), strict=True)
            ),
            tenants=(
                *(
                    report.tenant_status(tenant)
                    for tenant in self.registry
                    if tenant.record.is_confirmed
                ),
                *map(report.hami_status, self._senses.hami.containers),
            ),
            observe_only=self.config.observe_only,
            waiting=self.waiting,
            node=self.name,
            spill_budget_bytes=self.admission.spill_budget_bytes,
            spill_reserved_bytes=self.admission.spill_promised(),
            counts=copy.copy(self._counts),
        )
        self._reported.set()
        self._reported = anyio.Event()

    def _sources(self) -> Iterator[SourceStatus]:
        monitor, hami = self._senses.monitor, self._senses.hami
        yield SourceStatus("nvml", not monitor.problem, monitor.problem)
        skipped = "; ".join(monitor.latest.skipped) or None
        yield SourceStatus("cards", not skipped, skipped)
        yield self.registry.source
        yield from self.other_sources.values()
        yield self._census.source
        if self.config.runtimes != () or any(each.is_for_containers for each in self.registry):
            yield from self._senses.runtimes.sources()
        if budget := self.admission.spill_budget_bytes:
            sound = budget <= procfs.host_memory_bytes() * MOST_PINNED
            problem = f"spill_budget is over {MOST_PINNED:.0%} of the host's memory; lower it"
            yield SourceStatus("host-memory", sound, None if sound else problem)
        if hami.present:
            yield SourceStatus("hami", not hami.problem, hami.problem)
