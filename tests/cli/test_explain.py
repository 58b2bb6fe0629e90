import shlex

import pytest

from tests.support.commands import assert_one_line, vgpud
from tests.support.driver import GIB, OK, OUT_OF_MEMORY
from tests.support.loads import load
from tests.support.program import eventually

pytestmark = pytest.mark.quiet


def says(node, subject, words):
    """Waits for the words, and gives the command that is advised last."""

    def said():
        text = vgpud("explain", "--", subject, env=node.environment).stdout
        return words in " ".join(text.split()) and text

    advice = [line for line in eventually(said).splitlines() if line.startswith("    vgpud")]
    return shlex.split(advice[-1])[1:] if advice else None


def test_it_names_what_holds_a_tenant_and_its_advice_lifts_that(node):
    first = load(node, "--name first --cores 20")
    assert vgpud(*says(node, "first", "Its ceiling holds it"), env=node.environment).returncode == 0
    says(node, str(first.pid), "Only the card holds it")
    load(node, "--name second --cores 60")
    assert says(node, "first", "Its neighbours hold it") == ["set", "--cores", "40", "first"]
    first.kill()
    load(node, "--name idler --cores 30", "--kernel-us 200 --sync 1 --pause-us 20000")
    assert says(node, "idler", "Its own code sets its pace") is None


def test_a_refused_allocation_and_an_odd_name(node, run):
    name = "-a b; $(c) [red]"
    program = run(f"--name={name}", "--memory", "2Gi")
    says(node, name, "Nothing of it is on this card")
    assert program.opened().allocate(3 * GIB) == OUT_OF_MEMORY
    advice = says(node, name, "last refused allocation was of 3 GiB")
    assert vgpud(*advice, env=node.environment).returncode == 0
    assert program.allocate(3 * GIB) == OK
    assert_one_line(vgpud("explain", "nobody", env=node.environment), 1, "'nobody'")
