"""What a pod asks for: its dialect's resources, and then our own annotations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct

from vgpud.core.placement import Needs, Policy
from vgpud.core.pods import Ask, OptOut, Role
from vgpud.core.share import LONGEST_NAME, MOST_CARDS, Card, Request, parse_priority, parse_weight
from vgpud.core.units import (
    Size,
    parse_cores,
    parse_size,
    parse_size_or_zero,
    quoted,
    size_in_bytes,
)
from vgpud.errors import UsageError
from vgpud.kube import hami_annotations
from vgpud.kube.dialects import DIALECTS, Dialect
from vgpud.kube.objects import Container, Pod
from vgpud.kube.quantities import asked_by

T = TypeVar("T")

PREFIX = "vgpud.io/"
SETTINGS = ("memory", "cores", "max-cores", "weight", "priority", "spill")
CHOSEN_CARDS = "vgpud.io/cards"
"""On a pod, the scheduler's choice for each container. In an allocation, the container's cards."""
TRACE = "vgpud.io/traceparent"
"""On a pod, the trace that its story is to join."""


class Rules(Struct, frozen=True):
    """How one node reads a pod."""

    dialect_name: str = "hami"
    slots_per_card: int = 10
    placement: Policy | None = None
    allow_raising: bool = False
    allow_opt_out: bool = False
    allow_oversubscribe: bool = False

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.dialect_name]


class Wishes(NamedTuple):
    asks: tuple[Ask, ...]
    unheeded: tuple[str, ...]
    """What the pod says that has no effect, and why."""


def sizes_of(pod: Pod, dialect: Dialect) -> dict[str, int]:
    """How much of the lead the kubelet allocates to each container, in its order."""
    sizes = {}
    for _, container in pod.containers():
        try:
            size = asked_by(container, dialect.lead)
        except UsageError:
            size = 1  # so that the pod is met, and refused with the reason
        if size:
            sizes[container.name] = size
    return sizes


def wishes_of(pod: Pod, rules: Rules, cards: Sequence[Card]) -> Wishes:
    """Raises UsageError, which quotes what is malformed."""
    dialect, asks, unheeded = rules.dialect, [], []
    for role, container in pod.containers():
        reader = _Reader(pod, container, rules, cards)
        try:
            if size := asked_by(container, dialect.lead):
                asks.append(reader.ask(role, dialect.cards_for(size)))
            elif name := next((each for each in dialect.names if asked_by(container, each)), None):
                reader.unheeded.append(f"it gets no GPU: {name} needs {dialect.lead} beside it")
        except UsageError as error:
            raise UsageError(f"container {container.name}: {error}") from None
        unheeded += [f"container {container.name}: {each}" for each in reader.unheeded]
    known = {
        f"{PREFIX}{key}{end}" for key in SETTINGS for a in asks for end in ("", f".{a.container}")
    }
    unheeded += [
        f"{quoted(key)} is unknown: use {PREFIX} and {', '.join(SETTINGS)}, then perhaps .CONTAINER"
        for key in pod.metadata.annotations
        if asks and key.startswith(PREFIX) and key not in (*known, CHOSEN_CARDS, TRACE)
    ]
    return Wishes(tuple(asks), tuple(unheeded))


class _Reader:
    def __init__(self, pod: Pod, container: Container, rules: Rules, cards: Sequence[Card]) -> None:
        self._pod = pod
        self._container = container
        self._rules = rules
        self._cards = cards
        self.unheeded: list[str] = []

    def ask(self, role: Role, count: int) -> Ask:
        if count > MOST_CARDS:
            raise UsageError(f"it asks for {count} cards, and a container can have {MOST_CARDS}")
        dialect, opt_out = self._rules.dialect, self._opt_out()
        request = self._request(opt_out)
        usual = Needs(
            count,
            self._rules.placement or dialect.policy,
            alone_if_all_cores=True,
            needs_spare_cores=dialect.counts_slots,
            slots=self._rules.slots_per_card if dialect.counts_slots else None,
        )
        needs = hami_annotations.needs_of(self._pod.metadata.annotations, usual)
        return Ask(self._container.name, role, request, needs, opt_out)

    def _request(self, opt_out: OptOut) -> Request:
        terms = self._rules.dialect.terms(self._container, self._pod)
        cores = self._setting("cores", parse_cores, terms.cores, lambda new, old: new > old)
        ceiling = max(terms.ceiling or 0, cores) or 100
        ceiling = self._setting("max-cores", parse_cores, ceiling)
        name = f"{self._pod.full_name}/{self._container.name}"
        return Request(
            name[: LONGEST_NAME - 10],
            memory=self._setting("memory", parse_size, terms.memory, self._is_more_memory),
            cores=cores,
            max_cores=ceiling if opt_out is OptOut.NONE else 100,
            spill=self._setting("spill", parse_size_or_zero, None),
            oversubscribe=self._oversubscribes(),
            weight=self._setting("weight", parse_weight, 1.0),
            priority=self._setting(
                "priority", parse_priority, terms.priority, lambda new, old: new.rank > old.rank
            ),
        )

    def _is_more_memory(self, new: Size, old: Size) -> bool:
        sizes = (card.memory_bytes for card in self._cards)
        return any(size_in_bytes(new, each) > size_in_bytes(old, each) for each in sizes)

    def _setting(
        self,
        name: str,
        parse: Callable[[str], T],
        usual: T,
        raises: Callable[[T, T], bool] | None = None,
    ) -> T:
        annotations = self._pod.metadata.annotations
        keys = (f"{PREFIX}{name}.{self._container.name}", f"{PREFIX}{name}")
        if not (key := next((each for each in keys if each in annotations), None)):
            return usual
        try:
            value = parse(annotations[key])
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
        if raises and raises(value, usual) and not self._rules.allow_raising:
            self.unheeded.append(
                f"{key}: {quoted(annotations[key])} is more than its resources ask for, and the "
                "operator has not set allow_raising"
            )
            return usual
        return value

    def _oversubscribes(self) -> bool:
        wanted = bool(hami_annotations.is_true(self._container.variable("CUDA_OVERSUBSCRIBE")))
        if wanted and not self._rules.allow_oversubscribe:
            self.unheeded.append("CUDA_OVERSUBSCRIBE has no effect without allow_oversubscribe")
        return wanted and self._rules.allow_oversubscribe

    def _opt_out(self) -> OptOut:
        variable = self._container.variable
        if hami_annotations.is_true(variable("CUDA_DISABLE_CONTROL")):
            wanted, said = OptOut.ALL, "CUDA_DISABLE_CONTROL"
        elif variable("GPU_CORE_UTILIZATION_POLICY").lower() == "disable":
            wanted, said = OptOut.COMPUTE, "GPU_CORE_UTILIZATION_POLICY=disable"
        else:
            return OptOut.NONE
        if self._rules.allow_opt_out:
            return wanted
        self.unheeded.append(f"{said} has no effect: the operator has not set allow_opt_out")
        return OptOut.NONE
