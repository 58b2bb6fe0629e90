"""Metrics as tables: rows of figures, and what to read from each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

T = TypeVar("T")
Series = tuple[str, str, Callable[[T], float | None]]
"""A name after the prefix, its help, and its value if known. A name in _total is a counter."""


def families(
    series: Iterable[Series[T]],
    labels: Sequence[str],
    rows: Sequence[tuple[Sequence[str], T]],
    prefix: str = "vgpud_",
) -> Iterator[Metric]:
    for name, meaning, read in series:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(prefix + name, meaning, labels=labels)
        for values, row in rows:
            if (value := read(row)) is not None:
                family.add_metric(values, value)
        yield family


class _Given(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def exposition(metrics: Iterable[Metric]) -> bytes:
    return generate_latest(_Given(metrics))
