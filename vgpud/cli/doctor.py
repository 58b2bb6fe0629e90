from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

import click
import msgspec

from vgpud import config, paths
from vgpud.cli import options
from vgpud.doctor.report import Check, Report, Verdict

_COLOURS = {Verdict.OK: "green", Verdict.WARNING: "yellow", Verdict.FAILED: "red"}
SYSTEM_CONFIG = Path("/etc/vgpud/config.toml")


@click.command("doctor")
@options.as_json
@click.option(
    "--config",
    "file",
    metavar="FILE",
    envvar="VGPUD_CONFIG",
    help=f"The daemon's. Default: {SYSTEM_CONFIG}, if there is one.",
)
@click.option(
    "--simulate", is_flag=True, default=None, help="With no daemon, use a simulated card."
)
@click.option("--run-dir", metavar="DIR", help="The daemon's run directory.")
def command(as_json: bool, file: str | None, **flags: object) -> None:
    """Check this node, and prove that limits hold on it.

    The proofs are small tenants, in room that is promised to nobody. With no daemon running it
    starts one of its own. The exit status is 1 if a check fails.
    """
    from vgpud.doctor.examination import examine  # slow to import

    if not (flags["run_dir"] or os.environ.get("VGPUD_RUN_DIR")):
        found = paths.find_run_dir()
        flags["run_dir"] = str(found) if os.access(found / paths.SOCKET_NAME, os.F_OK) else None
    usual = SYSTEM_CONFIG if os.access(SYSTEM_CONFIG, os.R_OK) else None
    settings = config.load(Path(file) if file else usual, os.environ, flags)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that we clean up
    report = examine(settings, (lambda _: None) if as_json else _show)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        _sum_up(report)
    sys.exit(not report.ok)


def _show(check: Check) -> None:
    verdict = click.style(f"{check.verdict:8}", fg=_COLOURS.get(check.verdict))
    click.echo(f"{verdict} {check.name}: {check.detail}")
    if check.fix:
        click.echo(f"{'':8} Fix: {check.fix}")


def _sum_up(report: Report) -> None:
    from vgpud.cli import tables

    out = tables.console()
    rows = [
        (e.name, f"{e.assumed:g} {e.unit}", f"{e.measured:g}", "" if e.holds else "not as assumed")
        for e in report.assumptions
    ]
    if rows:
        out.print()
        out.print(tables.table(("HARDWARE", "ASSUMED", "MEASURED", ""), rows))
    failed = sum(each.verdict is Verdict.FAILED for each in report.checks)
    summary = f"{failed} failed." if failed else "Nothing failed."
    out.print(f"\n{summary}" + " The card is simulated." * report.simulated)
