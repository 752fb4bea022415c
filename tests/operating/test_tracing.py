"""The manual's recipe for OpenTelemetry."""

import re
from contextlib import closing
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import gapless
from support.hosted import Host
from support.site import eventually

PAGE = Path(__file__).parents[2] / "docs/metrics.md"


def test_a_request_becomes_one_span_of_its_callers_trace(sqlite_site, monkeypatch):
    sqlite_site.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)")
    monkeypatch.setenv("GAPLESS_CONFIG", str(sqlite_site.configure("[tables.birds.watermark]").config))
    exporter, provider, recipe = InMemorySpanExporter(), TracerProvider(), {}
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # set_tracer_provider could not be undone
    exec(re.search(r"## Tracing.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], recipe)
    key = gapless.Keys().create("acme", type="raw")

    def exported():
        assert exporter.get_finished_spans()
        return exporter.get_finished_spans()

    with closing(Host(recipe["app"])) as host:
        host.wait_for("/_gapless/health")
        headers = {"X-API-Key": key, "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        assert host.http.get("/birds", headers=headers).json()["data"] == []
        [span] = eventually(exported)

    assert (span.name, f"{span.context.trace_id:x}", f"{span.parent.span_id:x}") == ("GET /birds", "ab" * 16, "cd" * 8)
    assert 200 in span.attributes.values() and key not in span.to_json()
