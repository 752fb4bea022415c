"""The report. As JSON, it is what `gapless status --json` prints."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Style = Literal["watermark", "position", "tables", "sync"]


class Rescan(Struct):
    began: datetime
    reason: str | None  # None if release 0.1 made it


class BadRowStatus(Struct):
    key: str | None  # as JSON, cut to 200 characters; None if it is null
    owners: list[str]  # whose answers are stale
    since: datetime
    problem: str  # with the remedy


class TableStatus(Struct, kw_only=True):
    name: str
    state: Literal["ok", "pending", "stalled", "fault"]
    rows: int = 0
    changes: int = 0
    last_change: datetime | None = None
    last_pass: datetime | None = None
    last_rescan: Rescan | None = None
    awaits_rescan: str | None = None  # why it needs one that has not ended
    backlog: int | None = None  # None for a polled table, and for one that cannot be read
    capture: str | None = None  # how its changes are being found: "triggers", "log" or "scan"
    scanned_because: str | None = None  # why the log does not tell them, though it is meant to
    log_behind_bytes: int | None = None  # how much of the source's log a server has yet to read
    private_columns: list[str] = []  # that came after its columns were fixed
    fault: str | None = None  # with the remedy
    bad_rows: list[BadRowStatus] = []  # that cannot be published. The others are.
    last_load: datetime | None = None  # of files, by `gapless load`
    last_refusal: datetime | None = None
    refusal: str | None = None  # where and why, with no cell of the file


class CheckpointStatus(Struct, kw_only=True):
    table: str
    style: Style
    state: Literal["ok", "expiring", "expired"]
    lag_seconds: float
    expires_in_seconds: float | None  # None for never


class WebhookStatus(Struct, kw_only=True):
    host: str  # the rest of its URL may hold a secret
    state: Literal["ok", "untried", "failing", "paused"]
    last_success: datetime | None
    failures: int  # in a row
    failing_since: datetime | None
    error: str | None


class KeyStatus(Struct, kw_only=True):
    name: str
    state: Literal["active", "disabled", "expired"]
    owners: dict[str, str | list[str]]
    last_request: datetime | None
    rate_used: int
    rate_limit: int | None
    lag_seconds: float | None  # the greatest of its checkpoints'; None if it has none
    expires_in_seconds: float | None  # the least
    checkpoints: list[CheckpointStatus]
    webhook: WebhookStatus | None = None


class Report(Struct, kw_only=True):
    ok: bool  # whether there is no problem
    time: datetime
    problems: list[str]  # what the operator must mend
    warnings: list[str]
    source_reachable: bool
    store_bytes: int
    tables: list[TableStatus]
    keys: list[KeyStatus]
