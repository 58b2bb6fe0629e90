from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import click

from vgpud import config


@click.command("serve")
@click.option("--config", "file", metavar="FILE", envvar="VGPUD_CONFIG", help="A TOML file.")
@click.option("--simulate/--no-simulate", default=None, help="Use a simulated card.")
@click.option("--state-dir", metavar="DIR", help="For records and the installed shim.")
@click.option("--run-dir", metavar="DIR", help="For the socket and tenant files; best a tmpfs.")
@click.option("--listen", metavar="HOST:PORT", help="For /metrics, /healthz and /readyz.")
@click.option("--log-format", metavar="text|json", help="Default: text.")
@click.option("--observe-only", is_flag=True, default=None, help="Report, and admit nobody.")
@click.option("--kubernetes", is_flag=True, default=None, help="Be the kubelet's device plugin.")
@click.option(
    "--node-name", metavar="NAME", help="This node's in the cluster. Default: the host's."
)
def command(file: str | None, **flags: object) -> None:
    """Run the node daemon.

    Flags override VGPUD_* variables, which override the file. SIGHUP reads it again.
    """
    read = partial(config.load, Path(file) if file else None, os.environ, flags)
    settings = read()

    from vgpud import daemon  # slow to import, and `vgpud --help` loads this module

    daemon.serve(settings, read)
