"""Podman reads CDI specs, and serves Docker's API with differences."""

import shlex
import subprocess
from pathlib import Path

from tests.support.commands import source_named, tenant_named
from tests.support.driver import CONTEXT, GIB, MIB
from tests.support.program import eventually
from vgpud.core.share import Request
from vgpud.core.units import Bytes
from vgpud.sandbox import Sandbox, stop


def test_one_device_flag_brings_the_share_and_status_has_host_pids(engine, flag, stack, tmp_path):
    podman, socket = engine(*shlex.split(flag("--podman"))), tmp_path / "podman.sock"
    serve = [*podman.command, "system", "service", "--time=0", f"unix://{socket}"]
    stack.callback(stop, subprocess.Popen(serve))
    variables = {"VGPUD_RUNTIMES": f"podman:{socket}", "VGPUD_CDI_DIR": "/run/cdi"}
    node = stack.enter_context(Sandbox(variables))
    stack.callback(Path("/run/cdi/vgpud.io-gpu-7-test.json").unlink, missing_ok=True)
    node.client.create(Request("7-test", Bytes(2 * GIB)))
    eventually(lambda: source_named(node, "podman").up)

    name = podman.start(["--device=vgpud.io/gpu=7-test", "--read-only", "--user=1024"])
    [container] = eventually(lambda: tenant_named(node, "7-test").containers)
    assert (container.name, container.runtime) == (name, "podman")
    assert podman.memory_got(name, "env", "-i", "/bin/sh", "-c") == (2 * GIB - CONTEXT) // MIB
    eventually(lambda: tenant_named(node, "7-test").pids == (podman.pid(name),))
    podman("exec", "-d", name, "sleep", "600")
    eventually(lambda: len(tenant_named(node, "7-test").pids) == 2)
    podman("stop", name)
    eventually(lambda: not tenant_named(node, "7-test").containers)
