import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgpud.core.placement import Needs, NoRoomError, Policy, place
from vgpud.core.pods import Ask, Role, peak_of, plan, refusal_of
from vgpud.core.room import Load, Room
from vgpud.core.share import Card, Request
from vgpud.core.units import GIB, Bytes


def rooms(*used_gib):
    """Pairs are joined by NVLink, and each four are on a NUMA node."""
    count = len(used_gib)

    def card(n):
        links = {
            f"GPU-{m}": 200 if m // 2 == n // 2 else 30 if m // 4 == n // 4 else 10
            for m in range(count)
        }
        del links[f"GPU-{n}"]
        return Card(f"GPU-{n}", "a", 16 * GIB, numa_node=n // 4, links=links)

    return [Room(card(n), Load(gib * GIB, 0, int(gib > 0))) for n, gib in enumerate(used_gib)]


def chosen(used, gib=4, cores=0, **needs):
    shares = place(Request("t", Bytes(gib * GIB), cores), rooms(*used), Needs(**needs))
    return sorted(int(share.uuid[4:]) for share in shares)


def ask(name, role, gib, count=1):
    return Ask(name, role, Request(name, Bytes(gib * GIB)), Needs(count))


def test_policies_and_links():
    assert chosen([2, 14, 8, 1]) == [3]
    assert chosen([2, 14, 8, 1], policy=Policy.BINPACK) == [2]
    assert chosen([0, 14, 8, 8], count=2) == [2, 3]
    assert chosen([0, 14, 0, 14, 0, 14], count=2) == [0, 2]
    assert chosen([0, 0, 8], spares_links=True) == [2]
    assert chosen([1, 0, 1], alone=True, policy=Policy.BINPACK) == [1]
    assert chosen([14, 0, 0, 0, *[0] * 12], count=8) == list(range(4, 12))


@pytest.mark.parametrize(
    ("used", "needs", "reason"),
    [
        ([13, 14], {}, "needs 4 GiB on one card; the most free is 3 GiB"),
        ([0], {"count": 2}, "needs 2 distinct cards; the node has 1"),
        ([0, 14], {"count": 2}, "needs 2 cards; 1 is short of memory"),
        ([14, 14, 14, 0, 0], {"count": 2, "one_numa_node": True}, "on one NUMA node"),
        ([1], {"slots": 1}, "at the most containers"),
        ([0], {"types": ("t4",)}, "ruled out"),
    ],
)
def test_a_refusal_says_why(used, needs, reason):
    with pytest.raises(NoRoomError, match=reason):
        chosen(used, **needs)


def test_a_pod_takes_its_peak():
    steps = [ask(f"i{n}", Role.INIT, 10) for n in range(3)] + [ask("app", Role.APP, 2)]
    assert peak_of(steps, plan(steps, rooms(0, 0))) == {"GPU-0": Load(10 * GIB, 0, 1)}
    beside = [ask("side", Role.SIDECAR, 4), ask("init", Role.INIT, 10), ask("app", Role.APP, 8)]
    assert peak_of(beside, plan(beside, rooms(0))) == {"GPU-0": Load(14 * GIB, 0, 2)}
    with pytest.raises(NoRoomError, match="init"):
        plan(beside, rooms(3))


def test_a_pod_that_spreading_would_shut_out_is_packed():
    asks = [ask(name, Role.APP, gib) for name, gib in zip("abcde", (8, 8, 6, 5, 5), strict=True)]
    assert {load.memory_bytes for load in peak_of(asks, plan(asks, rooms(0, 0))).values()} == {
        16 * GIB
    }


containers = st.tuples(st.sampled_from(Role), st.integers(1, 12), st.integers(1, 2))


@given(st.lists(st.lists(containers, min_size=1, max_size=4), max_size=10))
def test_at_no_moment_of_any_pods_life_is_a_card_overfull(pods):
    left, worst = rooms(0, 0, 0), dict.fromkeys(("GPU-0", "GPU-1", "GPU-2"), 0)
    for pod in pods:
        asks = [ask(str(n), *each) for n, each in enumerate(pod)]
        asks.sort(key=lambda each: each.role is Role.APP)
        try:
            planned = plan(asks, left)
        except NoRoomError:
            assert refusal_of(asks, left)
            continue
        assert refusal_of(asks, left) is None
        left = [room.taking(peak_of(asks, planned)) for room in left]
        for uuid in worst:
            now = most = 0
            for each in asks:
                here = sum(s.memory_bytes for s in planned[each.container] if s.uuid == uuid)
                most = max(most, now + here)
                now += 0 if each.role is Role.INIT else here
            worst[uuid] += most
    assert max(worst.values()) <= 16 * GIB
    assert [room.promised.memory_bytes for room in left] == list(worst.values())
