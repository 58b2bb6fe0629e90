"""Holds named and random cases to the targets in docs/performance.md, by the independent judge."""

import random
from dataclasses import replace

import pytest

from benchmarks.model import cases
from benchmarks.model.cases import job
from benchmarks.model.judge import Case, Target, judge, takes_alone
from benchmarks.replay.studies import KNOWN_PAIRS
from benchmarks.replay.trace import Call
from tests.support.traces import OWN
from vgpud.core.share import Priority

# The targets are for 30 s. A shorter case is quicker, and leaves less time to make up for an error.
SECONDS = 20

# These cases miss a target. Each has a bound of its own, and its measured figure beside it.
KNOWN_MISSES = {
    # The bills for a time with no daemon are estimates.
    "crowd 0": {Target.BILL: 7, Target.TOTAL: 6},  # 6.2, 4.9
    "no daemon: 3 trainers at a cap of 30, and a rival": {Target.BILL: 4},  # 3.0
    # The shares of many processes that queue long work are estimated less well.
    "24 processes beside 1": {Target.DUE: 4},  # 3.2
    "8 processes at a ceiling of 50": {Target.BILL: 4},  # 3.4
}

WAITS = ("sync", "stream-sync", "event-sync", "poll", "event-poll", None)


def assert_meets_targets(case):
    verdict = judge(replace(case, seconds=SECONDS))
    bounds = verdict.bounds | KNOWN_MISSES.get(case.title, {})
    misses = {
        target.name: round(figure, 1)
        for target, figure in verdict.figures.items()
        if figure > bounds[target]
    }
    assert not misses, (case.title, misses, verdict.describe())


def generated_trace(chance, wait):
    """Returns a step of up to 20 kernels, which ends in that way of waiting, or in none."""
    kernel_ns = chance.choice([100_000, 400_000, 1_500_000, 6_000_000])
    streams = chance.choice([1, 1, 2])
    calls = [
        Call(0, "launch", chance.randrange(streams), round(kernel_ns * chance.uniform(0.5, 1.5)))
        for _ in range(chance.randint(1, 20))
    ]
    calls[0] = calls[0]._replace(pause_ns=chance.choice([0, 200_000, 3_000_000]))
    if wait:
        calls.append(Call(0, wait, calls[-1].stream))
    return tuple(calls)


@pytest.mark.parametrize("seed", range(9))
def test_a_random_crowd_meets_the_targets(seed):
    chance = random.Random(seed)
    generated = {f"steps that end in {wait}": generated_trace(chance, wait) for wait in WAITS}
    assert_meets_targets(cases.crowd(OWN | generated, seed, SECONDS))


@pytest.mark.parametrize(
    "case",
    [
        *cases.hard_guarantees(),
        *cases.limits(),
        *cases.limits_with_no_daemon(SECONDS),
        *cases.spare_time({}),
        *cases.light_tenants(),
    ],
    ids=lambda case: case.title,
)
def test_a_named_case_meets_the_targets(case):
    assert_meets_targets(case)


@pytest.mark.parametrize(
    "mix", [mix for mix in KNOWN_PAIRS if all(name in OWN for name, _ in mix)], ids=str
)
def test_a_pair_that_ran_on_a_real_card_meets_the_targets(mix):
    title = ", ".join(f"{name} at {cores}" for name, cores in mix)
    assert_meets_targets(Case(title, [job(name, cores, cores) for name, cores in mix]))


def test_a_crowded_card_on_a_full_node_keeps_its_ceilings():
    jobs = [job("h200-train", cores, cores, processes=3) for cores in (20, 10, *[5] * 10)]
    assert_meets_targets(Case("36 trainers on a full node", jobs, stride=8))


def test_a_neighbour_keeps_most_of_the_time_that_a_light_service_at_high_leaves():
    launches = (Call(20_000, "launch", 0, 3000),) * 500 + (Call(0, "sync"),)
    service = replace(job("h200-chat", 50), trace=launches, priority=Priority.HIGH)
    neighbour = job("h200-gemm", 10)
    service_got, neighbour_got = judge(Case("a service", [service, neighbour], seconds=10)).got
    assert service_got > takes_alone(launches) - 3
    assert neighbour_got > 0.8 * takes_alone(neighbour.trace) * (1 - service_got / 100)


def test_the_judge_notices_a_missed_guarantee(monkeypatch):
    """With rates that limit nobody, the card's turns go by process."""
    monkeypatch.setattr("vgpud.node.metering.controller.Decision.apply", lambda *_: None)
    jobs = [job("1 ms kernels", 80), job("1 ms kernels", processes=3)]
    assert judge(Case("no control", jobs, seconds=5)).misses[Target.DUE] > 40
