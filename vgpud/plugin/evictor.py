"""Evicting a pod that has waited long for room, so that its controller's next lands elsewhere."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from vgpud.kube.client import ApiError
from vgpud.kube.objects import Pod
from vgpud.plugin.cluster import Cluster

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
# These would put the pod back on this node.
_ROOTED_OWNERS = ("DaemonSet", "Node")


class Wait(NamedTuple):
    pod: Pod
    reason: str
    for_room_since: float | None


def _is_movable(pod: Pod) -> bool:
    owners = (each.kind for each in pod.metadata.owner_references if each.controller)
    return pod.status.phase == "Pending" and any(each not in _ROOTED_OWNERS for each in owners)


class Evictor:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._tried_at: dict[str, float] = {}

    async def evict_overdue(self, waits: Iterable[Wait], patience_seconds: int) -> None:
        """With a patience of 0, none is."""
        now = time.monotonic()
        self._tried_at = {uid: at for uid, at in self._tried_at.items() if now - at < RETRY_SECONDS}
        for pod, reason, since in waits:
            is_due = patience_seconds and since and now - since >= patience_seconds
            if is_due and _is_movable(pod) and pod.metadata.uid not in self._tried_at:
                self._tried_at[pod.metadata.uid] = now
                await self._evict(pod, f"it has waited {patience_seconds} s for a GPU: {reason}")

    async def _evict(self, pod: Pod, why: str) -> None:
        meta = pod.metadata
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name},
            "deleteOptions": {"preconditions": {"uid": meta.uid}},
        }
        path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/eviction"
        try:
            await self._cluster.client.post(path, eviction)
        except ApiError as error:
            self._cluster.events.warn(pod, "GPUEvictionFailed", str(error))
        else:
            log.info("evicted %s: %s", pod.full_name, why)
            self._cluster.events.warn(pod, "GPUEvicted", why)
