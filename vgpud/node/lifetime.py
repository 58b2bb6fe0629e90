"""When a tenant has ended, which depends on what holds it."""

from __future__ import annotations

import time

from vgpud import procfs
from vgpud.store.directories import TenantDirectory
from vgpud.store.records import ProcessTree, Record

# For a holder whose pid we can't see to take up its lease.
GRACE_SECONDS = 10.0
# In case the kernel's word of the end came too early, or never.
RECHECK_SECONDS = 5.0


class Lifetime:
    def __init__(self, record: Record, directory: TenantDirectory) -> None:
        self._record = record
        self._directory = directory
        self._in_use = False
        self._recheck_at = 0.0
        self.holder_pid = (
            record.holder.pid or None if isinstance(record.holder, ProcessTree) else None
        )

    def is_over(self, *, stirred: bool) -> bool:
        holder = self._record.holder
        if not isinstance(holder, ProcessTree):
            return False
        if stirred or not self._in_use or time.monotonic() > self._recheck_at:
            self._recheck_at = time.monotonic() + RECHECK_SECONDS
            self._in_use = self._directory.is_in_use()
            same_boot = holder.boot_id == procfs.boot_id()
            alive = same_boot and procfs.start_ticks(holder.pid) == holder.start_ticks
            self.holder_pid = holder.pid if alive else None
        if self._in_use or self.holder_pid:
            return False
        return bool(holder.pid) or not 0 <= time.time() - self._record.admitted_at < GRACE_SECONDS
