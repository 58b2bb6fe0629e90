import configparser
import secrets
import shutil
import signal
import socket
import subprocess

import pytest

from tests.support.program import eventually
from tools.native import ROOT
from vgpud.sandbox import Sandbox

UNIT = ROOT / "systemd/vgpud.service"


def test_the_unit_is_clean_and_hardened(needs):
    analyze = needs(shutil.which("systemd-analyze"), "systemd-analyze")
    verified = subprocess.run([analyze, "verify", UNIT], capture_output=True, text=True)
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    exposure = [analyze, "security", "--offline=true", "--threshold=40", UNIT]
    assert subprocess.run(exposure, capture_output=True).returncode == 0


def test_the_unit_starts_before_containers_and_leaves_their_files():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(UNIT)
    assert {"docker.service", "kubelet.service"} <= set(unit["Unit"]["Before"].split())
    assert unit["Service"]["RuntimeDirectoryPreserve"] == "yes"


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_of_readiness_each_tick_and_the_end(stack, tmp_path, abstract):
    address = f"@{secrets.token_hex(8)}" if abstract else str(tmp_path / "notify")
    manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(address.replace("@", "\0"))
    manager.settimeout(30)
    node = stack.enter_context(Sandbox({"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}))
    assert manager.recv(4096).startswith(b"READY=1\nSTATUS=ready")
    assert [manager.recv(4096) for _ in range(4)] == [b"WATCHDOG=1"] * 4
    node.daemon.terminate()
    eventually(lambda: manager.recv(4096) == b"STOPPING=1")
    assert node.daemon.wait(20) == 0


def test_sighup_takes_what_it_can_of_a_good_config_and_nothing_of_a_bad_one(stack, tmp_path):
    file = tmp_path / "config.toml"
    file.write_text('log_level = "error"')
    node = stack.enter_context(Sandbox({"VGPUD_CONFIG": str(file)}))

    def reload(text, expected):
        file.write_text(text)
        node.daemon.send_signal(signal.SIGHUP)
        eventually(lambda: expected in node.log.read_text())

    reload('log_level = "info"\nstop_offenders = 3', "the old one stays")
    assert "stop_offenders: 3" in node.log.read_text()
    assert " INFO " not in node.log.read_text()
    reload('log_level = "info"\nsimulator.cards = 2', "restart vgpud to change simulator.cards")
    assert "INFO reloaded" in node.log.read_text()
    assert len(node.client.status().cards) == 1
