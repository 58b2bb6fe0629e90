"""How far a tenant gives way to those of higher priority."""

from __future__ import annotations

from enum import IntEnum

from vgpud.core.share import Priority

# In ticks of the whole card's time. Wide enough to ride out the noise of one tick's figures.
LARGEST_ARREARS = 0.5
TOLERATED_ARREARS = 0.2


class Manners(IntEnum):
    NONE = 0
    POLITE = 1
    """It keeps so little queued that its turn on the card ends early."""
    YIELDING = 2
    """It also stays off the card for a while after meeting another tenant there."""


def arrears_after(arrears: float, floor: float, want: float, use: float, ticks: int) -> float:
    """The running sum of what a tenant was due, wanted, and did not get."""
    return min(LARGEST_ARREARS, max(0.0, arrears + ticks * (min(floor, want) - use)))


def manners(priority: Priority, top_rank: int, arrears: float) -> Manners:
    """Giving way costs throughput, so it stops when it would cut into the guarantee."""
    if priority.rank >= top_rank or arrears > TOLERATED_ARREARS:
        return Manners.NONE
    return Manners.YIELDING if priority is Priority.LOW else Manners.POLITE
