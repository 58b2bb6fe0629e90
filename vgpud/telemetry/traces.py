"""Spans go out over OTLP/HTTP when the standard OTEL_* variables ask for that."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from vgpud import __version__
from vgpud.errors import UsageError

log = logging.getLogger(__name__)

# A dead collector must not hold up a shutdown.
FLUSH_SECONDS = 2.0


def _exporter_name() -> str:
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    implied = "otlp" if any(map(os.environ.get, endpoints)) else "none"
    name = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or implied
    if name not in ("otlp", "console", "none"):
        raise UsageError(
            f"OTEL_TRACES_EXPORTER: {name!r} is not supported: use otlp, console or none"
        )
    protocols = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, protocols)), "http/protobuf").strip().lower()
    if name == "otlp" and protocol != "http/protobuf":
        # An operator may set this for a whole cluster, which is no reason to stop sharing GPUs.
        log.error("no traces: OTLP over %s is not supported; use http/protobuf", protocol)
        return "none"
    return name


@contextmanager
def exporting(service: str = "vgpud") -> Iterator[None]:
    name = _exporter_name()
    if name == "none":
        yield
        return

    # These cost several MiB, which a daemon with no collector does not pay.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    ours = Resource.create({"service.name": service, "service.version": __version__})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    exporter = OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
