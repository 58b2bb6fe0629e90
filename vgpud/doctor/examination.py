"""The order of the checks, and the daemon that the trials run under."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from vgpud import __version__, paths
from vgpud.api.client import Client
from vgpud.config import Config
from vgpud.core.snapshot import Snapshot
from vgpud.doctor import host
from vgpud.doctor.report import Assumption, Check, Report, Verdict
from vgpud.doctor.trials import Trials
from vgpud.errors import DaemonUnavailableError, VgpudError
from vgpud.sandbox import Sandbox, clean_environment
from vgpud.simulation.machine import Machine


def examine(config: Config, found: Callable[[Check], None]) -> Report:
    """`found` hears of each check as it ends."""
    checks: list[Check] = []
    assumptions: list[Assumption] = []

    def note(more: Iterable[Check]) -> None:
        for each in more:
            checks.append(each)
            found(each)

    with ExitStack() as stack:
        client, run_dir, environment = Client(config.run_dir), config.run_dir, clean_environment()
        running = seen = _ask(client, note)
        simulated = running.simulated if running else config.simulate
        obstacle = _obstacle(config, running)
        if not running and not obstacle:
            profile = {"VGPUD_SIMULATOR_PROFILE": config.simulator.profile}
            try:
                sandbox = stack.enter_context(Sandbox(profile, simulate=simulated))
                client, run_dir, seen = sandbox.client, sandbox.run_dir, sandbox.client.status()
            except VgpudError as error:
                obstacle = str(error)
        driver = environment
        if simulated:
            with suppress(VgpudError), Machine(run_dir / paths.SIMULATOR_NAME) as machine:
                driver = machine.environment.applied_to(environment)
        note(host.driver(driver))
        note([*host.directories(config), *host.peers(config, running)])
        note([host.toolkit(config, simulated=simulated), host.selinux(config)])
        cards = seen.cards if seen else ()
        note(Check(c.uuid, Verdict.FAILED, c.problem, "see `dmesg`") for c in cards if c.problem)
        unenforced = (each for each in (running.tenants if running else ()) if each.problem)
        note(
            Check(f"tenant {t.name}", Verdict.WARNING, t.problem or "", "see `vgpud explain`")
            for t in unenforced
        )
        if obstacle:
            note(
                Check(name, Verdict.SKIPPED, obstacle)
                for name in ("memory limit", "compute cap", "hardware")
            )
        else:
            trials = Trials(client, run_dir, environment)
            note(trials.prove_limits())
            verdict, assumptions = trials.measure()
            note([verdict])
    ok = all(each.verdict is not Verdict.FAILED for each in checks)
    return Report(__version__, simulated, host.system(), cards, checks, assumptions, ok)


def _ask(client: Client, note: Callable[[Iterable[Check]], None]) -> Snapshot | None:
    try:
        snapshot = client.status()
    except DaemonUnavailableError as error:
        detail, _, fix = str(error).rpartition(": ")
        note([Check("daemon", Verdict.WARNING, detail, fix)])
        return None
    if snapshot.version == __version__:
        note([Check("daemon", Verdict.OK, f"vgpud {snapshot.version} answers")])
    else:
        detail = f"it is {snapshot.version}, and this command {__version__}"
        note([Check("daemon", Verdict.WARNING, detail, "restart it")])
    return snapshot


def _obstacle(config: Config, running: Snapshot | None) -> str | None:
    """Why no workload may be run."""
    if running:
        return "the daemon only observes" if running.observe_only else None
    if config.simulate:
        return None
    # A daemon of our own would know nothing of what the real one has promised.
    records = config.state_dir / "records"
    unknown = records.exists() and not os.access(records, os.R_OK)
    if unknown or any(records.glob("*.json")) or (config.run_dir / paths.SOCKET_NAME).exists():
        return "room may be promised, and no daemon can be asked"
    return None
