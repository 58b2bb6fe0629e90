import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.commands import vgpud
from tests.support.program import eventually
from vgpud.sandbox import Sandbox


def test_admission_refusal_and_release_reach_a_collector(stack):
    batches = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            batches.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Collector))
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    with Sandbox({"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "*"}) as node:
        vgpud("run", "--name", "fits", "--cores", "30", "--", "true", env=node.environment)
        eventually(lambda: not node.client.status().tenants)
        vgpud("run", "--name", "huge", "--memory", "1Ti", "--", "true", env=node.environment)

    def attribute(holder, key):
        return next(each.value.string_value for each in holder.attributes if each.key == key)

    assert attribute(batches[0].resource, "service.name") == "vgpud"
    spans = {
        (span.name, attribute(span, "vgpud.tenant")): span
        for batch in batches
        for scope in batch.scope_spans
        for span in scope.spans
    }
    assert set(spans) == {("admit", "fits"), ("release", "fits"), ("admit", "huge")}
    assert spans["release", "fits"].parent_span_id == spans["admit", "fits"].span_id
    assert "does not fit" in spans["admit", "huge"].status.message
