"""Who holds what. One JSON file a tenant; with these alone the daemon can rebuild the rest."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from vgpud.core.share import Share
from vgpud.store.files import make_directory, write_atomically
from vgpud.store.layout import MAX_CARDS

log = logging.getLogger(__name__)


class ProcessTree(Struct, frozen=True, tag_field="kind", tag="process"):
    """The holder of a `vgpud run` tenant. The pid is 0 if the daemon can't see it."""

    boot_id: str
    pid: int
    start_ticks: int


class Record(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    id: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    name: str
    admitted_at: float
    holder: ProcessTree
    shares: Annotated[tuple[Share, ...], Meta(min_length=1, max_length=MAX_CARDS)]


class Records:
    def __init__(self, state_dir: Path) -> None:
        self._directory = make_directory(state_dir / "records", 0o700)

    def _path(self, tenant_id: str) -> Path:
        return self._directory / f"{tenant_id}.json"

    def save(self, record: Record) -> None:
        write_atomically(self._path(record.id), msgspec.json.encode(record), 0o600, durable=True)

    def delete(self, tenant_id: str) -> None:
        self._path(tenant_id).unlink(missing_ok=True)

    def load(self) -> list[Record]:
        """Oldest first. A record that can't be read is set aside, whole, and logged."""
        records = []
        for path in self._directory.glob("*.json"):
            try:
                records.append(msgspec.json.decode(path.read_bytes(), type=Record))
            except (ValueError, msgspec.DecodeError, OSError) as error:
                aside = path.replace(path.with_suffix(".damaged"))
                log.error("set aside the tenant record %s: %s", aside, error)
        return sorted(records, key=lambda record: record.admitted_at)
