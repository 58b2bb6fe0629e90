from __future__ import annotations

import os
import shutil
import signal
from pathlib import Path
from typing import Any

import click

from vgpud.api.client import Client
from vgpud.cli import options
from vgpud.errors import VgpudError
from vgpud.store import locks


class NotFoundError(VgpudError):
    exit_status = 127


class NotExecutableError(VgpudError):
    exit_status = 126


def _default_name(program: str) -> str:
    stem = "".join(each for each in Path(program).name if each.isprintable())
    return f"{stem[:64]}-{os.getpid()}"


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--name", metavar="NAME", help="Default: the program's name and pid.")
@options.share(with_defaults=True)
@options.gpus
@options.daemon_client
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True)
def command(client: Client, name: str | None, program: tuple[str, ...], **flags: Any) -> None:
    """Run a program under a share of a GPU.

    The share covers every process that the program starts, and ends with the last of them.
    """
    request = options.request(_default_name(program[0]) if name is None else name, flags)
    if not shutil.which(program[0], os.F_OK):
        raise NotFoundError(f"{program[0]}: command not found")

    grant = client.run(request)
    try:
        # The loader would only warn about a shim that it can't read, and run the program unlimited.
        Path(grant.environment.prepend["LD_PRELOAD"]).open("rb").close()
        locks.hold_lease(Path(grant.lease))
    except OSError as error:
        raise VgpudError(
            f"can't open {error.filename}: {error.strerror}; this user must be able to reach the "
            "daemon's state and run directories"
        ) from None

    # We become the program, so its signals and exit status need no passing on. Python ignores
    # these two, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, grant.environment.applied_to(os.environ))
    except OSError as error:
        raise NotExecutableError(f"can't run {program[0]}: {error.strerror}") from None
