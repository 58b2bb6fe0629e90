import pytest

from tests.support.commands import assert_one_line, tenant_named, vgpud
from tests.support.driver import CONTEXT, GIB, MIB, OK, OUT_OF_MEMORY


@pytest.fixture
def change(node):
    return lambda *arguments: vgpud("set", *arguments, env=node.environment)


def share_of(node, name="t"):
    card = tenant_named(node, name).cards[0]
    return card.memory_limit_bytes, card.cores, card.max_cores, card.weight, card.priority


def test_a_running_program_gets_more_memory_and_keeps_it_over_a_restart(node, run, change):
    program = run("--name", "t", "--memory", "2Gi", "--cores", "20").opened()
    assert program.allocate(8 * GIB) == OUT_OF_MEMORY
    result = change("t", "--memory", "10Gi", "--cores", "50", "--weight", "2", "--priority", "high")
    assert (result.returncode, result.stdout.startswith("t has 10 GiB and 50 cores")) == (0, True)
    assert program.allocate(8 * GIB) == OK

    node.daemon.kill()
    node.daemon.wait()
    node.start_daemon()
    assert share_of(node) == (10 * GIB, 50, 50, 2, "high")
    assert program.memory() == (2 * GIB - CONTEXT, 10 * GIB)


def test_memory_shrinks_to_what_is_held_and_no_further(node, run, change):
    program = run("--name", "t", "--memory", "4Gi").opened()
    program.allocate(GIB)
    assert_one_line(change("t", "--memory", "1Gi", "--cores", "5"), 1, "holds 1280 MiB", "1 GiB")
    assert (share_of(node), program.memory()[1]) == ((4 * GIB, 0, 100, 1, "normal"), 4 * GIB)
    assert change("t", "--memory", "1280Mi").returncode == 0
    assert program.allocate(MIB) == OUT_OF_MEMORY
    assert vgpud("run", "--memory", "14Gi", "true", env=node.environment).returncode == 0


def test_a_ceiling_follows_the_guarantee_unless_it_was_given(node, run, change):
    run("--name", "t", "--memory", "1Gi").opened()
    for flags, expected in (
        ("--cores 30", (30, 30)),
        ("--max-cores 60", (30, 60)),
        ("--cores 10", (10, 60)),
        ("--cores 0", (0, 60)),
    ):
        assert change("t", *flags.split()).returncode == 0
        assert share_of(node)[1:3] == expected
    assert_one_line(change("t", "--cores", "70"), 2, "max-cores 60", "70 to 100")


def test_refusals(node, run, change):
    run("--name", "t", "--memory", "2Gi", "--cores", "20").opened()
    run("--memory", "10Gi", "--cores", "70").opened()
    assert_one_line(change("t", "--memory", "7Gi"), 1, "6 GiB and 30 cores free")
    assert_one_line(change("t", "--cores", "31"), 1, "31 cores")
    assert_one_line(change("nobody", "--cores", "1"), 1, "'nobody'", "vgpud status")
    assert_one_line(change("t"), 2, "nothing to set")
    assert_one_line(change("t", "--weight", "0"), 2, "weight 0")
    assert share_of(node) == (2 * GIB, 20, 20, 1, "normal")
    assert change("t", "--memory", "6Gi", "--cores", "30").returncode == 0
