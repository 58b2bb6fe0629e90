"""`--wait`, `--lazy`, `vgpud env`, and cards as people name them."""

import fcntl
import json
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.commands import assert_one_line, kill_daemon, metrics, tenant_named, vgpud
from tests.support.driver import GIB, NO_DEVICE, NOT_PERMITTED, OUT_OF_MEMORY
from tests.support.program import Program, eventually
from vgpud.core.share import Request
from vgpud.core.units import Bytes
from vgpud.paths import SAMPLE_LOAD
from vgpud.sandbox import VGPUD, Sandbox


@pytest.fixture
def node(stack, request):
    return stack.enter_context(
        Sandbox({"VGPUD_SIMULATOR_CARDS": str(getattr(request, "param", 1))})
    )


def names(node):
    return [tenant.name for tenant in node.client.status().tenants]


def queued(node):
    return [job.name for job in node.client.queue().rows]


def test_a_place_is_told_outlasts_a_restart_and_is_left_by_a_signal(node):
    node.client.create(Request("all"))
    waiters = {}
    for name in ("first", "interrupted", "killed", "last"):
        flags = ["--wait", f"--name={name}", "--memory=10Gi"]
        waiters[name] = node.run(flags, ["sleep", "60"], stderr=subprocess.PIPE)
        assert (
            f"place {len(waiters)} in the queue: it needs 10 GiB" in waiters[name].stderr.readline()
        )
    assert_one_line(vgpud("run", "--memory=1Gi", "true", env=node.environment), 1, "does not fit")
    assert vgpud("run", "--wait", "0.1", "--", "true", env=node.environment).returncode == 75
    assert "place 4" in vgpud("explain", "last", env=node.environment).stdout

    kill_daemon(node)
    node.start_daemon()
    waiters["interrupted"].send_signal(signal.SIGINT)
    waiters["killed"].kill()
    assert [waiters[name].wait() for name in ("interrupted", "killed")] == [130, -9]
    rows = json.loads(vgpud("queue", "--json", env=node.environment).stdout)["rows"]
    assert [row["name"] for row in rows] == ["first", "last"]
    node.client.remove("all")
    eventually(lambda: (names(node), queued(node)) == (["first"], ["last"]))
    waiters["first"].kill()
    eventually(lambda: "sleep" in Path(f"/proc/{waiters['last'].pid}/comm").read_text())


def test_a_job_keeps_its_turn_if_the_shim_is_deleted_just_as_it_starts(node):
    node.client.create(Request("all"))
    command = [SAMPLE_LOAD, "--seconds", "0", "--memory-mib", "4096"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = node.run(["--wait", "--name=job", "--memory=2Gi"], command, **streams)
    assert "place 1 in the queue" in job.stderr.readline()
    # A full pipe holds the job up after it has got its share, when it says so on descriptor 2.
    capacity = fcntl.fcntl(job.stderr, fcntl.F_GETPIPE_SZ)
    Path(f"/proc/{job.pid}/fd/2").write_text(" " * capacity)
    node.client.remove("all")
    eventually(lambda: Path(f"/proc/{job.pid}/syscall").read_text().split()[1:2] == ["0x2"])

    node.daemon.send_signal(signal.SIGSTOP)
    shutil.rmtree(node.state_dir / "lib")
    message = job.stderr.readline()
    node.daemon.send_signal(signal.SIGCONT)
    assert "job starts now" in message
    assert job.wait() == 0, job.stderr.read()
    assert json.load(job.stdout)["total_bytes"] == 2 * GIB


@pytest.fixture
def under(stack):
    return lambda environment, *prefix: stack.enter_context(closing(Program(environment, prefix)))


def login(node, flags, **variables):
    shell = f'eval "$({" ".join(VGPUD)} env {flags})" && env -0'
    printed = subprocess.check_output(["sh", "-c", shell], env=node.environment, text=True)
    return dict(entry.split("=", 1) for entry in printed.split("\0") if entry) | variables


def test_a_lazy_share_lasts_from_the_first_gpu_process_to_the_last(node, under):
    environment = login(node, "--memory 2Gi")
    first, second = under(environment), under(environment)
    assert (first.call("nvmlInit_v2"), names(node)) == (0, [])
    assert first.opened().allocate(GIB) == 0
    assert second.opened().allocate(GIB) == OUT_OF_MEMORY
    kill_daemon(node)
    node.start_daemon()
    first.kill()
    [name] = names(node)
    eventually(lambda: tenant_named(node, name).pids == (second.pid,))
    assert (tenant_named(node, name).enforced, node.client.status().cards[0].foreign_processes) == (
        True,
        (),
    )
    second.kill()
    eventually(lambda: not names(node), seconds=4)
    assert under(environment).opened().memory()[1] == 2 * GIB
    assert under(environment | {"CUDA_VISIBLE_DEVICES": ""}).call("cuInit", 0) == NO_DEVICE


def test_a_login_while_the_daemon_is_down_is_limited_all_the_same(node, under):
    kill_daemon(node)
    environment = node.machine.environment.applied_to(login(node, "--memory 2Gi"))
    node.start_daemon()
    assert under(environment).opened().memory()[1] == 2 * GIB


def test_on_a_full_machine_a_lazy_program_starts_and_then_fails_or_waits(node, run):
    node.client.create(Request("all"))
    failing, waiting, interrupted = (
        run("--lazy", f"--name={name}", "--memory=2Gi", *flags)
        for name, flags in (("a", ()), ("b", ("--wait",)), ("c", ("--wait",)))
    )
    assert failing.call("cuInit", 0) == NOT_PERMITTED
    [line] = failing.stderr.splitlines()
    assert "a does not fit: it needs 2 GiB" in line
    interrupted.do(lambda _: __import__("signal").signal(2, lambda *_: None) and None)
    for waiter in (waiting, interrupted):
        waiter.send("call", "cuInit", 0)
        eventually(lambda waiter=waiter: "waiting for a GPU" in waiter.stderr)
    eventually(
        lambda: (
            interrupted.process.send_signal(signal.SIGINT) or "interrupted" in interrupted.stderr
        )
    )
    assert interrupted.receive() == NOT_PERMITTED
    node.client.remove("all")
    assert waiting.receive() == 0
    assert waiting.opened().memory()[1] == 2 * GIB


def cards_of(node, name):
    uuids = [card.uuid for card in node.client.status().cards]
    return sorted(uuids.index(share.uuid) for share in tenant_named(node, name).cards)


@pytest.mark.parametrize("node", [4], indirect=True)
def test_cards_by_number_by_count_and_within_an_inherited_variable(node, under):
    slurm = {"CUDA_VISIBLE_DEVICES": "0,1", "VGPUD_SIM_DENIED_MINORS": "0,3"}
    cases = [
        ("--gpu 1", {}, [1]),
        ("--gpus 4", {}, [0, 1, 2, 3]),
        ("", {"CUDA_VISIBLE_DEVICES": "3"}, [3]),
        ("--gpu 1", {"CUDA_VISIBLE_DEVICES": "3,2"}, [2]),
        ("--gpus 2", slurm, [0, 3]),
        ("--lazy", slurm | {"CUDA_VISIBLE_DEVICES": "1"}, [3]),
    ]
    for number, (flags, variables, _) in enumerate(cases):
        words = [*VGPUD, "run", f"--name={number}", "--memory=1Gi", *flags.split(), "--"]
        assert under(node.environment | variables, *words).opened().memory()[1] == GIB
    assert [cards_of(node, str(number)) for number in range(len(cases))] == [
        cards for _, _, cards in cases
    ]

    before = names(node)
    under(login(node, "--memory 1Gi", **slurm | {"CUDA_VISIBLE_DEVICES": "1"})).opened()
    assert [cards_of(node, name) for name in names(node) if name not in before] == [[3]]

    for flags, value, cause in (
        ("--gpu 4", None, "there are: 0, 1, 2, 3"),
        ("--gpu 1", "2", "leaves 1 card"),
        ("--gpus 2", "2", "outside CUDA_VISIBLE_DEVICES"),
        ("", "7", "leaves none"),
    ):
        environment = node.environment | ({"CUDA_VISIBLE_DEVICES": value} if value else {})
        assert_one_line(
            vgpud("run", "--memory=1Gi", *flags.split(), "true", env=environment), 1, cause
        )


def test_a_named_tenant_on_a_host_with_no_runtime_raises_no_alert(node):
    node.client.create(Request("t"))
    assert all(source.up for source in node.client.status().sources)
    assert metrics(node)["vgpud_source_up"] == 1


def test_a_wait_that_ends_in_vain_names_the_sleeper_that_was_in_the_way(node):
    node.client.create(Request("notebook", Bytes(10 * GIB), sleep_after=60))
    result = vgpud("run", "--memory=8Gi", "--wait=0.1", "--", "true", env=node.environment)
    assert result.returncode == 75
    assert result.stderr.splitlines()[-1].endswith(
        "give the job --sleep-after, ask for 6 GiB or less, or end or shrink notebook"
    )
