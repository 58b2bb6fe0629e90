"""Writing a file so that no reader, and no crash, finds it half done."""

from __future__ import annotations

import os
from pathlib import Path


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
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def make_directory(path: Path, mode: int) -> Path:
    if not path.is_dir():
        path.mkdir(parents=True)
        path.chmod(mode)
    return path
