"""One tenant's use of one card over time: counters to bill by, and running means to show."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from vgpud.core.attribution import Activity, blend
from vgpud.core.share import Share
from vgpud.core.snapshot import Refusal
from vgpud.store.layout import Bill
from vgpud.store.ledger import Totals

SMOOTHING_SECONDS = 1.0
# A long batch is reported all at once, but no honest one takes a minute.
LONGEST_REPORT_NS = 60 * 10**9
_NOTHING = 0.0005


def growth(old: int, new: int, unseen_ns: int = 0) -> int:
    """Of a ledger's counter, or 0 if no honest one could have moved so."""
    return new - old if 0 <= new - old <= LONGEST_REPORT_NS + unseen_ns else 0


def _refusals(totals: Totals) -> int:
    return totals.refused_allocations + totals.card_full_refusals


class Meter:
    def __init__(self, bill: Bill) -> None:
        self.bill = bill
        """It is in the policy, where a tenant can't lower it and the next daemon finds it."""
        self.totals: Totals | None = None
        self.last_refusal: Refusal | None = None
        self.worked_at: float | None = None
        # Each is a part of the last second or so.
        self.use = 0.0
        self.throttled = 0.0
        self.at_work = 0.0
        """With work on the card, running or waiting its turn."""

    @property
    def is_still(self) -> bool:
        return max(self.use, self.throttled, self.at_work) < _NOTHING

    def take(
        self,
        share: Share,
        totals: Totals,
        elapsed_ns: int,
        activities: Sequence[Activity],
        untimed_use: float | None,
    ) -> None:
        """`untimed_use` is NVML's figure, for a tenant that has the card to itself."""
        bill, before, self.totals = self.bill, self.totals, totals
        used_ns: float = growth(bill.charged_ns, totals.charged_ns, elapsed_ns)
        bill.charged_ns = totals.charged_ns  # first, so that a kill here bills nothing twice
        if untimed_use is not None:
            used_ns = elapsed_ns * untimed_use
        bill.gpu_ns += round(used_ns)
        if used_ns:
            self.worked_at = time.monotonic()
        if _refusals(totals) != _refusals(before or Totals()):
            at = time.time() if before else None
            self.last_refusal = Refusal(
                totals.last_refused_bytes, at, bool(totals.last_was_card_full)
            )
        if not (before and elapsed_ns):
            return
        gain = -math.expm1(-elapsed_ns / 1e9 / SMOOTHING_SECONDS)
        throttled = growth(before.throttled_ns, totals.throttled_ns) / elapsed_ns
        self.use = blend(self.use, used_ns / elapsed_ns, gain)
        self.throttled = blend(self.throttled, throttled, gain)
        self.at_work = blend(self.at_work, max((e.busy for e in activities), default=0.0), gain)
        if share.max_cores > share.cores:
            bill.lent_ns += round(max(0.0, min(self.use, 1) - share.cores / 100) * elapsed_ns)
