"""Checks that the shim can be preloaded.

The dynamic loader only warns about a library that it can't preload, and then runs the program with
no limits. So the commands load the shim themselves first.
"""

from __future__ import annotations

import ctypes
import time
from pathlib import Path

from vgpud.errors import VgpudError
from vgpud.store.libraries import is_whole_library

_ADVICE = "see `vgpud status`, or install vgpud again"
# The daemon usually restores a damaged shim at once. If it misses the event, its periodic check
# finds the damage, and that check runs every 5 s unless the node has many tenants.
_REPAIR_SECONDS = 7.0
_POLL_SECONDS = 0.05


def _dlsym_address(library: ctypes.CDLL) -> int | None:
    return ctypes.cast(library.dlsym, ctypes.c_void_p).value if hasattr(library, "dlsym") else None


def _is_shim(library: ctypes.CDLL) -> bool:
    """Returns whether the library replaces the C library's `dlsym`, as the shim does.

    Looking up a CUDA function would not tell. This process may have the shim preloaded already,
    and a preloaded shim hides its CUDA functions until the driver is loaded.
    """
    return _dlsym_address(library) not in (None, _dlsym_address(ctypes.CDLL("libdl.so.2")))


def check_shim(shim: Path) -> None:
    """Raises VgpudError if the shim is missing, unreadable or damaged, or can't be loaded."""
    try:
        content = shim.read_bytes()
    except OSError as error:
        raise VgpudError(
            f"can't open {shim}: {error.strerror}; this user must be able to reach the daemon's "
            "state and run directories"
        ) from None
    try:
        is_intact = is_whole_library(content) and _is_shim(ctypes.CDLL(str(shim)))
    except OSError as error:
        raise VgpudError(f"the shim can't be loaded ({error}): {_ADVICE}") from None
    if not is_intact:
        raise VgpudError(f"{shim} is damaged: {_ADVICE}")


def wait_for_shim(shim: Path) -> None:
    """Like `check_shim`, but gives the daemon time to restore a shim that has just been damaged."""
    deadline = time.monotonic() + _REPAIR_SECONDS
    while True:
        try:
            return check_shim(shim)
        except VgpudError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)
