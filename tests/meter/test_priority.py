"""Tests on the model of a card that tenants yield when they should, and no more than that."""

import random
import re
import statistics
from pathlib import Path

import pytest

from benchmarks.accuracy.stage import Scene
from benchmarks.latency import scenes
from benchmarks.model import stage
from benchmarks.replay.trace import Call
from benchmarks.report import percentile
from tests.support.traces import OWN, kernels, watch
from vgpud.core.injection.containers import DEMAND
from vgpud.core.share import Priority
from vgpud.store import layout

SERVICES, NEIGHBOURS = scenes.services(OWN), scenes.neighbours(OWN)
REQUEST = kernels(0.5, 10)
STEADY = kernels(1)[:-1]
# These traces take this percentage of the card when they are alone and have no shim.
GEMM_ALONE = 95
TRAIN_ALONE = 71


def published(service, neighbour):
    """Returns the p99 and the part kept that docs/performance.md gives for the two."""
    lines = (Path(__file__).parents[2] / "docs/performance.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")] for line in lines if line[:1] == "|"]
    heading = next(row for row in rows if row[1] == "With priority")
    row = next(row for row in rows if row[1].replace("`", "") == service)
    figures = re.findall(r"[\d.]+", row[heading.index(neighbour)])
    return float(figures[0]), float(figures[-1]) / 100


# These cover every row and column whose traces are in the repository, and their worst cells.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "neighbour"),
    [
        ("5 ms in every 25", "h200-train"),
        ("5 ms in every 25", "three that sleep"),
        ("5 ms in every 10", "1 ms kernels"),
        ("h200-decode in every 8 ms", "h200-train"),
        ("h200-decode in every 8 ms", "1 ms kernels"),
        ("h200-decode in every 8 ms", "three that sleep"),
        ("h200-bert in every 25 ms", "h200-train"),
        ("h200-bert in every 25 ms", "1 ms kernels"),
        ("h200-vision in every 20 ms", "three that sleep"),
    ],
)
def test_a_service_and_its_neighbours_get_the_published_figures(service, neighbour):
    players = SERVICES[service], NEIGHBOURS[neighbour]
    alone = stage.play(Scene(players[:1], 15, library=""))
    together = stage.play(Scene((players[0], *players[1]), 15))
    throughput_alone = sum(
        stage.play(Scene((player,), 2, library="")).throughput(0) for player in players[1]
    )
    throughput = sum(together.throughput(1 + i) for i in range(len(players[1])))
    p99, kept = published(service, neighbour)
    assert percentile(together.latencies[0], 99) < 1.05 * p99 * percentile(alone.latencies[0], 99)
    assert throughput / throughput_alone / (1 - together.share(0) / 100) > kept - 0.02


def shares(model, tenants, seconds):
    """Returns the percentage of the card's time that each tenant gets in the next seconds."""
    before = [tenant.gpu_seconds() for tenant in tenants]
    model.run(seconds)
    return [
        100 * (tenant.gpu_seconds() - start) / seconds
        for tenant, start in zip(tenants, before, strict=True)
    ]


@pytest.mark.parametrize(
    ("calls", "alone"),
    [
        ((Call(90_000, "launch", 0, 13_000),), 14.4),
        ((Call(100_000, "launch", 0, 40_000),), 40),
        ((*[Call(100_000, "launch", 0, 45_000)] * 400, Call(0, "sync")), 45),
        (OWN["h200-train"], 71),
    ],
    ids=["light, never waiting", "heavier, never waiting", "waiting rarely", "training"],
)
def test_a_high_tenant_that_its_host_holds_back_leaves_the_card_to_others(card, calls, alone):
    model = card()
    high, low = pair(model, calls, 0, OWN["h200-gemm"])
    high_got, low_got = shares(model, (high, low), 3)
    assert high_got > 0.9 * alone
    assert low_got > 0.7 * GEMM_ALONE * (1 - high_got / 100)


def test_a_service_that_never_waits_lets_a_trainer_queue_its_work(card):
    model = card()
    _, trainer = pair(model, kernels(0.5, 4)[:-1], 50_000, OWN["h200-train"])
    assert watch(model, trainer, 2).got > 0.9 * TRAIN_ALONE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least", "least_in_all"), [("h200-bert", 45.5, 62), ("h200-vision", 12, 70)]
)
def test_a_guarantee_is_met_in_a_crowd_without_idling_the_card(card, name, least, least_in_all):
    model = card()
    service, trainers = model.admit(50, 100), model.admit(10, 100)
    service.start(OWN[name])
    for seed in range(4):
        trainers.start(OWN["h200-train"], seed=seed)
    model.run(8)
    got = shares(model, (service, trainers), 4)
    assert got[0] > least
    assert sum(got) > least_in_all


def pair(model, calls=REQUEST, period_us=25_000, low_calls=STEADY, low_cores=10):
    high = model.admit(20, 100, priority=Priority.HIGH)
    low = model.admit(low_cores, 100, priority=Priority.LOW)
    high.start(calls, period_us=period_us)
    low.start(low_calls)
    model.run(2)
    return high, low


def median_ms(model, service, seconds=2):
    served = len(service.latencies)
    model.run(seconds)
    return 1e3 * statistics.median(service.latencies[served:])


@pytest.mark.parametrize(
    ("calls", "alone_ms"),
    [
        ((*REQUEST[:-1], Call(0, "poll")), 5.5),
        ((*REQUEST[:-1], Call(3_000_000, "event-sync")), 5.0),
        ((Call(100_000, "launch", 0, 900_000), Call(0, "stream-sync")) * 5, 5.0),
        ((Call(5000, "launch", 0, 20_000), Call(0, "stream-sync")) * 160, 5.0),
    ],
    ids=["polling", "host work first", "five waits", "a wait for each short kernel"],
)
def test_however_a_service_waits_it_goes_first_and_then_lets_go(card, calls, alone_ms):
    model = card()
    service, trainer = pair(model, calls)
    assert median_ms(model, service) < alone_ms + 1.5
    assert watch(model, trainer, 2).got > 65


def test_the_demand_of_a_service_that_never_waits_expires(card):
    model = card()
    _, trainer = pair(model, REQUEST[:-1])
    assert watch(model, trainer, 3).got > 65


@pytest.mark.parametrize("cores", [0, 10, 40, 55])
@pytest.mark.parametrize("calls", [STEADY, OWN["h200-train"]], ids=["steady", "training"])
def test_a_guarantee_holds_beside_a_service_that_never_pauses(card, cores, calls):
    model = card()
    high, low = pair(model, REQUEST, 0, calls, cores)
    switched_before = model.switching_seconds
    high_got, low_got = shares(model, (high, low), 30)
    due = cores * (1 - (model.switching_seconds - switched_before) / 30)
    assert low_got > max(0.5, due - min(3, 0.15 * cores))
    assert high_got > 19


@pytest.mark.parametrize("kernel_ms", [0.2, 1, 5])
@pytest.mark.parametrize("cores", [10, 30])
def test_a_high_tenant_with_a_long_queue_gets_the_spare_time(card, kernel_ms, cores):
    model = card()
    high, low = pair(model, kernels(kernel_ms)[:-1], 0, STEADY, cores)
    high_got, low_got = shares(model, (high, low), 8)
    assert low_got > cores - 3
    assert high_got > 90 - cores


@pytest.mark.parametrize("kernel_ms", [0.2, 0.5, 1, 2, 5, 20])
def test_guarantees_hold_again_soon_after_a_high_tenant_with_a_long_queue_starts(card, kernel_ms):
    model = card()
    neighbours = [model.admit(40, 100, priority=Priority.LOW) for _ in range(2)]
    for neighbour in neighbours:
        neighbour.start(STEADY)
    model.run(2)
    model.admit(10, 100, priority=Priority.HIGH).start(kernels(kernel_ms)[:-1])
    model.run(1.1)
    # While the newcomer still has work queued, each of the three gets only every third turn.
    assert min(shares(model, neighbours, 0.6)) > 40 - 3


def lie(model, tenant, ahead_ns):
    demand = layout.Demand(1, model.now_ns + ahead_ns)
    (tenant.files.path / DEMAND).write_bytes(bytes(demand) * layout.DEMAND_SLOTS)
    model.step()


@pytest.mark.parametrize(
    ("calls", "cores", "least"),
    [(STEADY, 0, 0.5), (STEADY, 10, 10), (STEADY, 60, 58), (OWN["h200-chat"], 10, 3.5)],
)
def test_a_guarantee_holds_beside_a_false_demand(card, calls, cores, least):
    model = card()
    high, low = pair(model, kernels(0.1), 1_000_000, calls, cores)
    got = watch(model, low, 15, lambda: lie(model, high, 900_000_000)).got
    assert got >= least
    assert low.meter.measurement.totals.yielded_ns > 1e9


def test_garbage_and_a_demand_that_reaches_too_far_cost_a_neighbour_nothing(card):
    model, generator = card(), random.Random(1)
    high, low = pair(model, kernels(0.1), 1_000_000)

    def scramble():
        (high.files.path / DEMAND).write_bytes(generator.randbytes(generator.randrange(3000)))
        model.step()

    assert watch(model, low, 2, scramble).got > 95
    assert watch(model, low, 2, lambda: lie(model, high, 10**12)).got > 95


@pytest.mark.parametrize("ticks", [True, False], ids=["with a daemon", "with none"])
def test_a_service_that_is_killed_in_a_wait_holds_nobody(card, ticks):
    model = card()
    high, low = pair(model, kernels(50), 0)
    high.kill()
    model.run(0.2 if ticks else 1, ticks=ticks)
    assert watch(model, low, 1, lambda: model.step(ticks=ticks)).got > (60 if ticks else 9)


def test_waits_are_counted_and_bills_stay_true(card):
    model = card()
    high, low = pair(model)
    before = high.meter.waited_ns, low.meter.waited_ns, len(high.latencies), high.billed_seconds
    got, billed = watch(model, low, 5)
    assert billed == pytest.approx(got, abs=2)
    # The service uses 20% of the card, and a bill is due to be within 3 points.
    assert 100 * (high.billed_seconds - before[3]) / 5 == pytest.approx(20, abs=3)
    late = sum(latency - 0.005 for latency in high.latencies[before[2] :])
    # What is missing from the bill is counted as waiting, so this has the same tolerance.
    assert (high.meter.waited_ns - before[0]) / 1e9 == pytest.approx(late, abs=0.03 * 5)
    assert (low.meter.waited_ns - before[1]) / 5e7 == pytest.approx(100 - got, abs=4)


def test_equals_wait_for_each_other_and_read_no_demands(card):
    model = card()
    tenants = [model.admit(40, 100) for _ in "ab"]
    tenants[0].start(STEADY)
    model.run(2)
    assert tenants[0].meter.waiting < 0.01
    tenants[1].start(STEADY)
    model.run(4)
    for tenant in tenants:
        assert tenant.meter.waiting == pytest.approx(0.53, abs=0.04)
        files = (tenant.files.path / "priority").iterdir()
        assert [(file.name, file.stat().st_size) for file in files] == [("demand", 0)]
