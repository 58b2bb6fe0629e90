"""Wiring: one task group holds the NVML monitor, the tick and the servers."""

from __future__ import annotations

import logging
import os
import resource
import signal
import socket
from contextlib import ExitStack, closing

import anyio
import msgspec

from vgpud import paths
from vgpud.api import admin, public, sockets
from vgpud.config import Address, Config
from vgpud.core.environment import Environment
from vgpud.errors import DriverError, VgpudError
from vgpud.gpu.monitor import Monitor
from vgpud.node.node import Node, Setup
from vgpud.simulation.machine import Machine
from vgpud.simulation.profiles import PROFILES
from vgpud.store import locks, shim
from vgpud.store.directories import Directories
from vgpud.store.files import make_directory
from vgpud.store.records import Records
from vgpud.telemetry import logs, traces

log = logging.getLogger(__name__)

_BOTH_DIRECTORIES = "--run-dir and --state-dir"
_NO_DRIVER_FIX = (
    "install NVIDIA's driver so that libnvidia-ml.so.1 loads and `nvidia-smi` works, "
    "or try vgpud with no GPU: `vgpud serve --simulate`"
)


def serve(config: Config) -> None:
    """Returns after SIGTERM or SIGINT. Tenants run on, and the next start takes them up."""
    logs.configure(config.log_level)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two for each tenant
    with ExitStack() as stack:
        stack.enter_context(traces.exporting())
        try:
            for directory, name in ((config.run_dir, "run"), (config.state_dir, "state")):
                lock = make_directory(directory, 0o755) / f"{name}.lock"
                stack.enter_context(locks.sole_daemon(lock, _BOTH_DIRECTORIES))
            tcp = stack.enter_context(sockets.tcp(config.listen))
            setup = Setup(
                shim=shim.install(config.state_dir),
                driver=_simulator(config) if config.simulate else Environment(),
                simulated=config.simulate,
                listen=str(Address(*tcp.getsockname()[:2])),
            )
            records = Records(config.state_dir)
            directories = stack.enter_context(closing(Directories(config.run_dir)))
            unix = stack.enter_context(sockets.admin(config.run_dir))
        except OSError as error:
            raise VgpudError(
                f"can't set up {error.filename or config.run_dir}: {error.strerror}; "
                f"give {_BOTH_DIRECTORIES} that this user can write"
            ) from None
        try:
            anyio.run(_run, setup, records, directories, tcp, unix)
        except ExceptionGroup as failures:
            cause = failures.exceptions[0]
            if not isinstance(cause, DriverError):
                raise
            raise DriverError(f"no usable NVIDIA driver ({cause}): {_NO_DRIVER_FIX}") from None


def _simulator(config: Config) -> Environment:
    profile = PROFILES[config.simulator.profile]
    profile = msgspec.structs.replace(profile, cards=config.simulator.cards)
    with Machine.resume(config.run_dir / paths.SIMULATOR_NAME, profile) as machine:
        return machine.environment


async def _run(
    setup: Setup,
    records: Records,
    directories: Directories,
    tcp: socket.socket,
    unix: socket.socket,
) -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_cancel_on_signal, tasks.cancel_scope)
        monitor = Monitor(setup.driver.applied_to(os.environ))
        await tasks.start(monitor.run)
        if not monitor.latest.cards:
            raise DriverError("; ".join(monitor.latest.skipped) or "it finds no GPU")
        with closing(Node(setup, records, directories, monitor)) as node:
            async with (
                sockets.serving(admin.application(node), unix),
                sockets.serving(public.application(node), tcp),
            ):
                log.info(
                    "ready with %d %scard(s); metrics at http://%s/metrics",
                    len(monitor.latest.cards),
                    "simulated " if setup.simulated else "",
                    setup.listen,
                )
                await node.run()


async def _cancel_on_signal(scope: anyio.CancelScope) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        log.info("stopping on %s", (await anext(signals)).name)
    scope.cancel()
