import ctypes.util
import json

import pytest

from tests.support.commands import vgpud
from vgpud.core.share import Request
from vgpud.sandbox import Sandbox, clean_environment

pytestmark = pytest.mark.quiet


@pytest.fixture
def alone(tmp_path):
    places = {"VGPUD_RUN_DIR": str(tmp_path), "VGPUD_STATE_DIR": str(tmp_path)}
    return clean_environment() | places | {"VGPUD_RUNTIMES": "none", "VGPUD_CONFIG": "/dev/null"}


def doctor(environment, *flags):
    done = vgpud("doctor", "--json", *flags, env=environment)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    assert all(each["fix"] for each in report["checks"] if each["verdict"] == "failed")
    return report, {each["name"]: each["verdict"] for each in report["checks"]}


def test_with_no_daemon_it_proves_limits_and_finds_the_simulators_constants(alone):
    report, verdicts = doctor(alone, "--simulate")
    assert (report["ok"], report["simulated"], len(report["assumptions"])) == (True, True, 10)
    assert {verdicts[name] for name in ("driver", "memory limit", "compute cap", "hardware")} == {
        "ok"
    }


def test_it_notices_hardware_that_is_not_as_assumed(node):
    node.machine.set(slice_ns=12_000_000, queue_depth=100)
    report, verdicts = doctor(node.environment)
    odd = {each["assumed"]: each["measured"] for each in report["assumptions"] if not each["holds"]}
    assert verdicts["hardware"] == "warning"
    assert (odd[1000], odd[2000]) == pytest.approx((100, 12_000), rel=0.1)


def test_it_uses_only_room_that_is_promised_to_nobody(node):
    node.client.create(Request("t", cores=85))
    report, verdicts = doctor(node.environment)
    assert (verdicts["compute cap"], verdicts["hardware"]) == ("ok", "skipped")
    assert "a cap of 15%" in json.dumps(report)
    node.client.create(Request("u", cores=12))
    assert doctor(node.environment)[1]["memory limit"] == "skipped"


def test_a_shim_that_does_not_load_fails_both_proofs(stack):
    node = stack.enter_context(Sandbox())
    [shim] = (node.state_dir / "lib").glob("*.so")
    shim.write_bytes(b"")
    report, verdicts = doctor(node.environment)
    assert (report["ok"], verdicts["memory limit"], verdicts["compute cap"]) == (
        False,
        "failed",
        "failed",
    )


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml"), reason="this machine has a driver")
def test_what_is_missing_comes_with_its_fix(alone, tmp_path):
    (tmp_path / "file").touch()
    broken = {
        "VGPUD_KUBERNETES": "true",
        "VGPUD_PLUGIN_KUBELET_DIR": str(tmp_path),
        "VGPUD_RUNTIMES": f"docker:{tmp_path}/docker.sock",
        "VGPUD_STATE_DIR": str(tmp_path / "file/state"),
    }
    _, verdicts = doctor(alone | broken)
    failed = {name for name, verdict in verdicts.items() if verdict == "failed"}
    assert (failed, verdicts["docker"]) == ({"driver", "nvml", "kubelet", "state_dir"}, "warning")
    assert "Fix: install NVIDIA's driver" in vgpud("doctor", env=alone).stdout
