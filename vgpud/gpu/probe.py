"""The child process. It answers each `Ask` on stdin with a `Sample` on stdout."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pynvml

from vgpud import procfs
from vgpud.core.share import Card, is_uuid
from vgpud.gpu.messages import Ask, CardSample, Failure, ProcessSample, Sample
from vgpud.gpu.processes import memory_by_pid


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """None where this driver or this card does not offer the call."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _describe(handle: object) -> Card:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    if not is_uuid(uuid):
        raise ValueError(f"its UUID {uuid!r} has an unknown form")
    total = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    parts = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    usable = total - (parts.reserved if parts else 0)
    if usable <= 0:
        raise ValueError("it reports no memory")
    return Card(uuid, _optional(pynvml.nvmlDeviceGetName, handle) or "unknown", usable)


class _Device:
    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._card = _describe(handle)
        self._free_when_empty: int | None = None
        self._sampled_until_us = time.time_ns() // 1000

    def sample(self, ask: Ask) -> CardSample:
        try:
            free = pynvml.nvmlDeviceGetMemoryInfo(self._handle).free
        except pynvml.NVMLError as error:
            return CardSample(self._card, fault=str(error))
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        return CardSample(
            self._card,
            utilization=None if rates is None else min(rates.gpu, 100) / 100,
            memory_used_bytes=max(0, self._card.memory_bytes - free),
            processes=self._processes(free) if ask.processes else None,
        )

    def _processes(self, free: int) -> dict[int, ProcessSample] | None:
        if free == self._free_when_empty:
            return {}
        if (memory := memory_by_pid(self._handle)) is None:
            return None
        if not memory:
            self._free_when_empty = max(free, self._free_when_empty or 0)
        busy = self._utilization() if memory else {}
        return {pid: ProcessSample(count, busy.get(pid, 0.0)) for pid, count in memory.items()}

    def _utilization(self) -> dict[int, float]:
        since_us, self._sampled_until_us = self._sampled_until_us, time.time_ns() // 1000
        samples = _optional(pynvml.nvmlDeviceGetProcessUtilization, self._handle, since_us)
        return {
            procfs.process_of_thread(each.pid): min(each.smUtil, 100) / 100
            for each in samples or ()
        }


class Probe:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._count: int = pynvml.nvmlDeviceGetCount()
        self._cards: dict[int, _Device] = {}

    def sample(self, ask: Ask) -> Sample:
        began_ns = time.monotonic_ns()
        cards, skipped = [], []
        for index in range(self._count):
            try:
                if index not in self._cards:
                    self._cards[index] = _Device(pynvml.nvmlDeviceGetHandleByIndex(index))
            except (pynvml.NVMLError, ValueError) as error:
                skipped.append(f"GPU {index} is not offered: {error}")
            else:
                cards.append(self._cards[index].sample(ask))
        return Sample(began_ns, tuple(cards), tuple(skipped))


def _say(message: Sample | Failure) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    procfs.end_with_parent()
    try:
        probe = Probe()
    except pynvml.NVMLError as error:
        _say(Failure(str(error)))
        return
    for line in sys.stdin.buffer:
        _say(probe.sample(msgspec.json.decode(line, type=Ask)))


if __name__ == "__main__":
    main()
