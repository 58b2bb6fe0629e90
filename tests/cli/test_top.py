from contextlib import closing

from tests.support.commands import kill_daemon, vgpud
from tests.support.loads import load
from tests.support.terminal import Terminal
from vgpud.core.share import Request
from vgpud.core.units import MIB, Bytes
from vgpud.sandbox import VGPUD


def test_a_hundred_tenants_on_80_columns(node, stack):
    for number in range(99):
        node.client.create(Request(f"a-long-name-that-many-share-{number:02}", Bytes(64 * MIB)))
    load(node, "--name [red]忙しい --cores 30", "--memory-mib 1024")
    screen = stack.enter_context(
        closing(Terminal([*VGPUD, "top", "--interval=0.2"], node.environment))
    )
    screen.showing("1.2/4.8")
    screen.showing("▃")
    lines = screen.showing("1-18 of 100 by time")
    assert (lines[0].startswith("vgpud on"), "[red]忙しい" in lines[5]) == (True, True)
    assert "-share-00" in lines[6]
    assert lines[4].index("MEMORY") == lines[6].index("─")

    screen.press("s\x1b[B" + " " * 20)
    assert "-share-98" in screen.showing("83-100 of 100 by memory")[22]
    kill_daemon(node)
    screen.showing("the daemon does not answer")
    screen.press("q")
    assert (screen.process.wait(20), screen.echoes) == (0, True)


def test_into_a_pipe_it_prints_one_whole_frame(node):
    for number in range(30):
        node.client.create(Request(f"t{number}", Bytes(64 * MIB)))
    printed = vgpud("top", env=node.environment).stdout
    assert (len(printed.splitlines()), "\x1b" in printed) == (35, False)
