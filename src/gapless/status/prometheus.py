"""The report and the counters as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gapless.clock import SECOND
from gapless.status.counters import Series
from gapless.status.recorder import BUCKETS
from gapless.status.report import Report

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Of each thing in the report: its field, the metric's name, and its help.
_OF_REPORT = (
    ("ok", "ok", "1 if `gapless status` finds no problem."),
    ("source_reachable", "source_up", "1 if the source can be reached."),
    ("store_bytes", "store_size_bytes", "The store's size on disk."),
)
_OF_TABLE = (
    ("rows", "table_rows", "Live rows in the store."),
    ("backlog", "table_backlog", "Entries that wait in the table's queue."),
    ("log_behind_bytes", "table_log_behind_bytes", "How much of the source's log a server has yet to read."),
    ("last_change", "table_last_change_timestamp_seconds", "When a change was last published."),
    ("last_pass", "table_last_pass_timestamp_seconds", "When it was last passed, or found idle."),
)
_OF_LOAD = (
    ("last_load", "table_last_load_timestamp_seconds", "When a load of files last succeeded."),
    ("last_refusal", "table_last_load_refusal_timestamp_seconds", "When a load of files was last refused."),
)
_OF_KEY = (
    ("last_request", "key_last_request_timestamp_seconds", "When the key was last used."),
    ("rate_used", "key_rate_used", "Requests in the key's present hour."),
    ("rate_limit", "key_rate_limit", "Requests that the key may make in an hour."),
)
_OF_WEBHOOK = (
    ("failures", "key_webhook_failures", "Calls to the key's webhook that have failed in a row."),
    ("last_success", "key_webhook_last_success_timestamp_seconds", "When a call last succeeded."),
)
_OF_CHECKPOINT = (
    ("lag_seconds", "key_lag_seconds", "How long the key has lacked a change that it may see."),
    ("expires_in_seconds", "key_checkpoint_expires_in_seconds", "Time until the key's checkpoint expires."),
)


class _Metrics(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def render(report: Report, counts: Counter[Series]) -> bytes:
    return generate_latest(_Metrics([_asleep(False), *_of_report(report), *_of_requests(counts)]))


def render_asleep() -> bytes:
    return generate_latest(_Metrics([_asleep(True)]))


def _asleep(value: bool) -> Metric:
    return GaugeMetricFamily("gapless_asleep", "1 if this server is idle, and so knows none of the rest.", value)


def _of_report(report: Report) -> Iterator[Metric]:
    keys = [key for key in report.keys if key.state == "active"]
    yield from _gauges(_OF_REPORT, [], [([], report)])
    yield from _gauges(_OF_TABLE + _OF_LOAD, ["table"], [([table.name], table) for table in report.tables])
    yield from _gauges(_OF_KEY, ["key"], [([key.name], key) for key in keys])
    yield from _gauges(_OF_WEBHOOK, ["key"], [([key.name], key.webhook) for key in keys if key.webhook])
    yield from _gauges(_OF_CHECKPOINT, ["key", "table"], [([k.name, c.table], c) for k in keys for c in k.checkpoints])

    healthy = GaugeMetricFamily("gapless_table_ok", "1 unless it is pending, stalled or at fault.", labels=["table"])
    changes = CounterMetricFamily("gapless_table_changes", "Changes published.", labels=["table"])
    capture = GaugeMetricFamily("gapless_table_capture", "1 for how its changes are found.", labels=["table", "by"])
    for table in report.tables:
        if table.capture:
            capture.add_metric([table.name, table.capture], 1)
        healthy.add_metric([table.name], table.state == "ok")
        if table.last_pass:  # or else its count is unknown, and a 0 would read as a reset
            changes.add_metric([table.name], table.changes)
    yield from (healthy, changes, capture)


def _gauges(
    fields: Iterable[tuple[str, str, str]], labels: list[str], things: list[tuple[list[str], object]]
) -> Iterator[Metric]:
    for field, name, help_ in fields:
        gauge = GaugeMetricFamily(f"gapless_{name}", help_, labels=labels)
        for names, thing in things:
            if (value := getattr(thing, field)) is not None:
                gauge.add_metric(names, value.timestamp() if isinstance(value, datetime) else value)
        yield gauge


def _of_requests(counts: Counter[Series]) -> Iterator[Metric]:
    requests = CounterMetricFamily("gapless_requests", "Requests answered.", labels=["route", "status"])
    durations = HistogramMetricFamily(
        "gapless_request_duration_seconds", "Time to make a response, long polls apart.", labels=["route"]
    )
    bounds = [*map(str, BUCKETS), "+Inf"]
    for (what, route, status), count in sorted(counts.items()):
        if what == "requests":
            requests.add_metric([route, str(status)], count)
        elif what == "microseconds":
            within = accumulate(counts["bucket", route, bucket] for bucket in range(len(bounds)))
            durations.add_metric([route], list(zip(bounds, within, strict=True)), count / SECOND)
    yield from (requests, durations)
