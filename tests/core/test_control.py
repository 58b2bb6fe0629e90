import itertools
import math
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgpud.core import quadrature
from vgpud.core.attribution import Activity, own_parts
from vgpud.core.control import Memory, Observed, decide
from vgpud.core.fairness import Demand, rates
from vgpud.core.hidden import hidden_bytes
from vgpud.core.share import Card, Priority, Share

CARD = Card("GPU-a", "a", 100)
FLAT_OUT, IDLE = Activity(busy=1, waited=1), Activity()


def tenant(cores, max_cores, activity, memory=10, **more):
    return Observed(Share(CARD.uuid, memory, cores, max_cores, **more), {"process": activity})


def settled(utilization, **tenants):
    memory = Memory()
    for _ in range(100):
        memory, terms = decide(memory, CARD, tenants, utilization)
    return terms


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_own_is_the_mean_of_one_over_those_with_work(presence):
    for index, [own] in enumerate(own_parts([[Activity(busy=p)] for p in presence])):
        rivals = presence[:index] + presence[index + 1 :]
        exact = sum(
            math.prod(p if on else 1 - p for p, on in zip(rivals, state, strict=True))
            / (1 + sum(state))
            for state in itertools.product((0, 1), repeat=len(rivals))
        )
        assert own == pytest.approx(exact, abs=0.001)


def test_processes_that_rest_together_are_known_to_meet():
    [parts] = own_parts([[Activity(busy=0.3, slept=0.7)] * 3])
    [apart] = own_parts([[Activity(busy=0.3)] * 3])
    assert 1 / 3 < parts[0] < 0.5 < 0.7 < apart[0]


def test_two_busy_processes_are_each_charged_half_of_what_they_measure():
    terms = settled(1.0, a=tenant(50, 50, FLAT_OUT), b=tenant(50, 50, FLAT_OUT))
    assert terms["a"].own["process"] * terms["a"].fit == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("utilization", "fit"), [(0.4, 0.4), (0.01, 0.2), (None, 1)])
def test_claims_are_scaled_to_what_the_card_did(utilization, fit):
    assert settled(utilization, a=tenant(50, 50, FLAT_OUT))["a"].fit == pytest.approx(fit, abs=0.01)


def test_work_that_nvml_reports_late_is_not_forgiven():
    memory = Memory()
    for tick in range(60):
        memory, terms = decide(memory, CARD, {"a": tenant(50, 50, FLAT_OUT)}, float(tick >= 10))
        assert terms["a"].fit > 0.99


def test_idle_time_is_lent_and_the_lender_keeps_its_floor():
    terms = settled(1.0, lender=tenant(70, 70, IDLE), borrower=tenant(30, 100, FLAT_OUT))
    assert terms["borrower"].rate > 0.99
    assert terms["lender"].rate == 0.7
    terms = settled(1.0, lender=tenant(70, 70, FLAT_OUT), borrower=tenant(30, 100, FLAT_OUT))
    assert terms["borrower"].rate == pytest.approx(0.3)


def test_lent_time_goes_by_weight():
    terms = settled(1.0, a=tenant(0, 100, FLAT_OUT, weight=1), b=tenant(0, 100, FLAT_OUT, weight=3))
    assert (terms["a"].rate, terms["b"].rate) == pytest.approx((0.25, 0.75))


@pytest.mark.parametrize(("activity", "polite"), [(FLAT_OUT, True), (IDLE, False)])
def test_tenants_are_polite_only_while_a_higher_priority_works(activity, polite):
    terms = settled(
        1.0, high=tenant(20, 20, activity, priority=Priority.HIGH), other=tenant(20, 100, FLAT_OUT)
    )
    assert (terms["high"].manners, terms["other"].manners) == (False, polite)


def test_only_a_tenant_with_the_card_to_itself_goes_unmetered():
    assert not settled(1.0, a=tenant(0, 100, FLAT_OUT, memory=100))["a"].metered
    assert not settled(1.0, a=tenant(100, 100, FLAT_OUT))["a"].metered
    assert settled(1.0, a=tenant(50, 50, FLAT_OUT, memory=100))["a"].metered
    assert settled(1.0, a=tenant(100, 100, FLAT_OUT), b=tenant(0, 100, IDLE))["a"].metered


@st.composite
def demands(draw):
    made, left = [], 100
    for _ in range(draw(st.integers(1, 8))):
        floor = draw(st.integers(0, left))
        left -= floor
        ceiling = draw(st.integers(max(floor, 1), 100))
        made.append(
            Demand(floor / 100, ceiling / 100, draw(st.floats(0.01, 10_000)), draw(st.floats(0, 3)))
        )
    return made


@given(demands())
def test_rates_keep_floors_and_ceilings_and_waste_nothing(asked):
    granted = rates(asked)
    assert all(
        each.floor <= rate <= each.ceiling for each, rate in zip(asked, granted, strict=True)
    )
    taken = sum(min(each.want, rate) for each, rate in zip(asked, granted, strict=True))
    assert taken == pytest.approx(
        min(1, sum(min(each.want, each.ceiling) for each in asked)), abs=1e-6
    )


@pytest.mark.parametrize(
    ("nvml", "held", "managed", "believed", "expected"),
    [
        (900, 600, 0, 250, 300),
        (500, 600, 0, 250, 0),
        (400, 600, 500, 300, 300),
        (950, 600, 500, 300, 350),
    ],
)
def test_hidden_memory(nvml, held, managed, believed, expected):
    assert hidden_bytes(nvml, held, managed, believed) == expected


def test_overcommitted_guarantees_shrink_together_and_an_idle_tenant_costs_nothing():
    busy = [Demand(0.9, 1.0, 1, 1.0), Demand(0.3, 0.3, 5, 1.0), Demand(0.0, 1.0, 1, 1.0)]
    assert rates(busy) == pytest.approx([0.75, 0.25, 0])
    assert rates([*busy[:2], Demand(0.8, 0.8, 1, 0.0)])[:2] == pytest.approx([0.75, 0.25])


@given(st.lists(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), max_size=30), max_size=30))
def test_few_points_give_the_integral_that_many_do(tenants):
    groups = [[Activity(busy=busy, slept=slept) for busy, slept in each] for each in tenants]
    with mock.patch.object(quadrature, "rule", lambda _, rule=quadrature.rule: rule(100)):
        exact = own_parts(groups)
    for got, wanted in zip(own_parts(groups), exact, strict=True):
        assert got == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("rivals", [0, 1, 9, 299])
def test_equal_rivals_split_the_card(rivals):
    assert own_parts([[Activity(busy=1.0)]] * (rivals + 1))[0] == pytest.approx(
        [1 / (rivals + 1)], rel=0.01
    )
