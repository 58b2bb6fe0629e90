"""Checks that run a small workload, as an ordinary tenant, and so only in room that nobody has."""

from __future__ import annotations

import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from vgpud import paths, procfs
from vgpud.api.client import Client
from vgpud.core.snapshot import CardStatus
from vgpud.core.units import GIB, MIB, format_size, printable
from vgpud.doctor.report import Assumption, Check, Verdict
from vgpud.errors import VgpudError
from vgpud.sandbox import VGPUD, stop
from vgpud.simulation.profiles import Profile

LEAST_ROOM_BYTES = GIB
PROOF_BYTES = 3 * GIB // 2
PROOF_CORES = 25
LEAST_CORES = 10
TOLERANCE = 5
PATIENCE_SECONDS = 60
_REPORT_IT = "report it, with the output of `vgpud doctor --json`"
_ASSUMED = Profile()
# By the name that vgpud-probe prints: what it is, the unit, what is assumed, and the range in which
# the controller's results should carry over.
ASSUMPTIONS = {
    "launch_us": ("a launch, on the host", "us", _ASSUMED.launch_ns / 1e3, 0, 20),
    "event_host_us": ("an event, on the host", "us", _ASSUMED.event_host_ns / 1e3, 0, 10),
    "event_gpu_us": ("an event, in its stream", "us", _ASSUMED.event_gpu_ns / 1e3, -1, 10),
    "queue_depth": ("launches that can queue", "launches", _ASSUMED.queue_depth, 256, 1e9),
    "two_streams": ("two streams' time, against one's", "times", 1, 0.8, 1.3),
    "slice_us": (
        "the wait for a turn, beside 50 ms kernels",
        "us",
        _ASSUMED.slice_ns / 1e3,
        1000,
        8000,
    ),
    "contended": ("time between events, beside a rival", "times", 2, 1.6, 2.5),
    "switch_us": ("a switch between contexts", "us", _ASSUMED.switch_ns / 1e3, -100, 300),
    "dry_percent": ("what a rival keeps, beside 10 us requests", "%", 95, 80, 105),
    "utilization": ("NVML's figure for 8 us kernels, against the truth", "times", 1, 0.7, 1.4),
}


def _free_cores(card: CardStatus) -> int:
    return min(100, card.cores_offered) - card.cores_reserved


def _free_bytes(card: CardStatus) -> int:
    """Scaling makes up no room for us."""
    real = card.memory_total_bytes - card.memory_reserved_bytes - card.memory_foreign_bytes
    return min(real, card.memory_unpromised_bytes)


class Trials:
    def __init__(self, client: Client, run_dir: Path, environment: Mapping[str, str]) -> None:
        self._client = client
        self._run_dir = run_dir
        self._environment = environment
        self._name = f"doctor-{os.getpid()}"

    def _cards(self) -> list[CardStatus]:
        """Those that can be used, the emptiest first."""
        cards = (
            c for c in self._client.status().cards if c.healthy and not (c.excluded or c.kept_whole)
        )
        usable = (card for card in cards if _free_bytes(card) >= LEAST_ROOM_BYTES)
        return sorted(usable, key=lambda card: (card.cores_reserved, -_free_bytes(card)))

    @contextmanager
    def _tenant(self, share: str, command: Sequence[object]) -> Iterator[Iterator[Any]]:
        """Gives the lines of JSON that the command prints."""
        run = [*VGPUD, "run", f"--run-dir={self._run_dir}", "--name", self._name, *share.split()]
        with subprocess.Popen(
            [*run, "--", *map(str, command)],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=_bounded,
        ) as program:

            def lines() -> Iterator[Any]:
                assert program.stdout
                assert program.stderr
                yield from map(msgspec.json.decode, program.stdout)
                if status := program.wait():
                    said = program.stderr.read().strip().rpartition("\n")[2]
                    raise VgpudError(printable(said) or f"the workload ended with status {status}")

            try:
                yield lines()
            finally:
                stop(program)

    def prove_limits(self) -> Iterator[Check]:
        cards = [card for card in self._cards() if _free_cores(card) >= LEAST_CORES]
        if not cards:
            why = f"no card has {format_size(LEAST_ROOM_BYTES)} and {LEAST_CORES} cores unpromised"
            yield from (
                Check(name, Verdict.SKIPPED, why) for name in ("memory limit", "compute cap")
            )
            return
        card = cards[0]
        mib = min(PROOF_BYTES, _free_bytes(card)) // MIB
        cores = min(PROOF_CORES, _free_cores(card))
        # Only a little past the limit, since if that fails to hold the rest is a neighbour's.
        load = [paths.SAMPLE_LOAD, "--memory-mib", mib + 64, "--seconds", 5, "--report-ms", 100]
        try:
            with self._tenant(f"--gpu {card.uuid} --memory {mib} --cores {cores}", load) as lines:
                yield _memory_verdict(next(lines), mib * MIB)
                reports = list(lines)
        except VgpudError as error:
            yield Check("workload", Verdict.FAILED, str(error), _REPORT_IT)
        else:
            yield _compute_verdict(reports, cores)

    def measure(self) -> tuple[Check, list[Assumption]]:
        self._await_release()
        empty = (card for card in self._cards() if not card.memory_reserved_bytes)
        idle = [card for card in empty if not any(p.cores_used for p in card.foreign_processes)]
        if not idle:
            return Check(
                "hardware", Verdict.SKIPPED, "it is measured only on a card with no tenant"
            ), []
        share = f"--gpu {idle[0].uuid} --cores 100 --memory 100%"
        try:
            with self._tenant(share, [paths.PROBE]) as lines:
                measured = {name: value for line in lines for name, value in line.items()}
            measured |= self._utilization(share, idle[0].uuid)
        except VgpudError as error:
            return Check("hardware", Verdict.WARNING, str(error), _REPORT_IT), []
        found = [
            Assumption(what, unit, assumed, round(measured[key], 2), least <= measured[key] <= most)
            for key, (what, unit, assumed, least, most) in ASSUMPTIONS.items()
            if key in measured
        ]
        if odd := [each.name for each in found if not each.holds]:
            detail = f"shares may be less exact here; this is not as assumed: {'; '.join(odd)}"
            return Check("hardware", Verdict.WARNING, detail, _REPORT_IT), found
        return Check(
            "hardware", Verdict.OK, f"{idle[0].name} behaves as the controller assumes"
        ), found

    def _await_release(self) -> None:
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            if all(each.name != self._name for each in self._client.status().tenants):
                return
            time.sleep(0.05)

    def _utilization(self, share: str, uuid: str) -> dict[str, float]:
        shape = ("--kernel-us", 8, "--gap-us", 32, "--kernels", 100, "--report-ms", 200)
        reports, shown = [], []
        with self._tenant(share, [paths.SAMPLE_LOAD, *shape, "--seconds", 3]) as lines:
            for line in lines:
                reports.append(line)
                shown += [c.cores_used for c in self._client.status().cards if c.uuid == uuid]
        # NVML's figure is up to a second old.
        late = [each for each in shown[len(shown) // 2 :] if each is not None]
        return {"utilization": statistics.mean(late) / _percent(reports[1:])} if late else {}


def _bounded() -> None:
    procfs.end_with_parent()
    signal.alarm(PATIENCE_SECONDS)


def _percent(reports: Sequence[Mapping[str, int]]) -> float:
    """Of the card's time, in the later two thirds, by the workload's own count of its kernels."""
    if len(reports) < 3:
        return 0.0
    first, last = reports[len(reports) // 3], reports[-1]
    return 100 * (last["work_ns"] - first["work_ns"]) / (last["at_ns"] - first["at_ns"])


def _memory_verdict(said: Mapping[str, int], limit: int) -> Check:
    held, total = format_size(said["held_bytes"]), format_size(said["total_bytes"])
    detail = f"under {format_size(limit)} it saw a card of {total}, got {held} beside its context"
    if said["refused"] and said["held_bytes"] <= limit == said["total_bytes"]:
        return Check("memory limit", Verdict.OK, f"{detail}, and was refused more")
    return Check("memory limit", Verdict.FAILED, detail, _REPORT_IT)


def _compute_verdict(reports: Sequence[Mapping[str, int]], cores: int) -> Check:
    got = _percent(reports)
    detail = f"under a cap of {cores}% it got {got:.1f}%"
    if got > cores + TOLERANCE:
        return Check("compute cap", Verdict.FAILED, detail, _REPORT_IT)
    if got < cores - TOLERANCE:
        return Check(
            "compute cap", Verdict.WARNING, detail, "look for foreign processes in `vgpud status`"
        )
    return Check("compute cap", Verdict.OK, detail)
