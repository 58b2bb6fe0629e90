"""Which cards will do for a request, and why one will not.

The scheduler asks this of every card in the cluster for each pod, so words are made only for a
refusal, and only once for a node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from vgpud.core.room import Room
from vgpud.core.share import Card, Request
from vgpud.core.units import format_size


class Policy(StrEnum):
    SPREAD = "spread"
    BINPACK = "binpack"


class Weights(NamedTuple):
    """Of the three ways in which a card can be full."""

    slot: int = 1
    core: int = 1
    memory: int = 1


class Needs(Struct, frozen=True, dict=True):
    """Which cards will do for a request, and which of those are best."""

    count: int = 1
    policy: Policy = Policy.SPREAD
    weights: Weights = Weights()
    types: tuple[str, ...] = ()
    """Parts of a model's name, in lower case."""
    avoided_types: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    avoided_uuids: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ("GPU", "MIG")
    one_numa_node: bool = False
    spares_links: bool = False
    """A single card is the least linked, which keeps the well linked together for others."""
    alone: bool = False
    alone_if_all_cores: bool = False
    needs_spare_cores: bool = False
    """Though it has no guarantee, it joins no card whose time is all promised."""
    slots: int | None = None
    """The most tenants on a card."""

    @cached_property
    def is_picky(self) -> bool:
        lists = self.types, self.avoided_types, self.uuids, self.avoided_uuids
        return any(lists) or len(self.kinds) < 2

    def rules_out(self, card: Card) -> bool:
        name = f"nvidia-{card.name}".lower()
        return (
            card.uuid[:3] not in self.kinds
            or card.uuid in self.avoided_uuids
            or (bool(self.uuids) and card.uuid not in self.uuids)
            or any(each in name for each in self.avoided_types)
            or (bool(self.types) and not any(each in name for each in self.types))
        )


# Each completes "the card is". The first four would hold however empty it were.
RULED_OUT = "ruled out by the annotations"
EXCLUDED = "excluded in the config"
OUT_OF_SERVICE = "out of service"
KEPT_WHOLE = "kept whole"
SHORT_OF_MEMORY = "short of memory"
SHORT_OF_CORES = "short of cores"
IN_USE = "in use, and it needs a card to itself"
ALL_TIME_PROMISED = "promised for all of its time"
NO_SLOT = "at the most containers for a card"
BARS = (RULED_OUT, EXCLUDED, OUT_OF_SERVICE, KEPT_WHOLE)


def objection(request: Request, needs: Needs, room: Room) -> str | None:
    card = room.card
    if needs.is_picky and needs.rules_out(card):
        return RULED_OUT
    if card.excluded:
        return EXCLUDED
    if room.fault is not None:
        return OUT_OF_SERVICE
    if card.kept_whole and request.memory_on(card) < card.memory_bytes:
        return KEPT_WHOLE
    if room.memory_for(request) > room.memory_bytes:
        return SHORT_OF_MEMORY
    if request.cores > room.cores:
        return SHORT_OF_CORES
    alone = needs.alone or (needs.alone_if_all_cores and request.cores >= card.cores)
    if alone and room.promised.holders:
        return IN_USE
    if needs.needs_spare_cores and not room.cores:
        return ALL_TIME_PROMISED
    return NO_SLOT if needs.slots and room.promised.holders >= needs.slots else None


def refusal(request: Request, needs: Needs, rooms: Sequence[Room], count: int) -> str | None:
    """None if `count` cards will do. It names no card, so that nodes' reasons add up."""
    objections = []
    fitting: dict[int | None, int] = {}
    for room in rooms:
        objections.append(found := objection(request, needs, room))
        if found is None:
            group = room.card.numa_node if needs.one_numa_node else None
            fitting[group] = fitting.get(group, 0) + 1
            if fitting[group] == count:
                return None
    if len(rooms) < count:
        return f"needs {count} distinct cards; the node has {len(rooms)}"
    if (fit := sum(fitting.values())) >= count:
        return f"needs {count} cards on one NUMA node; none has so many with room"
    usable = [room for room, each in zip(rooms, objections, strict=True) if each not in BARS]
    where = "one card" if count == 1 else f"each of {count} cards"
    if not fit and usable and objections.count(SHORT_OF_MEMORY) == len(usable):
        best = max(usable, key=lambda room: room.memory_bytes)
        wanted, free = format_size(request.memory_on(best.card)), format_size(best.memory_bytes)
        return f"needs {wanted} on {where}; the most free is {free}"
    if usable and (most := max(room.cores for room in usable)) < request.cores:
        return f"needs {request.cores} cores on {where}; the most free is {most}"
    causes = sorted(Counter(filter(None, objections)).items())
    said = " and ".join(f"{n} {'is' if n == 1 else 'are'} {cause}" for cause, n in causes)
    return f"needs {'a card' if count == 1 else f'{count} cards'}; {said}"
