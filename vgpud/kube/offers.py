"""What a node tells the scheduler, on its Node, and what the scheduler tells it, on a pod."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vgpud.core.pods import Ask, Held, Plan
from vgpud.core.room import Room
from vgpud.core.units import LARGEST_SIZE, MIB
from vgpud.kube.asks import CHOSEN_CARDS, Rules
from vgpud.kube.dialects import DIALECTS
from vgpud.kube.hami_annotations import listed
from vgpud.kube.objects import Node, Pod

OFFER = "vgpud.io/offer"
CORDON = "hami.io/device-cordon"
CORDONED = "cordoned"
MOST_CARDS = 128
# Foreign memory is told in such steps, so that its every change is not news.
FOREIGN_STEP = 64 * MIB


class Offer(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    rules: Rules
    rooms: tuple[Room, ...]
    """With all that is promised to tenants other than pods."""
    pods: dict[str, tuple[Held, ...]] = {}
    """What each pod has been given, by the kubelet's UID for it."""
    spill_budget_bytes: int = 0

    def __post_init__(self) -> None:
        sound = (
            0 < card.memory_bytes <= LARGEST_SIZE and card.cores > 0 and card.memory_scale >= 0.01
            for card in (room.card for room in self.rooms)
        )
        if len(self.rooms) > MOST_CARDS or not all(sound):
            raise ValueError("its cards are impossible")
        if len({room.card.uuid for room in self.rooms}) < len(self.rooms):
            raise ValueError("it names a card twice")
        if self.rules.dialect_name not in DIALECTS:
            raise ValueError("its dialect is unknown")


def encode(
    rules: Rules,
    rooms: Sequence[Room],
    pods: dict[str, tuple[Held, ...]],
    spill_budget_bytes: int = 0,
) -> str:
    told = tuple(
        replace(
            room,
            card=replace(room.card, device_files=()),
            foreign_bytes=-(-room.foreign_bytes // FOREIGN_STEP) * FOREIGN_STEP,
        )
        for room in rooms
        if not room.card.excluded
    )
    offer = Offer(
        rules=rules, rooms=told[:MOST_CARDS], pods=pods, spill_budget_bytes=spill_budget_bytes
    )
    return msgspec.json.encode(offer, order="deterministic").decode()


def decode(text: str) -> Offer:
    """Raises msgspec.DecodeError."""
    return msgspec.json.decode(text, type=Offer)


def with_cordon(rooms: Sequence[Room], node: Node) -> list[Room]:
    cordoned = listed(node.metadata.annotations, CORDON)
    return [
        replace(room, fault=room.fault or CORDONED) if room.card.uuid in cordoned else room
        for room in rooms
    ]


def choice_of(planned: Plan) -> dict[str, str]:
    """The annotation that hands a plan over."""
    cards = {name: [share.uuid for share in shares] for name, shares in planned.items()}
    return {CHOSEN_CARDS: msgspec.json.encode(cards).decode()}


def chosen_cards(pod: Pod, asks: Sequence[Ask]) -> Mapping[str, Sequence[str]] | None:
    """Anyone can write the annotation, so it counts only if it names just what the pod asks for."""
    try:
        text = pod.metadata.annotations.get(CHOSEN_CARDS, "")
        chosen = msgspec.json.decode(text, type=dict[str, list[str]])
    except msgspec.DecodeError:
        return None
    for ask in asks:
        cards = chosen.get(ask.container, [])
        if not len(cards) == len({each.strip().lower() for each in cards}) == ask.needs.count:
            return None
    return chosen
