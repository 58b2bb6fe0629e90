"""Short scenes from the accuracy benchmark, with room for a busy test machine."""

from dataclasses import replace

import pytest

from benchmarks.accuracy.stage import Player, Scene, play
from benchmarks.accuracy.studies import REQUESTS, STEADY
from tests.support.driver import MS, OK, OUT
from vgpud.core.share import Change

pytestmark = pytest.mark.quiet


def test_a_lender_gets_its_share_back_and_a_resize_takes_hold():
    players = (STEADY.player(20, "--max-cores 100"), replace(STEADY.player(30), begins=1))
    recording = play(Scene(players, 9, cues=((5, Change("1", cores=60)),)))
    assert recording.share(0, -1, 1) > 90
    assert recording.share(1, 2, 5) == pytest.approx(30, abs=6)
    assert recording.share(1, 6, 9) == pytest.approx(60, abs=6)


def test_shares_hold_while_the_daemon_dies_and_returns():
    players = (STEADY.player(30), STEADY.player(0))
    recording = play(Scene(players, 7, cues=((1, "kill"), (3, "start"))))
    for start in (1, 3, 5):
        assert [recording.share(n, start, start + 2) for n in (0, 1)] == pytest.approx(
            [30, 70], abs=6
        )


def test_processes_of_one_tenant_share_its_ceiling():
    recording = play(Scene((Player("--kernel-us 1000", 80, processes=3),), 6))
    assert recording.share(0, 2) == pytest.approx(80, abs=5)


def test_a_tenant_with_no_guarantee_does_not_starve():
    recording = play(Scene((STEADY.player(0), STEADY.player(40), STEADY.player(60)), 5))
    assert 0.3 < recording.share(0) < 6


def test_a_low_tenant_keeps_its_guarantee_beside_a_high_one():
    server = Player(f"{REQUESTS} --period-us 16000", 30, "--priority high")
    assert play(Scene((server, STEADY.player(65, "--priority low")), 5)).share(1) == pytest.approx(
        65, abs=6
    )


def test_ranks_that_wait_for_each_other_keep_their_throughput_under_a_cap():
    job = Player("--kernel-us 500 --kernels 5", 30, ranks=2)
    assert play(Scene((job,), 6)).share(0) == pytest.approx(30, abs=6)


def test_one_thread_may_queue_collectives_on_one_card_long_before_the_other(tenant, machine):
    def card_by_card(gpu):
        import ctypes

        values = (ctypes.c_uint64 * 2)(MS, 2)
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(values), ctypes.addressof(values) + 8)
        for device in (0, 1):
            gpu.open(device)
            module = gpu.must("cuModuleLoadData", OUT, b"image")
            collective = gpu.must("cuModuleGetFunction", OUT, module, b"collective")
            for _ in range(6):
                gpu.must("cuLaunchKernel", collective, 1, 1, 1, 1, 1, 1, 0, 0, arguments, None)
        return gpu.call("cuCtxSynchronize")

    program = tenant(max_cores=50, cards=(0, 1)).start()
    assert program.do(card_by_card) == OK
    assert machine.truth().of(program.pid, 1).kernels == 6


def test_programs_own_counts_agree_with_the_simulator():
    """They are what judges a run on a real card."""
    recording = play(Scene((STEADY.player(30), STEADY.player(50)), 4, self_reported=True))
    assert [recording.share(0), recording.share(1)] == pytest.approx([30, 50], abs=6)
