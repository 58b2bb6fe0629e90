"""Metrics as tables: rows of figures, and what to read from each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

T = TypeVar("T")
Series = tuple[str, str, Callable[[T], float | None]]
"""A name after the prefix, its help, and its value if known. A name in _total is a counter."""


_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def families(
    series: Iterable[Series[T]],
    labels: Sequence[str],
    rows: Sequence[tuple[Sequence[str], T]],
    prefix: str = "vgpud_",
) -> Iterator[str]:
    """In Prometheus's text format, a family at a time.

    prometheus-client would escape the labels anew for each sample, which is most of a scrape.
    """
    labelled = [(_labels(labels, values), row) for values, row in rows]
    for short_name, meaning, read in series:
        name, kind = prefix + short_name, "counter" if short_name.endswith("_total") else "gauge"
        yield f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n" + "".join(
            [
                f"{name}{text} {float(value)!r}\n"
                for text, row in labelled
                if (value := read(row)) is not None
            ]
        )


def _labels(names: Sequence[str], values: Sequence[str]) -> str:
    pairs = zip(names, values, strict=True)
    text = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs)
    return f"{{{text}}}" if text else ""


class _Given(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def rendered(metrics: Iterable[Metric]) -> str:
    return generate_latest(_Given(metrics)).decode()


def exposition(parts: Iterable[str]) -> bytes:
    return "".join(parts).encode()
