"""The node as one tick saw it. Status and metrics read only this; it is also `status --json`."""

from __future__ import annotations

from msgspec import Struct

from vgpud.core.share import Priority


class SourceStatus(Struct, frozen=True):
    name: str
    up: bool
    problem: str | None = None


class ForeignProcess(Struct, frozen=True):
    pid: int
    name: str
    container: str | None
    cgroup: str
    memory_bytes: int | None
    cores_used: float


class CardStatus(Struct, frozen=True):
    uuid: str
    name: str
    healthy: bool
    problem: str | None
    memory_total_bytes: int
    memory_used_bytes: int | None
    memory_reserved_bytes: int
    cores_reserved: int
    cores_used: float | None
    memory_foreign_bytes: int = 0
    foreign_processes: tuple[ForeignProcess, ...] = ()
    excluded: bool = False
    kept_whole: bool = False
    numa_node: int | None = None


class TenantCardStatus(Struct, frozen=True):
    uuid: str
    memory_limit_bytes: int
    memory_used_bytes: int
    cores: int
    max_cores: int
    cores_allowed: float
    cores_used: float
    weight: float
    priority: Priority
    gpu_seconds: float
    throttled_seconds: float
    refused_allocations: int
    estimated_batches: int


class ContainerStatus(Struct, frozen=True):
    id: str
    name: str
    runtime: str | None
    """None if only its cgroup tells of it."""
    pids: tuple[int, ...]


class TenantStatus(Struct, frozen=True):
    id: str
    name: str
    enforced: bool
    problem: str | None
    pids: tuple[int, ...]
    cards: tuple[TenantCardStatus, ...]
    kind: str = "process"
    containers: tuple[ContainerStatus, ...] = ()
    stopped_processes: int = 0
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None


class Waiting(Struct, frozen=True):
    """A pod that the kubelet has taken, and that has no share yet."""

    name: str
    reason: str


class Snapshot(Struct, frozen=True):
    version: str
    simulated: bool
    listen: str
    tick_seconds: float
    sources: tuple[SourceStatus, ...]
    cards: tuple[CardStatus, ...]
    tenants: tuple[TenantStatus, ...]
    observe_only: bool = False
    waiting: tuple[Waiting, ...] = ()
