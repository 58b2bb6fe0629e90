"""A pod's containers do not all run at once, so a pod is promised its peak and not their sum.

Plain init containers run one at a time, each beside the sidecars that come before it. Then the
sidecars and the app containers run together.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from vgpud.core.placement import Needs, NoRoomError, Policy, place
from vgpud.core.room import Load, Loads, Room, loads_of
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


def peak(members: Iterable[tuple[Role, Sequence[Share]]]) -> Loads:
    running: list[Share] = []
    stages = []
    for role, shares in members:
        if role is Role.INIT:
            stages.append(loads_of([*running, *shares]))
        else:
            running.extend(shares)
    most = dict(loads_of(running))
    for stage in stages:
        for uuid, load in stage.items():
            most[uuid] = Load(*map(max, load, most.get(uuid, load)))
    return most


def peak_of(asks: Sequence[Ask], planned: Plan) -> Loads:
    return peak((ask.role, planned[ask.container]) for ask in asks)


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


def _plan(asks: Sequence[Ask], rooms: Sequence[Room]) -> Plan:
    planned: dict[str, tuple[Share, ...]] = {}

    def put(ask: Ask, beside: Iterable[str], near: Iterable[str] = ()) -> None:
        taken = loads_of(share for name in beside for share in planned[name])
        left = [room.taking(taken) for room in rooms]
        planned[ask.container] = place(ask.request, left, ask.needs, set(near))

    def size(ask: Ask) -> tuple[int, int]:
        return ask.request.on(rooms[0].card).memory_bytes if rooms else 0, ask.needs.count

    for ask in sorted((each for each in asks if each.role is not Role.INIT), key=size)[::-1]:
        put(ask, beside=list(planned))
    sidecars: list[str] = []
    for ask in asks:
        if ask.role is Role.SIDECAR:
            sidecars.append(ask.container)
        elif ask.role is Role.INIT:
            # On the pod's own cards it takes only what it adds to the peak.
            put(ask, sidecars, near=[each.uuid for shares in planned.values() for each in shares])
    return planned
