"""Where runtimes listen."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

KINDS = ("docker", "podman", "containerd", "cri")

# Docker comes before containerd, which runs its containers but does not know their names.
_USUAL = (
    ("docker", "run/docker.sock"),
    ("podman", "run/podman/podman.sock"),
    ("containerd", "run/containerd/containerd.sock"),
    ("containerd", "run/k3s/containerd/containerd.sock"),
    ("containerd", "var/snap/microk8s/common/run/containerd.sock"),
    ("cri", "run/crio/crio.sock"),
)


class Endpoint(Struct, frozen=True):
    kind: str
    socket: Path

    def __str__(self) -> str:
        return f"{self.kind}:{self.socket}"


def usual(root: Path, variables: Mapping[str, str]) -> tuple[Endpoint, ...]:
    found = [Endpoint(kind, root / path) for kind, path in _USUAL]
    if (named := variables.get("DOCKER_HOST", "")).startswith("unix://"):
        found[0] = Endpoint("docker", Path(named.removeprefix("unix://")))
    if own := variables.get("XDG_RUNTIME_DIR"):
        found.append(Endpoint("docker", Path(own, "docker.sock")))
        found.append(Endpoint("podman", Path(own, "podman/podman.sock")))
    return tuple(dict.fromkeys(found))
