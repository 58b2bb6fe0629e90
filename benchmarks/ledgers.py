"""Stands in for a tenant's processes: it holds their slots and moves their counters."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import random
import struct
from contextlib import ExitStack
from pathlib import Path

from vgpud import procfs
from vgpud.core.units import MIB
from vgpud.store import layout


class Ledger:
    def __init__(self, directory: Path, processes: int, stack: ExitStack) -> None:
        file = stack.enter_context((directory / "ledger").open("r+b"))
        memory = mmap.mmap(file.fileno(), layout.LEDGER_BYTES)
        self._head = layout.Ledger.from_buffer(memory)
        slots = (layout.LedgerSlot * processes).from_buffer(memory, ctypes.sizeof(layout.Ledger))
        lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, processes, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
        for slot in slots:
            slot.generation, slot.pid = 1, os.getpid()
            slot.pid_namespace = procfs.own_pid_namespace()
            slot.start_ticks, slot.cards[0].held_bytes = procfs.start_ticks(os.getpid()), 16 * MIB
        self._usages = [slot.cards[0] for slot in slots]
        self._head.slot_span = processes

    def work(self, chance: random.Random) -> None:
        for usage in self._usages:
            usage.busy_ns += chance.randrange(10_000_000, 50_000_000)
            usage.slept_ns += chance.randrange(30_000_000)
        self._head.cards[0].charged_ns += chance.randrange(8_000_000)
