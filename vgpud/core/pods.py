"""A pod's containers do not all run at once, so a pod is promised its peak and not their sum.

Plain init containers run one at a time, each beside the sidecars that come before it. Then the
sidecars and the app containers run together.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from vgpud.core.needs import refusal
from vgpud.core.placement import Needs, NoRoomError, Policy, place
from vgpud.core.room import Load, Loads, Room, loads_of, summed
from vgpud.core.share import Request, Share


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class OptOut(StrEnum):
    NONE = "none"
    COMPUTE = "compute"
    ALL = "all"


class Ask(Struct, frozen=True):
    """What one container of a pod asks for. A pod's asks are in the order that they start."""

    container: str
    role: Role
    request: Request
    needs: Needs
    opt_out: OptOut = OptOut.NONE


Plan = Mapping[str, tuple[Share, ...]]
"""By container."""


class Held(Struct, frozen=True, array_like=True):
    """What one container of a pod takes."""

    container: str
    role: Role
    loads: dict[str, Load]


def peak(members: Iterable[Held]) -> Loads:
    running: Loads = {}
    stages = []
    for each in members:
        if each.role is Role.INIT:
            stages.append(summed([running, each.loads]))
        else:
            running = summed([running, each.loads])
    most = dict(running)
    for stage in stages:
        for uuid, load in stage.items():
            most[uuid] = Load(*map(max, load, most.get(uuid, load)))
    return most


def held_by(asks: Sequence[Ask], planned: Plan) -> tuple[Held, ...]:
    return tuple(Held(ask.container, ask.role, loads_of(planned[ask.container])) for ask in asks)


def peak_of(asks: Sequence[Ask], planned: Plan) -> Loads:
    return peak(held_by(asks, planned))


def refusal_of(asks: Sequence[Ask], rooms: Sequence[Room]) -> str | None:
    """None if `plan` would succeed. It plans only where the answer is not plain."""
    is_plain, taken = True, 0
    for ask in _in_placing_order(asks, rooms) if len(asks) > 1 else asks:
        # It is plain if, whichever cards those before it take, this one has enough others.
        count, taken = ask.needs.count, taken + ask.needs.count
        if taken > count and not refusal(ask.request, ask.needs, rooms, taken):
            continue
        if reason := refusal(ask.request, ask.needs, rooms, count):
            return reason
        is_plain = is_plain and taken == count
    if is_plain:
        return None
    try:
        plan(asks, rooms)
    except NoRoomError:
        return "has room for each container, but not for all together"
    return None


def pinned(asks: Sequence[Ask], cards: Mapping[str, Sequence[str]]) -> list[Ask]:
    """The asks, each held to the cards that are named for its container."""
    return [
        replace(ask, request=replace(ask.request, gpus=tuple(cards.get(ask.container, ()))))
        for ask in asks
    ]


def plan(asks: Sequence[Ask], rooms: Sequence[Room]) -> Plan:
    try:
        return _plan(asks, rooms)
    except NoRoomError:
        if len(asks) == 1:
            raise
    # Spreading the first containers may have left no card for the last.
    return _plan([replace(a, needs=replace(a.needs, policy=Policy.BINPACK)) for a in asks], rooms)


def _in_placing_order(asks: Sequence[Ask], rooms: Sequence[Room]) -> list[Ask]:
    """The largest first, and plain init containers last, so that they can join the others."""

    def rank(ask: Ask) -> tuple[bool, int, int]:
        memory = ask.request.memory_on(rooms[0].card) if rooms else 0
        return ask.role is Role.INIT, -memory, -ask.needs.count

    return sorted(asks, key=rank)


def _plan(asks: Sequence[Ask], rooms: Sequence[Room]) -> Plan:
    planned: dict[str, tuple[Share, ...]] = {}
    for ask in _in_placing_order(asks, rooms):
        beside, near = list(planned), set()
        if ask.role is Role.INIT:
            beside = [
                each.container for each in asks[: asks.index(ask)] if each.role is Role.SIDECAR
            ]
            # On the pod's own cards it takes only what it adds to the peak.
            near = {share.uuid for shares in planned.values() for share in shares}
        taken = loads_of(share for name in beside for share in planned[name])
        left = [room.taking(taken) for room in rooms]
        planned[ask.container] = place(ask.request, left, ask.needs, near)
    return planned
