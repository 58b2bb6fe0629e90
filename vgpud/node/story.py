"""A tenant's life as one trace. Its record keeps the root, so a restart does not break it."""

from __future__ import annotations

from contextlib import AbstractContextManager

from opentelemetry.trace import Span

from vgpud import spans
from vgpud.store.records import Record


def attributes(record: Record) -> dict[str, str | list[str] | list[int]]:
    found: dict[str, str | list[str] | list[int]] = {
        "vgpud.tenant": record.name,
        "vgpud.gpu_uuid": [share.uuid for share in record.shares],
        "vgpud.memory_limit_bytes": [share.limit_bytes for share in record.shares],
        "vgpud.cores": [share.cores for share in record.shares],
        "vgpud.max_cores": [share.max_cores for share in record.shares],
    }
    if member := record.member:
        found["k8s.namespace.name"], found["k8s.pod.name"] = member.namespace, member.pod
        found["k8s.container.name"] = member.container
    return found


def chapter(record: Record, name: str, began_ns: int | None = None) -> AbstractContextManager[Span]:
    return spans.under(record.trace, name, {"vgpud.tenant": record.name}, began_ns)
