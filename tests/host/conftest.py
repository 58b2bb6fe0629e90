import json
import secrets
import subprocess

import pytest

from tests.support.commands import source_named, vgpud
from tests.support.program import eventually
from vgpud.sandbox import Sandbox


class Engine:
    """Docker's or Podman's command. What it starts is removed at the end of the test."""

    def __init__(self, command, image, stack):
        self.command, self.image, self._stack = command, image, stack

    def __call__(self, *arguments):
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start(self, flags, *command):
        name = f"vgpud-test-{secrets.token_hex(4)}"
        self._stack.callback(subprocess.run, [*self.command, "rm", "-f", name], capture_output=True)
        quick = ("--network=none", "--stop-timeout=0")
        self(
            "run", "-d", "--name", name, *quick, *flags, self.image, *(command or ("sleep", "600"))
        )
        return name

    def pid(self, name):
        return int(self("inspect", "-f", "{{.State.Pid}}", name))

    def memory_got(self, name, *through, flags=()):
        """In MiB, by a new process in the container that asks for a whole card."""
        load = "/usr/local/bin/vgpud-load --seconds 0 --memory-mib 16384"
        said = self("exec", *flags, name, *(through or ("sh", "-c")), load)
        return json.loads(said.splitlines()[0])["held_bytes"] >> 20


@pytest.fixture
def engine(stack, flag):
    return lambda *command: Engine(command, flag("--base-image"), stack)


@pytest.fixture
def docker(engine, flag):
    return engine("docker", f"--host=unix://{flag('--docker')}")


@pytest.fixture
def node_on(stack, flag):
    """A daemon that follows one runtime, with a tenant `t` of 2 GiB and 30 cores, and its flags."""

    def start(kind, socket=None):
        runtimes = kind if kind == "none" else f"{kind}:{socket or flag(f'--{kind}')}"
        node = stack.enter_context(Sandbox({"VGPUD_RUNTIMES": runtimes}))
        eventually(lambda: kind == "none" or source_named(node, kind).up)
        vgpud("create", "t", "--memory", "2Gi", "--cores", "30", env=node.environment, check=True)
        return node, vgpud("flags", "t", env=node.environment).stdout.split()

    return start
