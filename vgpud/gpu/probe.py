"""The child process. It answers each `Ask` on stdin with a `Sample` on stdout."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pynvml

from vgpud import procfs
from vgpud.core.share import Card
from vgpud.gpu.messages import Ask, CardSample, Failure, Sample

_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """None where this driver or this card does not offer the call."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _describe(handle: object) -> Card:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    if not _UUID.fullmatch(uuid):
        raise ValueError(f"its UUID {uuid!r} has an unknown form")
    total = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    parts = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    usable = total - (parts.reserved if parts else 0)
    if usable <= 0:
        raise ValueError("it reports no memory")
    return Card(uuid, _optional(pynvml.nvmlDeviceGetName, handle) or "unknown", usable)


def _process_bytes(handle: object) -> dict[int, int] | None:
    listed = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if listed is None:
        return None
    # Drivers 535 to 575 give the id of the thread that opened them.
    return {
        procfs.process_of_thread(each.pid): each.usedGpuMemory
        for each in listed
        if each.usedGpuMemory
    }


def _sample(handle: object, card: Card, ask: Ask) -> CardSample:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return CardSample(card, fault=str(error))
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return CardSample(
        card,
        utilization=None if rates is None else min(rates.gpu, 100) / 100,
        memory_used_bytes=max(0, card.memory_bytes - memory.free),
        process_bytes=_process_bytes(handle) if ask.processes else None,
    )


class Probe:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._count: int = pynvml.nvmlDeviceGetCount()
        self._cards: dict[int, tuple[object, Card]] = {}

    def sample(self, ask: Ask) -> Sample:
        began_ns = time.monotonic_ns()
        cards, skipped = [], []
        for index in range(self._count):
            try:
                if index not in self._cards:
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    self._cards[index] = handle, _describe(handle)
            except (pynvml.NVMLError, ValueError) as error:
                skipped.append(f"GPU {index} is not offered: {error}")
            else:
                cards.append(_sample(*self._cards[index], ask))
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
