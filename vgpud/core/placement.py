"""Which cards a request goes to. Memory and guarantees are never promised twice."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from vgpud.core.room import Room, room_on
from vgpud.core.share import Card, Request, Share
from vgpud.core.units import format_size, quoted
from vgpud.errors import AdmissionError

__all__ = ["Needs", "Policy", "Room", "Weights", "place", "room_on"]

# Past this many sets of cards, each card's best set is grown a card at a time.
MOST_SETS = 1000


class Policy(StrEnum):
    SPREAD = "spread"
    BINPACK = "binpack"


class Weights(NamedTuple):
    """Of the three ways in which a card can be full."""

    slot: int = 1
    core: int = 1
    memory: int = 1


class Needs(Struct, frozen=True):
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
    needs_spare_cores: bool = False
    """Though it has no guarantee, it joins no card whose time is all promised."""
    slots: int | None = None
    """The most tenants on a card."""

    def rules_out(self, card: Card) -> bool:
        name = f"nvidia-{card.name}".lower()
        return (
            card.uuid[:3] not in self.kinds
            or card.uuid in self.avoided_uuids
            or (bool(self.uuids) and card.uuid not in self.uuids)
            or any(each in name for each in self.avoided_types)
            or (bool(self.types) and not any(each in name for each in self.types))
        )


class NoRoomError(AdmissionError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} does not fit: {reason}")
        self.reason = reason


def place(
    request: Request, rooms: Sequence[Room], needs: Needs = Needs(), near: Collection[str] = ()
) -> tuple[Share, ...]:
    """On each card that the request names, or else on the best that fit; those `near` first."""
    if request.gpus:
        rooms = [_named(request, uuid, rooms) for uuid in request.gpus]
    count = max(needs.count, len(request.gpus))
    fitting = [room for room in rooms if not _objection(request, needs, room)]
    sets = list(_sets(fitting, count, needs))
    if not sets:
        raise NoRoomError(request.name, _why_not(request, needs, rooms, len(fitting), count))

    def merit(chosen: Sequence[Room]) -> tuple[float, ...]:
        spared = sum(chosen[0].card.links.values()) if needs.spares_links and count == 1 else 0
        fullness = sum(fullness_of(room, needs) for room in chosen)
        return (
            _links_among(chosen),
            sum(room.card.uuid in near for room in chosen),
            -spared,
            fullness if needs.policy is Policy.BINPACK else -fullness,
        )

    return tuple(room.share_for(request) for room in max(sets, key=merit))


def fullness_of(room: Room, needs: Needs) -> float:
    """From 0 to 1."""
    slots = room.promised.holders / needs.slots if needs.slots else 0
    parts = slots, 1 - room.cores / 100, 1 - room.memory_bytes / room.card.memory_bytes
    return sum(a * b for a, b in zip(parts, needs.weights, strict=True)) / sum(needs.weights)


def _links_among(rooms: Sequence[Room]) -> int:
    return sum(a.card.links.get(b.card.uuid, 0) for a, b in itertools.combinations(rooms, 2))


def _sets(rooms: Sequence[Room], count: int, needs: Needs) -> Iterator[Sequence[Room]]:
    groups = defaultdict(list)
    for room in rooms:
        groups[room.card.numa_node if needs.one_numa_node else None].append(room)
    for group in groups.values():
        if math.comb(len(group), count) <= MOST_SETS:
            yield from itertools.combinations(group, count)
        else:
            yield from (_grown(seed, group, count) for seed in group)


def _grown(seed: Room, rooms: Sequence[Room], count: int) -> list[Room]:
    def pull(room: Room, toward: Sequence[Room]) -> int:
        return sum(room.card.links.get(each.card.uuid, 0) for each in toward)

    # Of equals, the first is the one with most to offer the cards that come after it.
    others = sorted((each for each in rooms if each is not seed), key=lambda e: -pull(e, rooms))
    chosen = [seed]
    while len(chosen) < count:
        chosen.append(max(others, key=lambda each: pull(each, chosen)))
        others.remove(chosen[-1])
    return chosen


def _named(request: Request, uuid: str, rooms: Sequence[Room]) -> Room:
    for room in rooms:
        if room.card.uuid.lower() == uuid.strip().lower():
            return room
    known = ", ".join(room.card.uuid for room in rooms) or "none"
    raise AdmissionError(f"{request.name}: no card has the UUID {quoted(uuid)}; there are: {known}")


def bar(request: Request, needs: Needs, room: Room) -> str | None:
    """Why the card would not take it however empty it were."""
    return "is ruled out by the annotations" if needs.rules_out(room.card) else room.bar(request)


def _objection(request: Request, needs: Needs, room: Room) -> str | None:
    uuid, share = room.card.uuid, room.share_for(request)
    if reason := bar(request, needs, room):
        return f"{uuid} {reason}"
    if share.memory_bytes > room.memory_bytes or share.cores > room.cores:
        return room.shortfall(share.memory_bytes, share.cores)
    if needs.alone and room.promised.holders:
        return f"it needs a card to itself, and {uuid} is in use"
    if needs.needs_spare_cores and not room.cores:
        return f"all the time of {uuid} is promised"
    if needs.slots and room.promised.holders >= needs.slots:
        return f"{uuid} has {needs.slots} containers, which is the most"
    return None


def _why_not(request: Request, needs: Needs, rooms: Sequence[Room], fit: int, count: int) -> str:
    if not rooms:
        return "the node has no card"
    if fit >= count:
        return f"it needs {count} cards on one NUMA node, and none has so many with room"
    if len(rooms) < count:
        return f"it needs {count} distinct cards, and there are {len(rooms)}"
    usable = [room for room in rooms if not bar(request, needs, room)]
    short = [room for room in usable if room.share_for(request).memory_bytes > room.memory_bytes]
    hint = ""
    if request.memory is None and not request.cores:
        hint = " (with neither memory nor cores given, it asks for a whole card)"
    if len(usable) > 1 and len(short) == len(usable):
        best = max(short, key=lambda room: room.memory_bytes)
        where = "one card" if count == 1 else f"each of {count} cards"
        return (
            f"it needs {format_size(request.on(best.card).memory_bytes)} on {where}; "
            f"the most free is {format_size(best.memory_bytes)}{hint}"
        )
    reasons = "; ".join(filter(None, (_objection(request, needs, room) for room in rooms)))
    several = f"it needs {count} cards, and {fit} will do: " if count > 1 else ""
    return several + reasons + hint
