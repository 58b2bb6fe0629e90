"""`vgpud run` takes a share from the daemon, and then execs a program under it."""

from __future__ import annotations

import os
import shutil
import signal
import stat
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import click
from msgspec.structs import replace

from vgpud import paths
from vgpud.api.client import Client
from vgpud.api.wire import Grant, RequestOptions
from vgpud.cli import card_numbers, detach, lazy_variables, options, queue_wait
from vgpud.cli.shim_check import check_shim, wait_for_shim
from vgpud.core.injection import visible_devices
from vgpud.core.injection.environment import LAZY_DIRECTORY, PRELOAD, Environment
from vgpud.core.share import Request
from vgpud.errors import AdmissionError, UsageError, VgpudError
from vgpud.node.admission.holders import descendants
from vgpud.store import locks


class NotFoundError(VgpudError):
    exit_status = 127


class NotExecutableError(VgpudError):
    exit_status = 126


def _default_name(client: Client, program: str) -> str:
    stem = "".join(letter for letter in Path(program).name if letter.isprintable())
    name = first_choice = f"{stem[:64]}-{os.getpid()}"
    if visible_devices.outer_numbering(os.environ):
        # A run that was started by exec has the pid of the enclosing run, and may have its name.
        taken = {tenant.name for tenant in client.status().tenants}
        number = 1
        while name in taken:
            number += 1
            name = f"{first_choice}-{number}"
    return name


def _changes_privileges(program: Path) -> bool:
    """Returns whether the program gains privileges, so that the loader ignores LD_PRELOAD."""
    status = program.stat()
    if os.statvfs(program).f_flag & os.ST_NOSUID:
        return False
    try:
        has_capabilities = os.getuid() != 0 and "security.capability" in os.listxattr(program)
    except OSError:
        has_capabilities = False
    return bool(
        (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid())
        or (status.st_mode & stat.S_ISGID and status.st_gid != os.getgid())
        or has_capabilities
    )


def _runnable(program: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the command to run. Raises an error if it is missing, or could not be limited."""
    if program[0] == paths.SAMPLE_LOAD.name and not shutil.which(program[0]):
        program = str(paths.SAMPLE_LOAD), *program[1:]
    if not (executable := shutil.which(program[0], os.F_OK)):
        raise NotFoundError(f"{program[0]}: command not found")
    if _changes_privileges(Path(shutil.which(program[0]) or executable)):
        raise NotExecutableError(
            f"{program[0]} is setuid or setgid, or has file capabilities, so the loader would drop "
            "the shim and leave it unlimited: change user first, and then use `vgpud run`"
        )
    return program


def _become(program: tuple[str, ...], environment: Environment) -> NoReturn:
    """This process becomes the program, so signals and the exit status need no forwarding."""
    # Python ignores these two signals, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, environment.applied_to(os.environ))
    except OSError as error:
        raise NotExecutableError(f"can't run {program[0]}: {error.strerror}") from None


def _hold_share(grant: Grant, bound: Sequence[str], *, is_shared: bool = False) -> Environment:
    """Makes this process a holder of the share, and returns the variables for its program."""
    try:
        locks.hold_lease(Path(grant.lease), is_shared=is_shared)
    except OSError as error:
        raise VgpudError(
            f"can't open {grant.lease}: {error.strerror}; this user must be able to reach the "
            "daemon's state and run directories"
        ) from None
    if not is_shared:
        descendants.mark_own_process(grant.id)
    uuids = [share.uuid for share in grant.shares]
    numbering = visible_devices.run_variables(os.environ, bound, len(uuids), uuids)
    return grant.environment | Environment(numbering)


def _new_share(
    client: Client,
    request: Request,
    request_options: RequestOptions,
    wait: float | None,
    on_queued: Callable[[], None] | None,
    *,
    is_lazy: bool,
) -> Environment:
    bound = card_numbers.inherited_bound(client)
    request = replace(request, gpus=card_numbers.resolved(client, request.gpus, bound))
    request_options = replace(request_options, visible=bound)
    if is_lazy:
        variables = lazy_variables.run_variables(client.run_dir, request, request_options, wait)
        return client.environment(lazy=True) | variables
    if wait is None:
        return _hold_share(client.run(request, request_options), bound)
    grant = queue_wait.wait_for_share(client, request, request_options, wait, on_queued)
    return _hold_share(grant, bound)


def _join(client: Client, tenant: str) -> Environment:
    bound = card_numbers.inherited_bound(client)
    grant = client.join(tenant)
    for share in grant.shares:
        if bound and share.uuid not in bound:
            raise AdmissionError(
                f"{tenant} is on {share.uuid}, which is outside {visible_devices.VARIABLE}: "
                f"this command may use only {', '.join(bound)}"
            )
    return _hold_share(grant, bound, is_shared=True)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--name",
    metavar="NAME",
    help="The name by which other commands refer to this job. Default: the program's name and pid.",
)
@options.share(with_defaults=True)
@options.gpus
@options.labels
@options.wait
@click.option(
    "--lazy",
    "is_lazy",
    is_flag=True,
    help="Take the share at the program's first CUDA call, and release it whenever none of "
    "its processes uses the GPU.",
)
@click.option(
    "--tenant",
    metavar="NAME",
    help="Use the share of a tenant that `vgpud create` made, and take no new one.",
)
@click.option(
    "--detach",
    "is_detached",
    is_flag=True,
    help="Run the job in the background, and print its name. It keeps running, or waiting in "
    "the queue, after the terminal closes.",
)
@click.option(
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="With --detach, the file to which the job's output is appended. Default: vgpud-NAME.out.",
)
@options.daemon_client
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    client: Client,
    name: str | None,
    program: tuple[str, ...],
    labels: dict[str, str],
    count: int,
    wait: float | None,
    is_lazy: bool,
    tenant: str | None,
    is_detached: bool,
    output: Path | None,
    **flags: Any,
) -> None:
    """Run a program with a share of a GPU's memory and time.

    The program becomes a tenant, which is a workload with limits of its own. Its share covers every
    process that it starts, and is released when the last of them ends. To try this command, run
    vgpud-load, a sample program that also works on simulated cards.
    """
    has_share_flags = (
        name is not None or is_lazy or options.asks_for_share(flags, labels, count, wait)
    )
    if tenant is not None and has_share_flags:
        raise UsageError("--tenant takes no other flag of a share: `vgpud set` changes that one")
    if output and not is_detached:
        raise UsageError(
            "--output needs --detach: without that, the program prints to this terminal"
        )
    program = _runnable(program)

    with detach.detached() if is_detached else nullcontext() as child:
        request = options.request(
            _default_name(client, program[0]) if name is None else name, flags
        )
        if child:
            child.redirect(tenant or request.name, output)
        if tenant is None:
            on_queued = child.report_queued if child else None
            request_options = RequestOptions(labels, count)
            environment = _new_share(
                client, request, request_options, wait, on_queued, is_lazy=is_lazy
            )
        else:
            environment = _join(client, tenant)
        shim = Path(environment.prepend[PRELOAD])
        if wait is None:
            check_shim(shim)
        else:  # If this job failed now, it would lose its turn in the queue.
            wait_for_shim(shim)
        # A batch job that is submitted from inside the run asks this daemon for a share of its own.
        environment |= Environment({LAZY_DIRECTORY: str(client.run_dir.absolute())})
        if child:
            child.report_starting()
        _become(program, environment)
