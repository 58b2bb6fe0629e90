"""Installing the shim where an upgrade of the package can't change it under a running program.

A process tree preloads it by a path that holds its hash. A container mounts it from a path that
never changes: the mount keeps the file that it began with, and a restart takes the newest.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from vgpud import paths
from vgpud.core import containers
from vgpud.core.containers import Mount
from vgpud.errors import AdmissionError
from vgpud.store.files import keep_current, make_directory


def _is_noexec(path: Path) -> bool:
    """The loader only warns about a preload that fails, and the program then runs unlimited."""
    return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


class Libraries:
    """Each property installs what it names on first use, or raises OSError and tries again."""

    def __init__(self, state_dir: Path, extras: Mapping[Path, tuple[str, ...]] = {}) -> None:
        """`extras` are further files for containers, with the places to mount each."""
        self._directory = state_dir / "lib"
        self._targets = {paths.SHIM: (containers.SHIM,), **extras}
        # Read now: the package may be upgraded under a daemon that goes on running.
        self._contents = {path: path.read_bytes() for path in self._targets}
        self._name = f"libvgpu-{hashlib.sha256(self._contents[paths.SHIM]).hexdigest()[:16]}.so"

    @cached_property
    def shim(self) -> Path:
        """The path to preload."""
        installed = make_directory(self._directory, 0o755) / self._name
        keep_current(installed, self._contents[paths.SHIM], 0o755)
        for candidate in (installed, paths.SHIM):
            if not _is_noexec(candidate) and not set(" :$") & set(str(candidate)):
                return candidate
        raise AdmissionError(
            f"programs could not preload {installed}: give a --state-dir that has no space, colon "
            "or dollar sign in its path and is not mounted noexec"
        )

    @cached_property
    def mounts(self) -> tuple[Mount, ...]:
        directory = make_directory(make_directory(self._directory, 0o755) / "container", 0o755)
        if _is_noexec(directory):
            raise AdmissionError(
                f"containers could not load the shim from {directory}: give a --state-dir that is "
                "not mounted noexec"
            )
        for path, content in self._contents.items():
            keep_current(directory / path.name, content, 0o755)
        preload = directory / "ld.so.preload"
        keep_current(preload, f"{containers.SHIM}\n".encode(), 0o644)
        return Mount(str(preload), containers.PRELOAD_LIST), *(
            Mount(str(directory / path.name), target)
            for path, targets in self._targets.items()
            for target in targets
        )

    def remove_unused(self, keep: Collection[str]) -> None:
        for path in self._directory.glob("libvgpu-*.so"):
            if path.name not in (self._name, *keep):
                path.unlink(missing_ok=True)
