"""Writing a file so that no reader, and no crash, finds it half done."""

from __future__ import annotations

import os
from pathlib import Path

from vgpud.selinux import label_for_containers


def write_atomically(
    path: Path, content: bytes, mode: int, *, length: int = 0, durable: bool = False
) -> None:
    """With `length`, a hole follows the content. The mode is exact, whatever the umask."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.truncate(max(length, len(content)))
            os.fchmod(file.fileno(), mode)
            if durable:
                os.fsync(file.fileno())
        if mode & 0o004:
            label_for_containers(partial)
        if path.is_dir():
            path.rmdir()  # a runtime makes a directory of any mount source that is missing
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def keep_current(path: Path, content: bytes, mode: int) -> None:
    """Whoever has the old file open, mapped or mounted keeps it, unchanged."""
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content, mode, durable=True)


def make_directory(path: Path, mode: int) -> Path:
    if not path.is_dir():
        path.mkdir(parents=True)
        path.chmod(mode)
    return path
