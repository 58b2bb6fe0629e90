from __future__ import annotations

from functools import reduce
from pathlib import Path

import click
import msgspec

from vgpud import config


@click.command("check-config")
@click.argument("file")
def command(file: str) -> None:
    """Check a config file, and print the settings that it gives."""
    settings = config.load(Path(file), {}, {})
    click.echo("# The config is valid.")
    for key in config.KEYS:
        value: object = reduce(getattr, key.split("."), settings)
        plain = value if isinstance(value, int) else str(value)
        click.echo(f"{key} = {msgspec.json.encode(plain).decode()}")
