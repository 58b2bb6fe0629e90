"""Listening. Sockets are bound before anything slow starts, so a clash is reported at once."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
from aiohttp import web

from vgpud import paths
from vgpud.config import Address
from vgpud.errors import VgpudError

_BACKLOG = 1024


def tcp(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code).lower() if code > 0 else "the host name is unknown"
        fix = "stop what is using the port, or choose" if code == errno.EADDRINUSE else "choose"
        raise VgpudError(
            f"can't listen on {address}: {cause}; {fix} another address with --listen HOST:PORT"
        ) from None


@contextmanager
def admin(run_dir: Path) -> Iterator[socket.socket]:
    """The caller must be the directory's only daemon."""
    path = run_dir / paths.SOCKET_NAME
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with paths.socket_address(run_dir) as address:
            listener.bind(address)
        try:
            path.chmod(0o660)  # before it listens, so nobody gets in under a wider mode
            listener.listen(_BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)


@asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.25)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
