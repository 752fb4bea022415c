"""What is kept of a request once it is answered: its count, its key's checkpoint and, if it is news, a line of log."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from gapless.logs import ACCESS
from gapless.status.checkpoints import Checkpoint
from gapless.status.recorder import Recorder
from gapless.store.model import ApiKey

log = logging.getLogger(ACCESS)

_LINES_A_SECOND = 20  # in one worker, so that a client in a loop can fill no disk and slow nobody

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:;/=+@|{}-]{1,200}")  # what proxies and frameworks make, and no space or quote
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(slots=True)
class LogEntry:
    """Filled in as the request goes along."""

    id: str  # ours, which no client can choose or repeat
    method: str
    route: str  # as configured. The rest of a URL is the client's text, and may hold a secret.
    began: float
    their_id: str | None = None
    traceparent: str | None = None
    key: ApiKey | None = None
    checkpoint: Checkpoint | None = None
    long_poll: bool = False
    idle: bool = False  # whether a sync or a shape had nothing to report
    refusal: str | None = None  # its code
    reason: str | None = None  # for that

    def note_ids(self, headers: Mapping[str, str], secret: str) -> None:
        """Keep the ids that the request came with, if they are fit for a log."""
        if (given := headers.get("x-request-id")) and _REQUEST_ID.fullmatch(given) and not (secret and secret in given):
            self.their_id = given
        if found := _TRACEPARENT.match(headers.get("traceparent", "")):  # a later version may add to it
            self.traceparent = found[0]

    @property
    def ids(self) -> str:
        return f"{self.id} ({self.their_id})" if self.their_id else self.id


class AccessLog:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._second = self._lines = self._left_out = 0

    def end(self, log_entry: LogEntry, status: int) -> None:
        seconds = time.monotonic() - log_entry.began
        self._recorder.count(log_entry.route, status, None if log_entry.long_poll else seconds)
        if log_entry.key and log_entry.checkpoint and status == 200 and log_entry.method == "GET":
            self._recorder.checkpoints.see(log_entry.key, log_entry.checkpoint)
        if logs_every_request() or (self._has_room() if log_entry.refusal else log_entry.method == "PATCH"):
            write_line(log_entry, status, self._left_out)
            self._left_out = 0

    def _has_room(self) -> bool:
        """For one more refusal in this second."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        self._lines += 1
        self._left_out += self._lines > _LINES_A_SECOND
        return self._lines <= _LINES_A_SECOND


def logs_every_request() -> bool:
    return log.isEnabledFor(logging.DEBUG)


def write_line(log_entry: LogEntry, status: int, left_out: int = 0) -> None:
    words = [log_entry.ids, log_entry.method[:10], log_entry.route, str(status), log_entry.refusal]
    words.append(f"{(time.monotonic() - log_entry.began) * 1000:.0f}ms")
    words.append(f"key={log_entry.key.name!r}" if log_entry.key else None)
    words.append(f"traceparent={log_entry.traceparent}" if log_entry.traceparent else None)
    words.append(f"reason={log_entry.reason[:400]!r}" if log_entry.reason else None)
    words.append(f"(after {left_out} refusals not logged)" if left_out else None)
    log.log(logging.WARNING if status >= 500 else logging.INFO, "%s", " ".join(filter(None, words)))
