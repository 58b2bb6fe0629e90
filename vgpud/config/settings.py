"""Every setting, its default and its form."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct, field

from vgpud import paths
from vgpud.config import values
from vgpud.config.values import SWITCH, Address, directory, one_of, whole
from vgpud.runtimes.sockets import Endpoint
from vgpud.simulation.profiles import MOST_CARDS, PROFILES


class SimulatorConfig(Struct, frozen=True):
    profile: str = "default"
    cards: int = 1


class Config(Struct, frozen=True):
    version: int = 1
    state_dir: Path = field(default_factory=paths.default_state_dir)
    run_dir: Path = field(default_factory=paths.default_run_dir)
    listen: Address = Address("127.0.0.1", 9394)
    log_level: str = "info"
    simulate: bool = False
    simulator: SimulatorConfig = SimulatorConfig()
    observe_only: bool = False
    stop_offenders: bool = False
    runtimes: tuple[Endpoint, ...] | None = None
    """None for the usual sockets."""
    host_root: Path = Path("/")
    cdi_dir: Path | None = None
    hami_dir: Path = Path("/usr/local/vgpu/containers")


KEYS = {
    "version": whole(1, 1),
    "state_dir": directory("/var/lib/vgpud"),
    "run_dir": directory("/run/vgpud"),
    "listen": values.ADDRESS,
    "log_level": one_of("debug", "info", "warning", "error"),
    "simulate": SWITCH,
    "observe_only": SWITCH,
    "stop_offenders": SWITCH,
    "runtimes": values.RUNTIMES,
    "host_root": directory("/host"),
    "cdi_dir": directory("/etc/cdi"),
    "hami_dir": directory("/usr/local/vgpu/containers"),
    "simulator.profile": one_of(*PROFILES),
    "simulator.cards": whole(1, MOST_CARDS),
}
RELOADABLE = ("log_level", "stop_offenders")
