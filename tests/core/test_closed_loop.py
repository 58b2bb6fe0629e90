"""The controller against a model of a card, on simulated time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vgpud.core.attribution import Activity, own_parts
from vgpud.core.control import Memory, Observed, decide
from vgpud.core.manners import Manners
from vgpud.core.share import Card, Priority, Share
from vgpud.node.steering import MOST_TURNS

CARD = Card("GPU-a", "a", 100)


def one_tick(allowed, wants):
    """Each tenant keeps work on the card until it has what it wants, or what its shim allows."""
    goals = [min(rate, want) for rate, want in zip(allowed, wants, strict=True)]
    busy = list(goals)
    for _ in range(30):
        own = [part for [part] in own_parts([[Activity(busy=each)] for each in busy])]
        busy = [min(1, goal / part) for goal, part in zip(goals, own, strict=True)]
    used = [each * part for each, part in zip(busy, own, strict=True)]
    # A tenant is idle for as long as its own code takes to produce the work that it got done.
    idle = [use * (1 / want - 1) if want else 1 for use, want in zip(used, wants, strict=True)]
    return used, [
        Activity(busy=b, waited=b, slept=max(0, 1 - b - i)) for b, i in zip(busy, idle, strict=True)
    ]


@st.composite
def tenants(draw):
    shares, left = [], 100
    for _ in range(draw(st.integers(1, 4))):
        cores = draw(st.integers(0, left))
        left -= cores
        ceiling = draw(st.integers(max(cores, 1), 100))
        shares.append(Share(CARD.uuid, 1, cores, ceiling, draw(st.sampled_from([0.5, 1, 4]))))
    return shares, [draw(st.sampled_from([0, 1, 1])) for _ in shares]


@settings(max_examples=40)
@given(tenants(), st.integers(1, MOST_TURNS))
def test_ceilings_and_guarantees_hold_and_no_usable_time_is_left_idle(case, ticks):
    shares, wants = case
    memory, allowed = Memory(), [share.max_cores / 100 for share in shares]
    for _ in range(30 // ticks):
        used, activities = one_tick(allowed, wants)
        observed = {str(n): Observed(share, {0: activities[n]}) for n, share in enumerate(shares)}
        memory, terms = decide(memory, CARD, observed, min(1, sum(used)), ticks)
        allowed = [each.rate for each in terms.values()]
        assert all(
            s.cores / 100 <= rate <= s.max_cores / 100
            for s, rate in zip(shares, allowed, strict=True)
        )
    for share, want, use in zip(shares, wants, used, strict=True):
        assert use >= want * share.cores / 100 - 0.02
    usable = sum(want * share.max_cores / 100 for share, want in zip(shares, wants, strict=True))
    assert sum(used) == pytest.approx(min(1, usable), abs=0.02)


@pytest.mark.parametrize(("cores", "expected"), [(10, Manners.YIELDING), (60, Manners.NONE)])
def test_a_low_tenant_gives_way_only_while_it_has_its_guarantee(cores, expected):
    observed = {
        "high": Observed(
            Share(CARD.uuid, 1, 40, 40, priority=Priority.HIGH), {0: Activity(busy=0.2, clean=0.2)}
        ),
        "low": Observed(
            Share(CARD.uuid, 1, cores, 100, priority=Priority.LOW), {0: Activity(0.4, 0.4, 0, 1)}
        ),
    }
    memory = Memory()
    for _ in range(50):
        memory, terms = decide(memory, CARD, observed, 0.6)
    assert terms["low"].manners is expected
