"""Upgrades a released daemon, and then runs tenants of every kind under one fault after another.

`--soak-seconds` says how long it runs. The node is a device plugin at first, and then a DRA driver.
"""

import itertools
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.soak.faults import FAULTS, Faults
from tests.soak.load import RELEASED_SHIM_STALL_SECONDS
from tests.soak.pods import PluginPods
from tests.soak.rig import YEAR, Rig
from tests.soak.tenants import Tenants
from tests.support.program import eventually
from tests.support.sleepers import is_intact
from vgpud.formats.history import UsageRequestV1

pytestmark = [pytest.mark.quiet, pytest.mark.timeout(0)]

READY_SECONDS = 2
# A tenant's bill may be off by the larger of these two.
TENANT_ERROR = 0.03
TENANT_ERROR_SECONDS = 0.3
# With no daemon, a shim can't learn that its neighbours have changed, and charges by what it last
# knew. So a bill may also be off by this part of the time for which the daemon was down.
OUTAGE_ERROR = 0.75
# A rival whose ledger is lost or false shows only in NVML's six samples a second, and these rivals
# end within a second or two. Until then, the daemon can't tell whether one takes every other turn.
ROGUE_ERROR = 0.5
TOTAL_ERROR = 0.02


def run_faults(rig, tenants, faults, order, seconds):
    """Runs every fault at least once, and goes on until `seconds` have passed."""
    rounds = (order.sample(FAULTS, len(FAULTS)) for _ in itertools.count())
    ends_at = time.monotonic() + seconds
    for number, fault in enumerate(itertools.chain.from_iterable(rounds)):
        if number >= len(FAULTS) and time.monotonic() > ends_at:
            return
        print(time.strftime("%T"), fault.__name__)
        tenants.churn()
        with fault(faults):
            tenants.churn()
        eventually(rig.is_ready, READY_SECONDS)
        tenants.check_reservations()
        tenants.check_audit()
        tenants.stir_sleepers()
        if isinstance(rig.pods, PluginPods) and number % len(FAULTS) == len(FAULTS) // 2:
            tenants.start_gang()
        tenants.counts["faults"] += 1
        assert rig.node.client.status().counts.internal_errors == 0


def bills_from(source, names):
    request = UsageRequestV1("tenant", 0.0, time.time() + 2 * YEAR)
    rows = {row.key: row.gpu_seconds for row in source.usage(request).rows}
    return {name: rows.get(name) for name in names}


def check_collected_bills(rig, names):
    """Checks that the collector has all of the node's usage, and has none of it twice."""
    on_node = bills_from(rig.node.client, names)
    expected = pytest.approx(on_node, abs=0.001)
    with suppress(AssertionError):  # The comparison below shows what differs.
        eventually(lambda: bills_from(rig.cluster, names) == expected)
    assert bills_from(rig.cluster, names) == expected


def check_bills(rig, tenants):
    """Compares each tenant's bill, and their sum, with the simulator's count of GPU time."""
    used = tenants.used_seconds
    billed = bills_from(rig.node.client, used)
    expected = {}
    for name in used:
        outage, rogue = tenants.outage_seconds[name], tenants.rogue_seconds[name]
        print(
            f"{name} used {used[name]:.2f} s, was billed {billed[name]}, outage {outage:.1f} s, "
            f"beside a rogue {rogue:.1f} s"
        )
        allowed = max(TENANT_ERROR * used[name], TENANT_ERROR_SECONDS)
        allowed += OUTAGE_ERROR * outage + ROGUE_ERROR * rogue
        expected[name] = pytest.approx(used[name], abs=allowed)
    close = sum(billed[name] == pytest.approx(used[name], rel=TENANT_ERROR) for name in used)
    print(f"{close} of {len(used)} bills are within {TENANT_ERROR:.0%}")
    assert billed == expected
    assert sum(billed.values()) == pytest.approx(sum(used.values()), rel=TOTAL_ERROR)


def test_everything_together(stack, api, released, pytestconfig):
    seed = pytestconfig.getoption("--soak-seed")
    seconds = pytestconfig.getoption("--soak-seconds")
    root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vgpud-", dir="/tmp")))
    root.chmod(0o755)
    chance = random.Random(seed)
    rig = Rig(stack, root, api, released)
    stack.callback(lambda: print(rig.node.log.read_text()[-20_000:]))
    tenants = Tenants(rig, chance, stack)
    faults = Faults(rig, tenants, chance)
    eventually(rig.is_ready)
    eventually(tenants.start_service)
    eventually(lambda: rig.is_ready() and tenants.start("pod", seconds=20))
    for job in tenants.running:
        job.allowed_stall = RELEASED_SHIM_STALL_SECONDS

    for change in (rig.upgrade, rig.move_to_dra):
        with tenants.outage():
            change()
        eventually(rig.is_ready)
        tenants.check_reservations()
        # In a short run, every later pod might happen to find the cards full.
        eventually(lambda: tenants.follow() or (rig.is_ready() and tenants.start("pod")), 60)
        order = random.Random(seed + tenants.counts["faults"])
        run_faults(rig, tenants, faults, order, seconds / 2)

    assert tenants.service.process.poll() is None
    tenants.end([*tenants.waiting, *tenants.running])
    print(dict(tenants.counts), "longest stalls:", dict(tenants.stalls))
    print(f"the latest end at a time limit was {tenants.worst_lateness:.1f} s late")

    def have_all_ended():
        names = {tenant.name for tenant in rig.node.client.status().tenants}
        return names.isdisjoint(tenants.used_seconds)

    eventually(have_all_ended, 90)
    for sleeper in tenants.sleepers.values():
        assert sleeper.do(is_intact)
        assert sleeper.fill() < 1 << 30  # It holds 1 GiB of its 2 GiB already.
    check_collected_bills(rig, tenants.used_seconds)
    for event in ("run", "PluginPods", "DraPods", "gangs", "time limits", "wakes", "changes"):
        assert tenants.counts[event], f"the soak had no {event}"
    assert "a tick failed" not in rig.node.log.read_text()
    assert "Traceback" not in rig.cluster.logs()
    check_bills(rig, tenants)  # This comes last, so that one inexact bill hides no other result.
