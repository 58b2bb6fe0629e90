"""The device plugin's calls, for one resource."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
from google.protobuf.message import Message
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Stream

from vgpud import spans
from vgpud.errors import AdmissionError
from vgpud.node.node import Node
from vgpud.plugin import handover
from vgpud.plugin.chooser import Chooser
from vgpud.plugin.keeper import Keeper
from vgpud.plugin.slots import Slots
from vgpud.protocols import kubelet_pb2 as pb

log = logging.getLogger(__name__)

Q = TypeVar("Q", bound=Message)

_SERVICE = "/v1beta1.DevicePlugin"


def _unary(
    name: str, question: type[Q], answer: type[Message], call: Callable[[Q], Awaitable[Any]]
) -> tuple[str, Handler]:
    async def handle(stream: Stream[Q, Message]) -> None:
        began = anyio.current_time()
        try:
            parent = str(stream.metadata.get(spans.HEADER, "")) if stream.metadata else None
            with spans.under(parent, name):
                await stream.send_message(await call(await stream.recv_message() or question()))
        except AdmissionError as error:
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from None
        finally:
            log.debug("%s took %.1f ms", name, 1000 * (anyio.current_time() - began))

    return name, Handler(handle, Cardinality.UNARY_UNARY, question, answer)


class Counted:
    """A resource that the kubelet only counts."""

    options = pb.Options()

    def __init__(self, resource: str, slots: Slots) -> None:
        self.resource = resource
        self._slots = slots
        self._watchers = 0
        self.abandoned: Callable[[], None] = lambda: None
        """Called when the last ListAndWatch ends."""

    def __mapping__(self) -> dict[str, Handler]:
        calls = (
            (
                "ListAndWatch",
                Handler(self._watch, Cardinality.UNARY_STREAM, pb.Nothing, pb.Devices),
            ),
            _unary("GetDevicePluginOptions", pb.Nothing, pb.Options, self._options),
            _unary("GetPreferredAllocation", pb.Choices, pb.IdsOfContainers, self._prefer),
            _unary("Allocate", pb.IdsOfContainers, pb.EditsOfContainers, self._allocate),
            _unary("PreStartContainer", pb.Ids, pb.Nothing, self._before_start),
        )
        return {f"{_SERVICE}/{name}": handler for name, handler in calls}

    async def _options(self, _: pb.Nothing) -> pb.Options:
        return self.options

    async def _watch(self, stream: Stream[pb.Nothing, pb.Devices]) -> None:
        await stream.recv_message()
        abandoned, sent = self.abandoned, None
        self._watchers += 1
        try:
            while True:
                if (listing := self._slots.listings[self.resource]) == sent:
                    await self._slots.changed.wait()
                    continue
                devices = (
                    pb.Device(id=device_id, health="Healthy" if healthy else "Unhealthy")
                    for device_id, healthy in listing.items()
                )
                await stream.send_message(pb.Devices(devices=devices))
                sent = listing
        finally:
            self._watchers -= 1
            if not self._watchers:
                abandoned()

    async def _prefer(self, choices: pb.Choices) -> pb.IdsOfContainers:
        return pb.IdsOfContainers(containers=[pb.Ids() for _ in choices.containers])

    async def _allocate(self, asked: pb.IdsOfContainers) -> pb.EditsOfContainers:
        return pb.EditsOfContainers(containers=[pb.Edits() for _ in asked.containers])

    async def _before_start(self, _: pb.Ids) -> pb.Nothing:
        return pb.Nothing()


class Lead(Counted):
    """The resource that brings the cards and the shim.

    Its devices name no NUMA node: with one, the kubelet may skip the preference for a new pod.
    """

    options = pb.Options(wants_pre_start=True, gives_preferences=True)

    def __init__(
        self, resource: str, slots: Slots, node: Node, chooser: Chooser, keeper: Keeper
    ) -> None:
        super().__init__(resource, slots)
        self._node = node
        self._chooser = chooser
        self._keeper = keeper

    async def _prefer(self, choices: pb.Choices) -> pb.IdsOfContainers:
        return pb.IdsOfContainers(
            containers=[
                pb.Ids(ids=await self._chooser.prefer(each.available, each.required, each.size))
                for each in choices.containers
            ]
        )

    async def _allocate(self, asked: pb.IdsOfContainers) -> pb.EditsOfContainers:
        answer, node = pb.EditsOfContainers(), self._node
        known = {each.card.uuid: each.card for each in node.samples()}
        for container in asked.containers:
            uuids, guess, parent = self._chooser.take(container.ids)
            if not uuids or not known.keys() >= set(uuids):
                raise AdmissionError("vgpud has no card to give: see `vgpud status` on the node")
            record = node.pods.allocate(uuids, container.ids, guess, parent).record
            kit, cards = node.registry.kit_of(record), [known[uuid] for uuid in uuids]
            answer.containers.append(handover.edits(node.config, record.id, kit, cards))
        return answer

    async def _before_start(self, container: pb.Ids) -> pb.Nothing:
        await self._keeper.before_start(container.ids)
        return pb.Nothing()
