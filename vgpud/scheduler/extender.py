"""Filter, prioritize and bind. The first two are advice; bind checks again, and decides."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

import anyio
import anyio.lowlevel

from vgpud import spans
from vgpud.core import pods, spill
from vgpud.core.needs import Policy
from vgpud.core.placement import links_among
from vgpud.core.pods import Ask
from vgpud.core.units import quoted
from vgpud.errors import AdmissionError
from vgpud.kube import offers
from vgpud.kube.asks import CHOSEN_CARDS, TRACE
from vgpud.kube.client import ApiError, Client
from vgpud.kube.mirror import Mirror
from vgpud.kube.objects import Node, Pod, ResourceQuota
from vgpud.scheduler import books, claims, quotas
from vgpud.scheduler.books import Book, Books

log = logging.getLogger(__name__)

NODE_POLICY = "hami.io/node-scheduler-policy"
TOP_SCORE = 10
MOST_REMEMBERED = 1024
# For the watch to show a pod that we have bound.
ASSUMED_SECONDS = 60.0
TIDY_SECONDS = 0.05


class _Question:
    """One pod, to be held against many nodes. What nodes have in common is worked out once."""

    def __init__(self, pod: Pod, allowance: quotas.Allowance | None) -> None:
        self._pod = pod
        self._allowance = allowance
        self._totals = list(claims.totals_of(pod).items())
        self._asks: dict[claims.Reading, Sequence[Ask] | str] = {}
        self._spills: dict[claims.Reading | None, int] = {}

    def asks_on(self, book: Book) -> Sequence[Ask] | str:
        if not (reading := book.reading):
            return book.problem or ()
        if (asks := self._asks.get(reading)) is None:
            asks = claims.asks_under(self._pod, reading)
            if not isinstance(asks, str):
                demand = quotas.least_demand(asks, claims.cards_of(reading))
                self._spills[reading] = demand.spill_bytes
                asks = (self._allowance and self._allowance.refusal(demand)) or asks
            self._asks[reading] = asks
        return asks

    def refusal_on(self, book: Book) -> str | None:
        """A node with no vgpud is judged by its totals alone, as the stock scheduler would."""
        if isinstance(asks := self.asks_on(book), str):
            return asks
        tally = book.tally
        if asks and (reason := pods.refusal_of(asks, tally.rooms)):
            return reason
        if book.offer and (wanted := self._spills.get(book.reading)):
            promised = spill.total(room.promised for room in tally.rooms)
            if reason := spill.refusal(wanted, promised, book.offer.spill_budget_bytes):
                return reason
        for name, amount in self._totals:
            if amount > tally.spare.get(name, 0):
                return f"has too little {name}" if name in tally.spare else f"has no {name}"
        return None


class Extender:
    def __init__(self, client: Client, node_policy: Policy) -> None:
        self._client = client
        self._node_policy = node_policy
        self.books = Books()
        unfinished = "status.phase!=Succeeded,status.phase!=Failed"
        self.nodes = Mirror(
            client, "/api/v1/nodes", Node, self.books.node_changed, "", books.trimmed
        )
        self.pods = Mirror(
            client, "/api/v1/pods", Pod, self.books.pod_changed, unfinished, claims.trimmed
        )
        self.quotas = Mirror(
            client, "/api/v1/resourcequotas", ResourceQuota, lambda *_: None, "", quotas.trimmed
        )
        self._filtered: dict[str, Pod] = {}
        """Bind is told only a pod's name, and the watch may lag."""
        self._has_caught_up = False

    @property
    def problem(self) -> str | None:
        """While a watch is down, our books may lack a pod."""
        problem = self.nodes.problem or self.pods.problem or self.quotas.problem
        if problem:
            return f"vgpud can't follow the API server: {problem}"
        return None if self._has_caught_up else "vgpud is reading the cluster"

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for mirror in (self.nodes.run, self.pods.run, self.quotas.run):
                tasks.start_soon(mirror)
            while True:
                await anyio.sleep(TIDY_SECONDS)
                if self.nodes.has_listed and self.pods.has_listed:
                    await self._tidy()
                    self._has_caught_up = True

    async def _tidy(self) -> None:
        while self.books.stale:
            if book := self.books.by_node.get(self.books.stale.pop()):
                _ = book.tally
            await anyio.lowlevel.checkpoint()
        for uid, nodes in list(self.books.assumed.items()):
            for name, at in list(nodes.items()):
                if anyio.current_time() - at > ASSUMED_SECONDS and not self.pods.problem:
                    self.books.forget(uid, name)

    def _allowance(self, pod: Pod) -> quotas.Allowance | None:
        namespace = pod.metadata.namespace
        found = [
            each for each in self.quotas.items.values() if each.metadata.namespace == namespace
        ]
        return quotas.Allowance(found, self.books.used_in(namespace)) if found else None

    def _check_ready(self) -> None:
        if self.problem:
            raise AdmissionError(self.problem)

    def filter(self, whole: Pod, names: Sequence[str]) -> dict[str, str]:
        """The nodes that will not do, and why."""
        self._filtered.pop(whole.metadata.uid, None)
        pod = claims.trimmed(whole)
        self._filtered[whole.metadata.uid] = pod or Pod()
        if len(self._filtered) > MOST_REMEMBERED:
            del self._filtered[next(iter(self._filtered))]
        if not pod:
            return {}
        self._check_ready()
        if not isinstance(policy := self._policy_of(pod), Policy):
            return dict.fromkeys(names, policy)
        question, unknown = _Question(pod, self._allowance(pod)), Book()
        by_node = self.books.by_node
        found = ((name, question.refusal_on(by_node.get(name, unknown))) for name in names)
        return {name: reason for name, reason in found if reason}

    def _policy_of(self, pod: Pod) -> Policy | str:
        text = pod.metadata.annotations.get(NODE_POLICY, "")
        try:
            return Policy(text.strip().lower() or self._node_policy)
        except ValueError:
            return f"{NODE_POLICY}: {quoted(text)} is not accepted: use binpack or spread"

    def prioritize(self, whole: Pod, names: Sequence[str]) -> dict[str, int]:
        if not (pod := claims.trimmed(whole)):
            return dict.fromkeys(names, 0)
        question, unknown = _Question(pod, None), Book()
        sign = -1 if self._policy_of(pod) is Policy.SPREAD else 1
        found = [self.books.by_node.get(name, unknown) for name in names]
        merits = _scaled([sign * book.tally.fullness for book in found])
        links = _scaled([_best_links(question.asks_on(book), book) for book in found])
        if any(links):
            merits = [
                0.8 * first + 0.2 * second for first, second in zip(links, merits, strict=True)
            ]
        # Rounded down, so that only the best have the top score.
        return {name: int(TOP_SCORE * merit) for name, merit in zip(names, merits, strict=True)}

    async def bind(self, namespace: str, name: str, uid: str, node: str) -> None:
        pod = self.pods.items.get(uid) or self._filtered.get(uid)
        about = {"k8s.namespace.name": namespace, "k8s.pod.name": name, "k8s.node.name": node}
        with spans.under(pod.metadata.annotations.get(TRACE) if pod else None, "bind", about):
            await self._bind(pod, namespace, name, uid, node)

    async def _bind(self, pod: Pod | None, namespace: str, name: str, uid: str, node: str) -> None:
        """Nothing awaits between the check and the promise, so no card is promised twice."""
        if pod is None:
            raise AdmissionError("vgpud has not seen this pod yet")
        if pod.spec.node_name:
            raise AdmissionError(f"the pod is already on {pod.spec.node_name}")
        was_assumed = node in self.books.assumed.get(uid, ())
        annotations = self._promise(pod, node) if pod.metadata.uid else {}
        parent = spans.current() if annotations else ""
        story = {TRACE: parent} if parent else {}
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": name, "uid": uid, "annotations": annotations | story},
            "target": {"kind": "Node", "name": node},
        }
        try:
            await self._client.post(f"/api/v1/namespaces/{namespace}/pods/{name}/binding", binding)
        except ApiError as error:
            # With no answer, or a server's failure, the Binding may have been made all the same.
            refused = HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.INTERNAL_SERVER_ERROR
            if refused and not was_assumed:
                self.books.forget(uid, node)
            raise AdmissionError(str(error)) from None
        log.info("bound %s/%s to %s %s", namespace, name, node, annotations)

    def _promise(self, pod: Pod, node: str) -> dict[str, str]:
        self._check_ready()
        book, uid = self.books.by_node.get(node, Book()), pod.metadata.uid
        if node in self.books.assumed.get(uid, ()):
            # The last Binding got no answer: the same again.
            notes = book.pods[uid].metadata.annotations
            annotations = {key: notes[key] for key in notes.keys() & {CHOSEN_CARDS}}
        else:
            annotations = self._choose(pod, book)
        self.books.assume(pod, node, annotations, anyio.current_time())
        return annotations

    def _choose(self, pod: Pod, book: Book) -> dict[str, str]:
        allowance = self._allowance(pod)
        question = _Question(pod, allowance)
        if reason := question.refusal_on(book):
            raise AdmissionError(f"the node has changed: it {reason}")
        asks = question.asks_on(book)
        if not asks or isinstance(asks, str):
            return {}
        planned = pods.plan(asks, book.tally.rooms)
        if allowance and (
            reason := allowance.refusal(quotas.demand_of(pods.held_by(asks, planned)))
        ):
            raise AdmissionError(reason)
        return offers.choice_of(planned)


def _scaled(values: Sequence[float]) -> list[float]:
    least, span = min(values, default=0), max(values, default=0) - min(values, default=0)
    return [(each - least) / span if span else 0.0 for each in values]


def _best_links(asks: Sequence[Ask] | str, book: Book) -> int:
    """Under `topology-aware`, how well joined the pod's cards would be on this node."""
    if isinstance(asks, str) or not any(a.needs.spares_links and a.needs.count > 1 for a in asks):
        return 0
    rooms = {room.card.uuid: room for room in book.tally.rooms}
    with suppress(AdmissionError):
        sets = pods.plan(asks, book.tally.rooms).values()
        return sum(links_among([rooms[share.uuid] for share in shares]) for shares in sets)
    return 0
