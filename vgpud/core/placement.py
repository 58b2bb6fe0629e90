"""Which cards a request goes to. Memory and guarantees are never promised twice."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from vgpud.core.needs import (
    BARS,
    SHORT_OF_CORES,
    SHORT_OF_MEMORY,
    Needs,
    Policy,
    objection,
    refusal,
)
from vgpud.core.room import Room, room_on
from vgpud.core.share import Request, Share
from vgpud.core.units import quoted
from vgpud.errors import AdmissionError

__all__ = ["Needs", "Policy", "Room", "place", "room_on"]

# Past this many sets of cards, each card's best set is grown a card at a time.
MOST_SETS = 1000


class NoRoomError(AdmissionError):
    def __init__(self, name: str, reason: str, details: str | None = None) -> None:
        super().__init__(f"{name} does not fit: {details or f'it {reason}'}")
        self.reason = reason


def place(
    request: Request, rooms: Sequence[Room], needs: Needs = Needs(), near: Collection[str] = ()
) -> tuple[Share, ...]:
    """On each card that the request names, or else on the best that fit; those `near` first."""
    if request.gpus:
        rooms = [_named(request, uuid, rooms) for uuid in request.gpus]
    count = max(needs.count, len(request.gpus))
    if reason := refusal(request, needs, rooms, count):
        raise NoRoomError(request.name, reason, _details(request, needs, rooms))
    sets = _sets([room for room in rooms if not objection(request, needs, room)], count, needs)

    def merit(chosen: Sequence[Room]) -> tuple[float, ...]:
        spared = sum(chosen[0].card.links.values()) if needs.spares_links and count == 1 else 0
        fullness = sum(fullness_of(room, needs) for room in chosen)
        return (
            links_among(chosen),
            sum(room.card.uuid in near for room in chosen),
            -spared,
            fullness if needs.policy is Policy.BINPACK else -fullness,
        )

    return tuple(room.share_for(request) for room in max(sets, key=merit))


def fullness_of(room: Room, needs: Needs) -> float:
    """From 0 to 1."""
    slots = room.promised.holders / needs.slots if needs.slots else 0
    parts = slots, 1 - room.cores / room.card.cores, 1 - room.memory_bytes / room.card.memory_bytes
    return sum(a * b for a, b in zip(parts, needs.weights, strict=True)) / sum(needs.weights)


def links_among(rooms: Sequence[Room]) -> int:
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


def _details(request: Request, needs: Needs, rooms: Sequence[Room]) -> str | None:
    """Card by card, where that says more than the sum does."""
    found = [(room, each) for room in rooms if (each := objection(request, needs, room))]
    whole = request.memory is None and not request.cores
    odd = any(each in BARS or room.foreign_bytes for room, each in found)
    if not found or not (len(rooms) == 1 or whole or odd) or len(rooms) < needs.count:
        return None

    def describe(room: Room, cause: str) -> str:
        if cause in (SHORT_OF_MEMORY, SHORT_OF_CORES):
            return room.shortfall(room.memory_for(request), request.cores)
        return f"{room.card.uuid} is {cause}" + (f" ({room.fault})" if room.fault else "")

    hint = " (with neither memory nor cores given, it asks for a whole card)" if whole else ""
    return "; ".join(describe(*each) for each in found) + hint
