from __future__ import annotations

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
        value = config.value_of(settings, key)
        if value is None:
            click.echo(f"# {key} is left to vgpud")
        else:
            click.echo(f"{key} = {msgspec.json.encode(_plain(value)).decode()}")


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, int) else str(value)
