"""The report in words and cells, for `gapless status`."""

from datetime import datetime

from gapless.access.keys.key_settings import owner_pairs
from gapless.status.report import KeyStatus, Report, Rescan, TableStatus

TABLE_HEADER = ("TABLE", "STATE", "ROWS", "LAST CHANGE", "BACKLOG", "LAST RESCAN")
LOAD_HEADER = ("LOADED TABLE", "LAST LOAD", "LAST REFUSAL")
KEY_HEADER = ("KEY", "STATE", "OWNERS", "LAST REQUEST", "LAG", "CHECKPOINT EXPIRES", "RATE USED", "WEBHOOK")


def span(seconds: float) -> str:
    """In the largest unit of which there are two, rounded down."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds // 1:.0f}s" if seconds >= 1 else "<1s"


def table_rows(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            table.name,
            table.state,
            f"{table.rows:,}",
            _ago(table.last_change, report),
            _backlog(table),
            _rescan(table.last_rescan, report) if table.last_rescan else "",
        )
        for table in report.tables
    ]


def _backlog(table: TableStatus) -> str:
    if table.backlog is not None:
        return f"{table.backlog:,}"
    return f"log, {(table.log_behind_bytes or 0) / 1e6:,.1f} MB" if table.capture == "log" else table.capture or ""


def _rescan(rescan: Rescan, report: Report) -> str:
    return _ago(rescan.began, report) + (f", because {rescan.reason}" if rescan.reason else "")


def load_rows(report: Report) -> list[tuple[str, ...]]:
    loaded = [table for table in report.tables if table.last_load or table.last_refusal]
    return [(table.name, _ago(table.last_load, report), _ago(table.last_refusal, report)) for table in loaded]


def key_rows(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            key.name,
            key.state,
            " ".join(owner_pairs(key.owners)),
            _ago(key.last_request, report),
            _lag(key),
            _expiry(key),
            f"{key.rate_used:,}" + ("" if key.rate_limit is None else f" of {key.rate_limit:,}"),
            key.webhook.state if key.webhook else "",
        )
        for key in report.keys
    ]


def _ago(moment: datetime | None, report: Report) -> str:
    return f"{span((report.time - moment).total_seconds())} ago" if moment else "never"


def _lag(key: KeyStatus) -> str:
    if key.lag_seconds is None:
        return ""
    return span(key.lag_seconds) if key.lag_seconds else "0"


def _expiry(key: KeyStatus) -> str:
    if key.expires_in_seconds is None:
        return "never" if key.checkpoints else ""
    return f"in {span(key.expires_in_seconds)}" if key.expires_in_seconds else "expired"
