"""The cluster as this node sees it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from vgpud.core.placement import Policy
from vgpud.core.room import Room
from vgpud.core.share import Card
from vgpud.errors import UsageError
from vgpud.kube import objects, offers
from vgpud.kube.asks import Rules, Wishes, sizes_of, wishes_of
from vgpud.kube.client import Client
from vgpud.kube.events import Events
from vgpud.kube.kubelet import Kubelet
from vgpud.kube.mirror import Mirror
from vgpud.kube.objects import Pod
from vgpud.node.node import Node
from vgpud.pulse import Pulse


class Cluster:
    def __init__(self, node: Node, client: Client) -> None:
        self._node = node
        self.client = client
        self.node_name = name = node.name
        self.dialect = self.rules.dialect
        self.kubelet = Kubelet(node.config.plugin.kubelet_dir, self.dialect.lead)
        self.events = Events(client, name)
        self.pods = Mirror(client, "/api/v1/pods", Pod, self._pod_changed, f"spec.nodeName={name}")
        self.nodes = Mirror(
            client, "/api/v1/nodes", objects.Node, lambda *_: None, f"metadata.name={name}"
        )
        self.sizes: dict[str, dict[str, int]] = {}
        """For each pod that has the lead resource, by UID, how much each container has."""
        self.pods_changed = Pulse()

    @property
    def rules(self) -> Rules:
        config, plugin = self._node.config, self._node.config.plugin
        return Rules(
            plugin.dialect,
            plugin.slots_per_card,
            Policy(config.placement) if config.placement else None,
            plugin.allow_raising,
            plugin.allow_opt_out,
            plugin.allow_oversubscribe,
        )

    @property
    def own_node(self) -> objects.Node | None:
        return next(iter(self.nodes.items.values()), None)

    @property
    def problem(self) -> str | None:
        if problem := self.pods.problem or self.nodes.problem:
            return problem
        return None if self.own_node else f"no Node is named {self.node_name}: give --node-name"

    def _pod_changed(self, before: Pod | None, pod: Pod | None) -> None:
        if before:
            self.sizes.pop(before.metadata.uid, None)
        if pod and not pod.has_finished and (sizes := sizes_of(pod, self.dialect)):
            self.sizes[pod.metadata.uid] = sizes
        if pod and not pod.has_finished:
            with suppress(UsageError):  # it is said where the pod is refused
                self.events.warn(
                    pod, "GPUUnheeded", "; ".join(self.wishes_of(pod).unheeded) or None
                )
        self.pods_changed.fire()

    def gpu_pods(self) -> list[Pod]:
        """Those that have not finished, oldest first."""
        pods = (self.pods.items[uid] for uid in self.sizes)
        return sorted(
            pods, key=lambda each: (each.metadata.creation_timestamp or "", each.full_name)
        )

    def cards(self) -> Sequence[Card]:
        return [each.card for each in self._node.samples() if not each.card.excluded]

    def rooms(self, without: Collection[str] = ()) -> list[Room]:
        """For new pods."""
        rooms = [room for room in self._node.admission.rooms(without) if not room.card.excluded]
        return offers.with_cordon(rooms, self.own_node) if self.own_node else rooms

    def wishes_of(self, pod: Pod) -> Wishes:
        return wishes_of(pod, self.rules, self.cards())
