"""Letting containers use a file."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_SELINUX = "security.selinux"


def label_for_containers(path: Path) -> None:
    """Under SELinux a container can use only files of this type. Elsewhere files have no label."""
    with suppress(OSError):
        os.getxattr(path, _SELINUX)
        os.setxattr(path, _SELINUX, b"system_u:object_r:container_file_t:s0")
