from __future__ import annotations

from collections.abc import Iterator

import click
import msgspec

from vgpud.api.client import Client
from vgpud.cli import options
from vgpud.core.snapshot import CardStatus, Snapshot, TenantCardStatus, TenantStatus
from vgpud.core.units import format_size

MOST_PIDS_SHOWN = 3


@click.command("status")
@options.as_json
@options.daemon_client
def command(client: Client, as_json: bool) -> None:
    """Show the cards and tenants as they are now."""
    snapshot = client.status()
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(snapshot)))
        return

    from vgpud.cli import tables

    out = tables.console()
    for card in snapshot.cards:
        out.print(f"{card.uuid}  {card.name}", style="bold")
        out.print(_summary(card))
        rows = [
            _row(tenant, share)
            for tenant in snapshot.tenants
            for share in tenant.cards
            if share.uuid == card.uuid
        ]
        headings = ("TENANT", "MEMORY", "CORES", "MAX", "USING", "PIDS")
        out.print(tables.table(headings, rows) if rows else "No tenants.")
        out.print()
    for note in _notes(snapshot):
        out.print(note)


def _summary(card: CardStatus) -> str:
    busy = "" if card.cores_used is None else f", {card.cores_used:.0f}% busy"
    return (
        f"{format_size(card.memory_reserved_bytes)} of {format_size(card.memory_total_bytes)} "
        f"and {card.cores_reserved} of 100 cores promised{busy}"
    )


def _row(tenant: TenantStatus, share: TenantCardStatus) -> tuple[str, ...]:
    pids = ",".join(map(str, tenant.pids[:MOST_PIDS_SHOWN]))
    more = len(tenant.pids) - MOST_PIDS_SHOWN
    return (
        tenant.name,
        f"{format_size(share.memory_used_bytes)} of {format_size(share.memory_limit_bytes)}",
        str(share.cores),
        str(share.max_cores),
        f"{share.cores_used:.1f}",
        f"{pids} +{more}" if more > 0 else pids or "-",
    )


def _notes(snapshot: Snapshot) -> Iterator[str]:
    if snapshot.simulated:
        yield "These figures are simulated."
    yield from (f"{each.name} is down: {each.problem}" for each in snapshot.sources if not each.up)
    yield from (
        f"{each.uuid} is unhealthy: {each.problem}" for each in snapshot.cards if each.problem
    )
    present = {card.uuid for card in snapshot.cards}
    for tenant in snapshot.tenants:
        if tenant.problem:
            yield f"{tenant.name} is not enforced: {tenant.problem}"
        for share in tenant.cards:
            if share.uuid not in present:
                yield f"{tenant.name} holds a share of {share.uuid}, which is missing"
            if share.estimated_batches:
                yield (
                    f"{tenant.name}: CUDA events failed to time {share.estimated_batches} batches, "
                    "which were charged by estimate"
                )
