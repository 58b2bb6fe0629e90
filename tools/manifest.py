"""Renders deploy/vgpud.yaml from the chart: `python -m tools.manifest`. It needs helm."""

from __future__ import annotations

import subprocess

from tools.native import ROOT

FILE = ROOT / "deploy/vgpud.yaml"
HEADER = """\
# The chart at its defaults, rendered by `python -m tools.manifest`.
# Set vgpud's image, and give kube-scheduler's your cluster's version.
"""


def render(*flags: str) -> str:
    where = ("--namespace=kube-system", "--kube-version=1.34.3")
    command = [
        "helm",
        "template",
        "vgpud",
        str(ROOT / "deploy/chart"),
        "--no-hooks",
        *where,
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def plain() -> str:
    """Less the blank lines and comments, which differ between versions of helm."""
    lines = (line.rstrip() for line in render().splitlines())
    return HEADER + "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))


if __name__ == "__main__":
    FILE.write_text(plain())
