"""What the doctor finds. It is also `doctor --json`."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct

from vgpud.core.snapshot import CardStatus


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Check(Struct, frozen=True):
    name: str
    verdict: Verdict
    detail: str
    fix: str | None = None


class Assumption(Struct, frozen=True):
    name: str
    unit: str
    assumed: float
    measured: float
    holds: bool


class Report(Struct, frozen=True):
    version: str
    simulated: bool
    system: dict[str, str]
    cards: tuple[CardStatus, ...]
    checks: list[Check]
    assumptions: list[Assumption]
    ok: bool
