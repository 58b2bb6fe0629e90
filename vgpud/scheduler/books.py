"""What is promised on each node.

A node's own word on a pod is final. Until that comes the pod counts by the choice on its Binding,
and until the watch shows the Binding, by our memory of having made it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from vgpud.core import pods
from vgpud.core.needs import Needs
from vgpud.core.placement import fullness_of
from vgpud.core.pods import Held
from vgpud.core.room import Load, Room, summed
from vgpud.core.units import printable
from vgpud.errors import AdmissionError, UsageError
from vgpud.kube import offers
from vgpud.kube.objects import Meta, Node, NodeStatus, Pod
from vgpud.kube.quantities import parse
from vgpud.scheduler import claims

log = logging.getLogger(__name__)


def trimmed(node: Node) -> Node:
    old, ours = node.metadata, (offers.OFFER, offers.CORDON)
    annotations = {key: old.annotations[key] for key in ours if key in old.annotations}
    allocatable = {k: v for k, v in node.status.allocatable.items() if k in claims.RESOURCES}
    return Node(Meta(old.name, uid=old.uid, annotations=annotations), NodeStatus({}, allocatable))


class Tally(NamedTuple):
    rooms: Sequence[Room]
    held: dict[str, tuple[Held, ...]]
    """By the pod's UID."""
    by_namespace: dict[str, Load]
    spare: dict[str, int]
    """Of each resource that the Node has."""
    fullness: float


class Book:
    """One node's. It may have pods before the watch shows the Node."""

    def __init__(self) -> None:
        self.node: Node | None = None
        self.offer: offers.Offer | None = None
        self.reading: claims.Reading | None = None
        self.problem: str | None = "is unknown to vgpud"
        self.pods: dict[str, Pod] = {}
        self._totals: dict[str, dict[str, int]] = {}

    def take_node(self, node: Node | None) -> None:
        before, self.node, self.offer, self.reading = self.problem, node, None, None
        self.problem = None if node else "is unknown to vgpud"
        self.__dict__.pop("tally", None)
        if node and (text := node.metadata.annotations.get(offers.OFFER)) is not None:
            try:
                self.offer = offers.decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                self.problem = printable(f"has a malformed {offers.OFFER}: {error}")[:200]
                if self.problem != before:
                    log.warning("%s %s", node.metadata.name, self.problem)
            else:
                sizes = frozenset(
                    (e.card.memory_bytes, e.card.memory_scale) for e in self.offer.rooms
                )
                self.reading = self.offer.rules, sizes

    def take_pod(self, uid: str, pod: Pod | None) -> None:
        self.__dict__.pop("tally", None)
        if pod:
            self.pods[uid], self._totals[uid] = pod, claims.totals_of(pod)
        else:
            self.pods.pop(uid, None)
            self._totals.pop(uid, None)

    @cached_property
    def tally(self) -> Tally:
        spare = {}
        for name, amount in self.node.status.allocatable.items() if self.node else ():
            with suppress(UsageError):
                spare[name] = parse(amount) - sum(
                    each.get(name, 0) for each in self._totals.values()
                )
        if not (self.node and self.offer):
            return Tally((), {}, {}, spare, 0.0)
        rooms = offers.with_cordon(self.offer.rooms, self.node)
        held = dict(self._placed())
        peaks = {uid: pods.peak(each) for uid, each in held.items()}
        taken = summed(peaks.values())
        rooms = [room.taking(taken) for room in rooms]
        for uid, pod in self.pods.items():
            if uid not in held and (expected := self._expected(pod, rooms)):
                held[uid], peaks[uid] = expected, pods.peak(expected)
                rooms = [room.taking(peaks[uid]) for room in rooms]
        by_namespace: dict[str, Load] = {}
        for uid, loads in peaks.items():
            namespace = self.pods[uid].metadata.namespace
            for load in loads.values():
                by_namespace[namespace] = by_namespace.get(namespace, Load()).plus(load)
        usual = Needs(slots=self.offer.rules.slots_per_card)
        fullness = sum(fullness_of(room, usual) for room in rooms) / max(1, len(rooms))
        return Tally(rooms, held, by_namespace, spare, fullness)

    def _placed(self) -> Iterator[tuple[str, tuple[Held, ...]]]:
        """The pods whose cards are known."""
        assert self.offer
        assert self.reading
        cards = {room.card.uuid: room.card for room in self.offer.rooms}
        for uid, pod in self.pods.items():
            if given := self.offer.pods.get(pod.kubelet_uid):
                yield uid, given
                continue
            asks = claims.asks_under(pod, self.reading)
            chosen = None if isinstance(asks, str) else offers.chosen_cards(pod, asks)
            if chosen and not isinstance(asks, str):
                planned = {
                    ask.container: tuple(
                        ask.request.on(cards[uuid])
                        for uuid in chosen[ask.container]
                        if uuid in cards
                    )
                    for ask in asks
                }
                yield uid, pods.held_by(asks, planned)

    def _expected(self, pod: Pod, rooms: Sequence[Room]) -> tuple[Held, ...]:
        """Where the node will put a pod that another scheduler has sent it."""
        assert self.reading
        asks = claims.asks_under(pod, self.reading)
        with suppress(AdmissionError):
            if not isinstance(asks, str):
                return pods.held_by(asks, pods.plan(asks, rooms))
        return ()


class Books:
    def __init__(self) -> None:
        self.by_node: dict[str, Book] = {}
        self.stale: set[str] = set()
        """Nodes whose tally is worth making before it is asked for."""
        self.assumed: dict[str, dict[str, float]] = {}
        """By the pod's UID, each node that we have bound it to, and when. There are several only if
        a Binding got no answer."""

    def _change(self, name: str) -> Book:
        self.stale.add(name)
        if name not in self.by_node:
            self.by_node[name] = Book()
        return self.by_node[name]

    def _tidy(self, name: str) -> None:
        if not (self.by_node[name].node or self.by_node[name].pods):
            del self.by_node[name]

    def node_changed(self, before: Node | None, node: Node | None) -> None:
        name = (node or before or Node()).metadata.name
        book = self._change(name)
        if node or book.node == before:  # its successor may have been listed first
            book.take_node(node)
        self._tidy(name)

    def pod_changed(self, before: Pod | None, pod: Pod | None) -> None:
        uid = (pod or before or Pod()).metadata.uid
        if pod and not pod.spec.node_name:
            return
        for name in [*self.assumed.pop(uid, ()), *([before.spec.node_name] if before else [])]:
            self._remove(name, uid)
        if pod:
            self._change(pod.spec.node_name).take_pod(uid, pod)

    def _remove(self, name: str, uid: str) -> None:
        if name in self.by_node:
            self._change(name).take_pod(uid, None)
            self._tidy(name)

    def assume(self, pod: Pod, name: str, annotations: dict[str, str], now: float) -> None:
        meta = replace(pod.metadata, annotations=pod.metadata.annotations | annotations)
        self._change(name).take_pod(meta.uid, replace(pod, metadata=meta))
        self.assumed.setdefault(meta.uid, {})[name] = now

    def forget(self, uid: str, name: str) -> None:
        """Takes back an assumption, unless the watch has borne it out."""
        if self.assumed.get(uid, {}).pop(name, None) is not None:
            self._remove(name, uid)
            if not self.assumed[uid]:
                del self.assumed[uid]

    def used_in(self, namespace: str) -> Load:
        loads = (book.tally.by_namespace.get(namespace) for book in self.by_node.values())
        return Load(*map(sum, zip(Load(), *filter(None, loads), strict=True)))
