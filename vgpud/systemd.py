"""Telling systemd how the daemon is. With no systemd these do nothing."""

from __future__ import annotations

import os
import socket
from contextlib import suppress


def notify(*fields: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        target = "\0" + address[1:] if address.startswith("@") else address
        sender.sendto("\n".join(fields).encode(), socket.MSG_DONTWAIT, target)


class Watchdog:
    def __init__(self) -> None:
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        usec = os.environ.get("WATCHDOG_USEC", "")
        self._period = int(usec) / 1e6 / 4 if ours and usec.isdecimal() else None
        self._due = 0.0

    def feed(self, now: float) -> None:
        if self._period and now >= self._due:
            self._due = now + self._period
            notify("WATCHDOG=1")
