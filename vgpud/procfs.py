"""What the kernel says of processes."""

from __future__ import annotations

import ctypes
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

PROC = Path("/proc")
_PR_SET_PDEATHSIG = 1


def start_ticks(pid: int) -> int | None:
    """When a running process began, which tells it from a later one with its pid."""
    try:
        stat = (PROC / str(pid) / "stat").read_bytes()
    except OSError:
        return None
    # The name before these fields may hold anything, brackets included.
    fields = stat.rpartition(b")")[2].split()
    state, threads, ticks = fields[0], int(fields[17]), int(fields[19])
    # A process whose first thread has ended shows as a zombie while the others run on.
    return None if state in b"ZX" and threads <= 1 else ticks


def process_of_thread(thread_id: int) -> int:
    with suppress(OSError):
        for line in (PROC / str(thread_id) / "status").read_bytes().splitlines():
            if line.startswith(b"Tgid:"):
                return int(line.split()[1])
    return thread_id


@cache
def own_pid_namespace() -> int:
    return (PROC / "self/ns/pid").stat().st_ino


@cache
def boot_id() -> str:
    try:
        return (PROC / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def end_with_parent(signal_number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)
