"""Which card a request goes to. Memory and guarantees are never promised twice."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from vgpud.core.share import Card, Request, Share
from vgpud.core.units import format_size, quoted
from vgpud.errors import AdmissionError


class Room(Struct, frozen=True):
    """What is not yet promised on a card."""

    card: Card
    memory_bytes: int
    cores: int
    fault: str | None = None

    def fits(self, share: Share) -> bool:
        return (
            self.fault is None
            and share.memory_bytes <= self.memory_bytes
            and share.cores <= self.cores
        )


def room_on(card: Card, shares: Iterable[Share], fault: str | None = None) -> Room:
    held = [share for share in shares if share.uuid == card.uuid]
    return Room(
        card,
        memory_bytes=max(0, card.memory_bytes - sum(share.memory_bytes for share in held)),
        cores=max(0, 100 - sum(share.cores for share in held)),
        fault=fault,
    )


def place(request: Request, rooms: Sequence[Room]) -> tuple[Share, ...]:
    """On each card that is named, or else on the emptiest that fits, where it contends least."""
    choices = [[_named(request, uuid, rooms)] for uuid in request.gpus] or [list(rooms)]
    return tuple(_place_on_one(request, each) for each in choices)


def _place_on_one(request: Request, rooms: Sequence[Room]) -> Share:
    fitting = [room for room in rooms if room.fits(request.on(room.card))]
    if not fitting:
        raise AdmissionError(_why_not(request, rooms))
    return request.on(max(fitting, key=_emptiness).card)


def _emptiness(room: Room) -> float:
    return room.memory_bytes / room.card.memory_bytes + room.cores / 100


def _named(request: Request, uuid: str, rooms: Sequence[Room]) -> Room:
    for room in rooms:
        if room.card.uuid.lower() == uuid.strip().lower():
            return room
    known = ", ".join(room.card.uuid for room in rooms) or "none"
    raise AdmissionError(f"{request.name}: no card has the UUID {quoted(uuid)}; there are: {known}")


def _why_not(request: Request, rooms: Sequence[Room]) -> str:
    reasons = "; ".join(_shortfall(request.on(room.card), room) for room in rooms)
    hint = ""
    if request.memory is None and not request.cores:
        hint = " (with neither memory nor cores given, it asks for a whole card)"
    return f"{request.name} does not fit: {reasons or 'the node has no card'}{hint}"


def _shortfall(share: Share, room: Room) -> str:
    if room.fault is not None:
        return f"{share.uuid} is unhealthy ({room.fault})"
    cores = f" and {share.cores} cores" if share.cores else ""
    return (
        f"it needs {format_size(share.memory_bytes)}{cores}, and {share.uuid} has "
        f"{format_size(room.memory_bytes)} and {room.cores} cores free"
    )
