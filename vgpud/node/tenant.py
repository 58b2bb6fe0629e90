"""One tenant while the daemon runs: its files, and what the last readings of them said."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from opentelemetry.trace import SpanContext

from vgpud import procfs
from vgpud.core.attribution import Activity, blend
from vgpud.core.audit import Evidence
from vgpud.core.control import Observed, Terms
from vgpud.core.hidden import hidden_bytes
from vgpud.core.manners import Manners
from vgpud.core.pods import OptOut
from vgpud.core.processes import Identity
from vgpud.core.snapshot import ContainerStatus, TenantCardStatus, TenantStatus
from vgpud.gpu.messages import ProcessSample, Sample
from vgpud.node.lifetime import Lifetime
from vgpud.store.directories import TenantDirectory
from vgpud.store.ledger import LedgerDamagedError, Process, Reading, Times, Totals
from vgpud.store.records import ProcessTree, Record

log = logging.getLogger(__name__)

# The kernel reports a closed file just before it drops the file's locks, so look a few times.
LOOKS_AFTER_EVENT = 3
USE_SMOOTHING_SECONDS = 1.0
# A new daemon's running means begin at nothing. Until they have settled, the figures that the last
# one left in the policy are the better ones, for as long as the shims still follow those.
WARM_UP_NS = 10**9
FIT_WARM_UP_NS = 4 * 10**9
INHERITED_FOR_NS = 60 * 10**9
# A long batch is reported all at once, but no honest one takes a minute.
LONGEST_REPORT_NS = 60 * 10**9


@dataclass
class _Tracked:
    process: Process
    host_pid: int | None
    unchanged_since_ns: list[int]
    """For each card, since when the process has neither allocated nor freed."""
    activities: Sequence[Activity] = ()

    @property
    def key(self) -> Hashable:
        return self.process.slot, self.process.generation


@dataclass
class _Card:
    totals: Totals = field(default_factory=Totals)
    rate: float = 0.0
    use: float = 0.0
    outside_bytes: int = 0
    """Held by its processes that have no shim."""


class Tenant:
    def __init__(
        self, record: Record, directory: TenantDirectory, admission: SpanContext | None = None
    ) -> None:
        self.record = record
        self.directory = directory
        self.admission = admission
        self._cards = [_Card() for _ in record.shares]
        self._processes: dict[int, _Tracked] = {}
        self._read_at_ns: int | None = None
        self._ledger_problem: str | None = None
        self._finding: str | None = None
        self._metered = True
        self._looks_left = LOOKS_AFTER_EVENT
        self._lifetime = Lifetime(record, directory)
        self.containers: tuple[ContainerStatus, ...] = ()
        self.other_pids: Collection[int] = ()
        """Those that a runtime or NVML tells of."""
        self.excess_bytes: dict[str, int] = {}
        """By card, what NVML shows it to hold beyond its share."""
        self.stopped_processes = 0
        self.pod_has_ended = False
        now_ns, beat_ns = time.monotonic_ns(), directory.policy.heartbeat_ns
        self._inherited_at_ns = now_ns if beat_ns and now_ns - beat_ns < INHERITED_FOR_NS else None

    @property
    def has_processes(self) -> bool:
        return bool(self._processes)

    @property
    def is_for_containers(self) -> bool:
        return not isinstance(self.record.holder, ProcessTree)

    @property
    def problem(self) -> str | None:
        """Why its limits are known not to hold."""
        if self.record.opt_out is OptOut.ALL:
            return "it has opted out, with CUDA_DISABLE_CONTROL"
        return self._ledger_problem or self._finding

    @property
    def pids(self) -> set[int]:
        own = (each.host_pid for each in self._processes.values())
        return {pid for pid in (self._lifetime.holder_pid, *own, *self.other_pids) if pid}

    @property
    def slot_keys(self) -> list[Hashable]:
        return [each.key for each in self._processes.values()]

    @property
    def nameless_slots(self) -> int:
        return sum(each.host_pid is None for each in self._processes.values())

    def name_slots(self, candidates: Sequence[Identity]) -> None:
        """Pairs the ledger's processes, which know only their own pids, with the host's."""
        taken = {each.host_pid for each in self._processes.values()}
        for tracked in self._processes.values():
            slot = tracked.process
            for each in () if tracked.host_pid else candidates:
                wrote = each.is_who_wrote(slot.pid, slot.pid_namespace, slot.start_ticks)
                if wrote and each.pid not in taken:
                    tracked.host_pid = each.pid
                    taken.add(each.pid)
                    break

    def _indexes(self, uuid: str) -> list[int]:
        return [index for index, share in enumerate(self.record.shares) if share.uuid == uuid]

    def counted_bytes(self, host_pid: int, uuid: str) -> int | None:
        """What a process's calls have asked of a card; None if it has no slot."""
        for each in self._processes.values():
            if each.host_pid == host_pid:
                return sum(each.process.holdings[card].held_bytes for card in self._indexes(uuid))
        return None

    def holdings_on(self, uuid: str) -> list[int]:
        """The memory of each process that has any there."""
        processes = [each.process for each in self._processes.values()]
        held = (self._memory([each], card) for card in self._indexes(uuid) for each in processes)
        return list(filter(None, held))

    def use_of(self, uuid: str) -> float:
        return sum(self._cards[card].use for card in self._indexes(uuid))

    def take_audit(self, evidence: Sequence[Evidence], finding: str | None) -> None:
        outside = {each.uuid: sum(one.memory_bytes for one in each.bare) for each in evidence}
        for share, card in zip(self.record.shares, self._cards, strict=True):
            card.outside_bytes = outside.get(share.uuid, 0)
        self.excess_bytes = {
            each.uuid: max(0, each.held_bytes - each.memory_limit_bytes) for each in evidence
        }
        self._set_problems(self._ledger_problem, finding)

    def _set_problems(self, of_ledger: str | None, finding: str | None) -> None:
        before, self._ledger_problem, self._finding = self.problem, of_ledger, finding
        if self.problem and not before:
            log.error("%s is not enforced: %s", self.record.name, self.problem)
        elif before and not self.problem:
            log.info("%s is enforced again", self.record.name)

    def stir(self) -> None:
        """One of its processes may have ended."""
        self._looks_left = LOOKS_AFTER_EVENT

    def has_ended(self) -> bool:
        if self.pod_has_ended:
            return not self.containers and not self.directory.is_in_use()
        return self._lifetime.is_over(stirred=self._looks_left > 0)

    def observe(self, now_ns: int, utilization: Mapping[str, float | None]) -> None:
        if self._looks_left:
            self._looks_left -= 1
            self.directory.ledger.doubt_owners()
            if self._ledger_problem and self.is_for_containers:
                with suppress(OSError):
                    self.directory.ledger.mend([card.totals for card in self._cards])
        reading = self._read(now_ns)
        elapsed_ns = now_ns - (self._read_at_ns or now_ns)
        self._read_at_ns = now_ns
        self._processes = {
            process.slot: self._track(process, now_ns, elapsed_ns) for process in reading.processes
        }
        for index, (card, totals) in enumerate(zip(self._cards, reading.totals, strict=True)):
            if elapsed_ns:
                used_ns: float = _growth(card.totals.charged_ns, totals.charged_ns)
                if not self._metered and self._processes:  # all that runs on its card is its own
                    used_ns = elapsed_ns * (utilization.get(self.record.shares[index].uuid) or 0)
                    self.directory.policy.add_unmetered(index, round(used_ns))
                gain = -math.expm1(-elapsed_ns / 1e9 / USE_SMOOTHING_SECONDS)
                card.use = blend(card.use, used_ns / elapsed_ns, gain)
            card.totals = totals

    def _read(self, now_ns: int) -> Reading:
        problem = None
        try:
            reading = self.directory.ledger.read(now_ns)
            if reading.unknown_entry_points:
                problem = "it uses CUDA calls that are newer than its shim; upgrade vgpud"
        except (LedgerDamagedError, OSError) as error:
            reading = Reading(tuple(card.totals for card in self._cards))
            problem = f"its ledger is damaged ({error}); start the program again"
        self._set_problems(problem, self._finding)
        return reading

    def _track(self, process: Process, now_ns: int, elapsed_ns: int) -> _Tracked:
        tracked = self._processes.get(process.slot)
        if tracked is None or tracked.process.generation != process.generation:
            tracked = _Tracked(process, _host_pid(process), [now_ns] * len(self._cards))
        before, tracked.process = tracked.process, process
        tracked.activities = [
            _activity(old, new, elapsed_ns)
            for old, new in zip(before.times, process.times, strict=True)
        ]
        for card, holding in enumerate(process.holdings):
            if holding != before.holdings[card] or not holding.settled:
                # Read after the ledger was: an NVML sample that began since has seen the change.
                tracked.unchanged_since_ns[card] = time.monotonic_ns()
        return tracked

    def observed(self, card: int) -> Observed:
        processes = {each.key: each.activities[card] for each in self._processes.values()}
        return Observed(self.record.shares[card], processes)

    def correct_hidden(self, listing: Sample) -> None:
        for sample in listing.cards:
            for card in self._indexes(sample.card.uuid):
                self._correct_hidden(card, listing.began_ns, sample.processes or {})

    def _correct_hidden(
        self, card: int, began_ns: int, listed: Mapping[int, ProcessSample]
    ) -> None:
        """NVML's figure and the ledger's can be compared only if nothing moved between them."""
        for tracked in self._processes.values():
            holding = tracked.process.holdings[card]
            sample = listed.get(tracked.host_pid) if tracked.host_pid else None
            seen = sample.memory_bytes if sample else None
            if seen and tracked.unchanged_since_ns[card] < began_ns:
                count = hidden_bytes(
                    seen,
                    holding.held_bytes,
                    holding.managed_bytes,
                    self._hidden(tracked.process, card),
                )
                policy = self.directory.policy
                policy.set_hidden(card, tracked.process.slot, holding.hidden_epoch, count)

    def _hidden(self, process: Process, card: int) -> int:
        holding = process.holdings[card]
        corrected = self.directory.policy.hidden(card, process.slot, holding.hidden_epoch)
        return holding.hidden_bytes if corrected is None else corrected

    def apply(self, terms: Sequence[Terms], now_ns: int) -> None:
        policy = self.directory.policy
        age_ns = now_ns - self._inherited_at_ns if self._inherited_at_ns else FIT_WARM_UP_NS
        if self.record.opt_out is not OptOut.NONE:
            terms = [each._replace(rate=1.0, manners=Manners.NONE) for each in terms]
        for card, each in enumerate(terms):
            self._cards[card].rate = each.rate
            if age_ns >= FIT_WARM_UP_NS:
                policy.set_fit(card, each.fit)
            if age_ns >= WARM_UP_NS:
                policy.set_rate(card, each.rate, each.manners)
                for slot, tracked in self._processes.items():
                    policy.set_own(card, slot, each.own[tracked.key])
        self._metered = any(each.metered for each in terms)
        policy.beat(now_ns, self._metered)

    def take_on(self, record: Record) -> None:
        self.record = record
        self.directory.policy.set_limits(record.limits)

    def memory_now(self) -> list[int]:
        """On each card, by a reading made for the purpose."""
        self.directory.ledger.doubt_owners()
        processes = self._read(time.monotonic_ns()).processes
        return [self._memory(processes, card) for card in range(len(self._cards))]

    def _memory(self, processes: Iterable[Process], card: int) -> int:
        return sum(each.holdings[card].held_bytes + self._hidden(each, card) for each in processes)

    def status(self) -> TenantStatus:
        member = self.record.member
        return TenantStatus(
            id=self.record.id,
            name=self.record.name,
            enforced=self.problem is None,
            problem=self.problem,
            pids=tuple(sorted(self.pids)),
            cards=tuple(map(self._card_status, range(len(self._cards)))),
            kind=self.record.kind,
            containers=self.containers,
            stopped_processes=self.stopped_processes,
            namespace=member.namespace if member else None,
            pod=member.pod if member else None,
            container=member.container if member else None,
        )

    def _card_status(self, index: int) -> TenantCardStatus:
        share, card = self.record.shares[index], self._cards[index]
        return TenantCardStatus(
            uuid=share.uuid,
            memory_limit_bytes=share.memory_bytes,
            memory_used_bytes=sum(self.holdings_on(share.uuid)) + card.outside_bytes,
            cores=share.cores,
            max_cores=share.max_cores,
            cores_allowed=round(100 * card.rate, 1),
            cores_used=round(100 * min(card.use, 1), 1),
            weight=share.weight,
            priority=share.priority,
            gpu_seconds=(card.totals.charged_ns + self.directory.policy.unmetered_ns(index)) / 1e9,
            throttled_seconds=card.totals.throttled_ns / 1e9,
            refused_allocations=card.totals.refused_allocations,
            estimated_batches=card.totals.estimated_batches,
        )


def _growth(old: int, new: int) -> int:
    return new - old if 0 <= new - old <= LONGEST_REPORT_NS else 0


def _activity(old: Times, new: Times, elapsed_ns: int) -> Activity:
    if not elapsed_ns:
        return Activity()
    return Activity(*(_growth(a, b) / elapsed_ns for a, b in zip(old, new, strict=True)))


def _host_pid(process: Process) -> int | None:
    ours = process.pid_namespace == procfs.own_pid_namespace()
    return process.pid if ours and procfs.start_ticks(process.pid) == process.start_ticks else None
