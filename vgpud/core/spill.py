"""The node's budget of host memory for what tenants spill."""

from __future__ import annotations

from collections.abc import Iterable

from vgpud.core.room import Load
from vgpud.core.units import format_size


def total(loads: Iterable[Load]) -> int:
    return sum(each.spill_bytes for each in loads)


def refusal(wanted_bytes: int, promised_bytes: int, budget_bytes: int) -> str | None:
    left = max(0, budget_bytes - promised_bytes)
    if wanted_bytes <= left:
        return None
    has = f"{format_size(left)} of the node's spill_budget is left"
    return f"needs {format_size(wanted_bytes)} to spill to; " + (
        has if budget_bytes else "the node has no spill_budget"
    )
