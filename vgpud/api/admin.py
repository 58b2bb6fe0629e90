"""The admin socket: the only way to change anything."""

from __future__ import annotations

import socket
import struct
from http import HTTPStatus

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from vgpud.api import wire
from vgpud.core.share import Change, Request
from vgpud.errors import AdmissionError, UsageError
from vgpud.node.node import Node

_CREDENTIALS = struct.Struct("iII")


def _json(body: object, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(body), status=status, content_type="application/json"
    )


def _caller_pid(request: web.Request) -> int:
    """From the kernel, in our own pid namespace; 0 if the caller is outside it."""
    peer = request.get_extra_info("socket")
    if peer is None:
        raise AdmissionError("the caller has gone")
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (msgspec.DecodeError, UnicodeError, RecursionError, UsageError) as error:
        return _json(wire.Refusal(str(error)), HTTPStatus.BAD_REQUEST)
    except AdmissionError as error:
        return _json(wire.Refusal(str(error)), HTTPStatus.CONFLICT)


def application(node: Node) -> web.Application:
    async def status(_: web.Request) -> web.Response:
        return _json(node.snapshot)

    async def run(request: web.Request) -> web.Response:
        asked = msgspec.json.decode(await request.read(), type=Request)
        tenant = node.admit(asked, _caller_pid(request))
        record = tenant.record
        lease = str(tenant.directory.lease)
        return _json(wire.Grant(record.id, record.shares, node.environment_of(tenant), lease))

    async def resize(request: web.Request) -> web.Response:
        change = msgspec.json.decode(await request.read(), type=Change)
        return _json(wire.Resized(node.resize(change)))

    app = web.Application(client_max_size=wire.LARGEST_REQUEST_BYTES, middlewares=[_refusals])
    app.add_routes(
        [web.get(wire.STATUS, status), web.post(wire.RUN, run), web.post(wire.RESIZE, resize)]
    )
    return app
