"""What is taken of a card, and whether a share fits in what is left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vgpud.core.share import Card, Request, Share
from vgpud.core.units import Bytes, format_size

# A request for a whole card settles for this much of it, if the rest is held by no tenant but by,
# say, a display server.
NEARLY_WHOLE = 0.9


class Load(NamedTuple):
    """What some shares take of one card."""

    memory_bytes: int = 0
    cores: int = 0
    holders: int = 0
    spill_bytes: int = 0

    def plus(self, other: Load) -> Load:
        return Load(self[0] + other[0], self[1] + other[1], self[2] + other[2], self[3] + other[3])


Loads = Mapping[str, Load]
"""By the card's UUID."""


def loads_of(shares: Iterable[Share]) -> dict[str, Load]:
    return summed(
        {share.uuid: Load(share.memory_bytes, share.cores, 1, share.spill_bytes)}
        for share in shares
    )


def summed(parts: Iterable[Loads]) -> dict[str, Load]:
    total: dict[str, Load] = {}
    for part in parts:
        for uuid, load in part.items():
            total[uuid] = total[uuid].plus(load) if uuid in total else load
    return total


class Room(Struct, frozen=True, omit_defaults=True, dict=True):
    card: Card
    promised: Load = Load()
    fault: str | None = None
    foreign_bytes: int = 0
    """Held outside any share. The operator's reserve is there for this."""

    @cached_property
    def memory_bytes(self) -> int:
        withheld = max(0, self.foreign_bytes - self.card.reserved_bytes)
        return max(0, self.card.memory_bytes - self.promised.memory_bytes - withheld)

    @cached_property
    def cores(self) -> int:
        return max(0, self.card.cores - self.promised.cores)

    def taking(self, loads: Loads) -> Room:
        load = loads.get(self.card.uuid)
        return replace(self, promised=self.promised.plus(load)) if load else self

    def memory_for(self, request: Request) -> int:
        wanted = request.memory_on(self.card)
        if wanted != self.card.memory_bytes or isinstance(request.memory, Bytes):
            return wanted
        nearly = not self.promised.holders and self.memory_bytes >= NEARLY_WHOLE * wanted
        return self.memory_bytes if nearly else wanted

    def share_for(self, request: Request) -> Share:
        return request.on(self.card, self.memory_for(request))

    def shortfall(self, memory_bytes: int, cores: int) -> str:
        also = f" and {cores} cores" if cores else ""
        foreign = format_size(self.foreign_bytes)
        return (
            f"it needs {format_size(memory_bytes)}{also}, and {self.card.uuid} has "
            f"{format_size(self.memory_bytes)} and {self.cores} cores free"
        ) + (f", as processes outside any share hold {foreign}" if self.foreign_bytes else "")

    def objection_to_growth(self, old: Load, new: Load) -> str | None:
        """The room leaves `old` out. Only what grows needs room, so a crowded card can shrink."""
        memory, cores = max(old.memory_bytes, self.memory_bytes), max(old.cores, self.cores)
        fits = new.memory_bytes <= memory and new.cores <= cores
        return None if fits else self.shortfall(new.memory_bytes, new.cores)


def room_on(card: Card, shares: Iterable[Share], fault: str | None = None) -> Room:
    return Room(card, fault=fault).taking(loads_of(shares))
