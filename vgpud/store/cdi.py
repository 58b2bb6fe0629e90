"""A Container Device Interface spec for each named tenant, so that one flag brings its share."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import msgspec

from vgpud.core.containers import CDI_KIND, Kit
from vgpud.store.files import keep_current, make_directory

# The oldest that lets a name begin with a digit. Older runtimes refuse what is newer than they are.
_VERSION = "0.5.0"


def _spec(name: str, kit: Kit) -> bytes:
    edits = {
        "env": [f"{variable}={value}" for variable, value in kit.variables.items()],
        "mounts": [
            {
                "hostPath": mount.source,
                "containerPath": mount.target,
                "type": "bind",
                "options": ["bind", "rw" if mount.writable else "ro", "nosuid", "nodev"],
            }
            for mount in kit.mounts
        ],
    }
    devices = [{"name": name, "containerEdits": edits}]
    spec = {"cdiVersion": _VERSION, "kind": CDI_KIND, "devices": devices}
    return msgspec.json.format(msgspec.json.encode(spec)) + b"\n"


class CdiSpecs:
    def __init__(self, directory: Path, tenants_root: Path) -> None:
        self._directory = directory
        self._ours = msgspec.json.encode(f"{tenants_root}/")[:-1]

    def _path(self, name: str) -> Path:
        return self._directory / f"vgpud.io-gpu-{name}.json"

    def write(self, name: str, kit: Kit) -> None:
        make_directory(self._directory, 0o755)
        keep_current(self._path(name), _spec(name, kit), 0o644)

    def remove_unused(self, keep: Collection[str]) -> None:
        """Leaves those of a daemon with another run directory."""
        for path in {*self._directory.glob(self._path("*").name)} - {*map(self._path, keep)}:
            if self._ours in path.read_bytes():
                path.unlink()
