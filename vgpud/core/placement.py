"""Which card a request goes to. Memory and guarantees are never promised twice."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vgpud.core.share import Card, Change, Request, Share
from vgpud.core.units import Bytes, format_size, quoted
from vgpud.errors import AdmissionError

# A request for a whole card settles for this much of it, if the rest is held by no tenant but by,
# say, a display server.
NEARLY_WHOLE = 0.9


class Room(Struct, frozen=True):
    """What is taken of a card, and so what is left."""

    card: Card
    promised_bytes: int = 0
    promised_cores: int = 0
    fault: str | None = None
    foreign_bytes: int = 0
    """Held outside any share."""

    @property
    def memory_bytes(self) -> int:
        return max(0, self.card.memory_bytes - self.promised_bytes - self.foreign_bytes)

    @property
    def cores(self) -> int:
        return max(0, 100 - self.promised_cores)

    def share_for(self, request: Request) -> Share:
        share = request.on(self.card)
        whole = share.memory_bytes == self.card.memory_bytes and not isinstance(
            request.memory, Bytes
        )
        if (
            whole
            and not self.promised_bytes
            and self.memory_bytes >= NEARLY_WHOLE * share.memory_bytes
        ):
            return replace(share, memory_bytes=self.memory_bytes)
        return share

    def fits(self, share: Share) -> bool:
        return (
            self.fault is None
            and share.memory_bytes <= self.memory_bytes
            and share.cores <= self.cores
        )


def room_on(
    card: Card, shares: Iterable[Share], fault: str | None = None, foreign_bytes: int = 0
) -> Room:
    held = [share for share in shares if share.uuid == card.uuid]
    memory, cores = sum(each.memory_bytes for each in held), sum(each.cores for each in held)
    return Room(card, memory, cores, fault, foreign_bytes)


def resized(change: Change, old: Share, room: Room) -> Share:
    """`room` leaves `old` out. Only what grows needs room, so a sick or crowded card can shrink."""
    new = change.of(old).on(room.card)
    memory, cores = max(old.memory_bytes, room.memory_bytes), max(old.cores, room.cores)
    if new.memory_bytes > memory or new.cores > cores:
        raise AdmissionError(f"{change.name} does not fit: {_shortfall(new, room)}")
    return new


def place(request: Request, rooms: Sequence[Room]) -> tuple[Share, ...]:
    """On each card that is named, or else on the emptiest that fits, where it contends least."""
    choices = [[_named(request, uuid, rooms)] for uuid in request.gpus] or [list(rooms)]
    return tuple(_place_on_one(request, each) for each in choices)


def _place_on_one(request: Request, rooms: Sequence[Room]) -> Share:
    fitting = [room for room in rooms if room.fits(room.share_for(request))]
    if not fitting:
        raise AdmissionError(_why_not(request, rooms))
    return max(fitting, key=_emptiness).share_for(request)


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
    foreign = format_size(room.foreign_bytes)
    return (
        f"it needs {format_size(share.memory_bytes)}{cores}, and {share.uuid} has "
        f"{format_size(room.memory_bytes)} and {room.cores} cores free"
    ) + (f", as processes outside any share hold {foreign}" if room.foreign_bytes else "")
