"""The file that a tenant's shims write. It is untrusted, so it is read, never mapped."""

from __future__ import annotations

import os
from collections.abc import Sequence
from ctypes import sizeof
from pathlib import Path
from typing import NamedTuple

from vgpud.store import layout, locks
from vgpud.store.files import write_atomically

_HEADER = layout.FileHeader(layout.LEDGER_MAGIC, layout.LAYOUT_VERSION, layout.LEDGER_BYTES)
_HEAD_BYTES = sizeof(layout.Ledger)
_SLOT_BYTES = sizeof(layout.LedgerSlot)
# These take their storage at once, so that a full disk keeps no tenant from starting processes.
_BACKED_SLOTS = 32
_MOST_BYTES = 1 << 50
_LARGEST_PID = 1 << 22


class LedgerDamagedError(Exception):
    pass


class Times(NamedTuple):
    """Running totals, in the order of `Activity`."""

    busy_ns: int
    clean_ns: int
    slept_ns: int
    waited_ns: int


class Holding(NamedTuple):
    """Two equal readings with `settled` set mean that nothing was allocated or freed between."""

    held_bytes: int
    managed_bytes: int
    hidden_epoch: int
    hidden_bytes: int
    changes: int
    settled: bool
    spilled_bytes: int


class Process(NamedTuple):
    slot: int
    generation: int
    pid: int
    pid_namespace: int
    start_ticks: int
    holdings: tuple[Holding, ...]
    times: tuple[Times, ...]


class Totals(NamedTuple):
    """A tenant's counters for one card, named as the ledger's fields."""

    charged_ns: int = 0
    throttled_ns: int = 0
    refused_allocations: int = 0
    estimated_batches: int = 0
    last_refused_bytes: int = 0
    card_full_refusals: int = 0
    last_was_card_full: int = 0


class Reading(NamedTuple):
    totals: tuple[Totals, ...]
    processes: tuple[Process, ...] = ()
    """Those that are alive."""
    unknown_entry_points: int = 0


class LedgerFile:
    def __init__(self, path: Path, card_count: int) -> None:
        if not path.is_file():
            # Any user in a container writes it. On the host, only who knows the tenant's id can.
            start = bytes(layout.Ledger(header=_HEADER)) + bytes(_BACKED_SLOTS * _SLOT_BYTES)
            write_atomically(path, start, 0o666, length=layout.LEDGER_BYTES)
        self._path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        self._card_count = card_count
        self._owners: dict[int, tuple[int, bool]] = {}

    def close(self) -> None:
        os.close(self._fd)

    def is_held(self) -> bool:
        return locks.is_held(self._fd, 0, layout.MAX_SLOTS)

    def mend(self, totals: Sequence[Totals]) -> None:
        """Starts it afresh from these counters, unless a process is using it.

        In place, since containers have this very file mounted.
        """
        head = layout.Ledger(header=_HEADER)
        for card, kept in zip(head.cards, totals, strict=False):
            for name, value in kept._asdict().items():
                setattr(card, name, value)
        if self.is_held():  # to open it for writing would stir its tenant again
            return
        with self._path.open("r+b", buffering=0) as file:
            if locks.take_all(file.fileno()):
                file.truncate(layout.LEDGER_BYTES)
                file.write(bytes(head).ljust(layout.LEDGER_BYTES, b"\0"))

    def doubt_owners(self) -> None:
        """Has the next reading ask the kernel again which slots are held."""
        self._owners.clear()

    def read(self, now_ns: int) -> Reading:
        if os.fstat(self._fd).st_size < layout.LEDGER_BYTES:
            raise LedgerDamagedError("it is cut short")
        head = layout.Ledger.from_buffer_copy(self._read(0, _HEAD_BYTES))
        if bytes(head.header) != bytes(_HEADER):
            raise LedgerDamagedError("its header is wrong")
        if head.slot_span > layout.MAX_SLOTS:
            raise LedgerDamagedError(f"it claims {head.slot_span} processes")
        content = self._read(_HEAD_BYTES, head.slot_span * _SLOT_BYTES)
        slots = (layout.LedgerSlot * head.slot_span).from_buffer_copy(content)
        return Reading(
            tuple(
                Totals(*(getattr(card, name) for name in Totals._fields))
                for card in head.cards[: self._card_count]
            ),
            tuple(
                self._process(index, slot, now_ns)
                for index, slot in enumerate(slots)
                if self._is_alive(index, slot.generation)
            ),
            head.unknown_entry_points,
        )

    def _read(self, offset: int, count: int) -> bytes:
        content = os.pread(self._fd, count, offset) if count else b""
        if len(content) < count:
            raise LedgerDamagedError("it is cut short")
        return content

    def _is_alive(self, index: int, generation: int) -> bool:
        known = self._owners.get(index)
        if known is None or known[0] != generation:
            known = self._owners[index] = generation, locks.is_held(self._fd, index)
        return known[1]

    def _process(self, index: int, slot: layout.LedgerSlot, now_ns: int) -> Process:
        cards = slot.cards[: self._card_count]
        holdings = tuple(_holding(card) for card in cards)
        if slot.pid > _LARGEST_PID or any(
            max(each.held_bytes, each.managed_bytes, each.spilled_bytes) > _MOST_BYTES
            for each in holdings
        ):
            raise LedgerDamagedError(f"slot {index} holds impossible figures")
        times = tuple(_times(card, now_ns) for card in cards)
        return Process(
            index, slot.generation, slot.pid, slot.pid_namespace, slot.start_ticks, holdings, times
        )


def _holding(usage: layout.LedgerUsage) -> Holding:
    epoch, hidden = layout.split_hidden(usage.hidden)
    settled = usage.changes_begun == usage.changes_ended
    return Holding(
        usage.held_bytes,
        usage.managed_bytes,
        epoch,
        hidden,
        usage.changes_begun,
        settled,
        usage.spilled_bytes,
    )


def _times(usage: layout.LedgerUsage, now_ns: int) -> Times:
    waited_ns, waiting = divmod(usage.waited, 2)
    return Times(usage.busy_ns, usage.clean_ns, usage.slept_ns, waited_ns + waiting * now_ns)
