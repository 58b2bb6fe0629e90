"""Installing the shim where an upgrade of the package can't change it under a running program."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from vgpud import paths
from vgpud.errors import VgpudError
from vgpud.store.files import make_directory, write_atomically


def _can_preload(path: Path) -> bool:
    """The loader only warns about a preload that fails, and the program then runs unlimited."""
    splits = any(separator in str(path) for separator in " :$")
    return not splits and not os.statvfs(path).f_flag & os.ST_NOEXEC


def install(state_dir: Path) -> Path:
    """Gives the path to preload."""
    content = paths.SHIM.read_bytes()
    name = f"libvgpu-{hashlib.sha256(content).hexdigest()[:16]}.so"
    installed = make_directory(state_dir / "lib", 0o755) / name
    if not installed.exists() or installed.read_bytes() != content:
        write_atomically(installed, content, 0o755, durable=True)
    for candidate in (installed, paths.SHIM):
        if _can_preload(candidate):
            return candidate
    raise VgpudError(
        f"programs could not preload {installed}: give a --state-dir that has no space, colon or "
        "dollar sign in its path and is not mounted noexec"
    )
