"""What tenants get against what they ask for: `uv run python -m benchmarks.accuracy`.

Real processes run under the real shim and daemon on a simulated card, and the simulator's own
count of GPU time is the judge.
"""

from __future__ import annotations

import subprocess
import time
from collections.abc import Sequence

import click

from benchmarks import report
from vgpud import paths
from vgpud.sandbox import Sandbox, stop

SETTLE_SECONDS = 2
CAPS = (10, 30, 50)
LOADS = {
    "20 us kernels": "--kernel-us 20",
    "1 ms kernels": "--kernel-us 1000",
    "50 ms kernels": "--kernel-us 50000",
    "a sync after each 200 us kernel": "--kernel-us 200 --sync 1",
    "4 ms graphs": "--kernel-us 200 --kernels 20 --graph 1",
}


def measure(shape: str, caps: Sequence[int], seconds: int) -> list[float]:
    """One tenant for each cap, each alone on a card of its own."""
    with Sandbox({"VGPUD_SIMULATOR_CARDS": str(len(caps))}) as sandbox:
        command = [str(paths.SAMPLE_LOAD), "--seconds", str(seconds + 60), *shape.split()]
        programs = [
            sandbox.run(
                ["--cores", str(cap), "--gpu", card.uuid], command, stdout=subprocess.DEVNULL
            )
            for cap, card in zip(caps, sandbox.client.status().cards, strict=True)
        ]
        time.sleep(SETTLE_SECONDS)
        first = sandbox.machine.truth()
        time.sleep(seconds)
        last = sandbox.machine.truth()
        for program in programs:
            stop(program)
    return [last.cores_since(first, each.pid, card=card) for card, each in enumerate(programs)]


@click.command(help=__doc__)
@click.option("--seconds", default=30, type=click.IntRange(1), show_default=True)
def main(seconds: int) -> None:
    rows = []
    for title, shape in LOADS.items():
        report.progress(title)
        rows.append([title, *(f"{got:.1f}" for got in measure(shape, CAPS, seconds))])
    print(f"Simulated card. {report.hardware()}. Percent of GPU time over {seconds} s.")
    report.print_table(["Alone on a card", *(f"cap {cap}" for cap in CAPS)], rows)


if __name__ == "__main__":
    main()
