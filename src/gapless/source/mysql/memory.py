"""What outlasts a snapshot. Losing any of it changes no answer."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from gapless.config.spec import Spec
from gapless.db.mysql import Connection
from gapless.source.mysql import replication
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.definer import DefinerError
from gapless.source.mysql.exchanges import Alters

_REVIEW_EVERY = 2.0  # seconds


class Known(NamedTuple):
    """Capture that was sound when its tables were last described."""

    capture: TableCapture
    since: float  # by the monotonic clock: from when on it is known to have had this fingerprint
    loads: str = ""  # `Present.loads` when it was last found to be current


@dataclass
class Memory:
    known: dict[str, Known] = field(default_factory=dict)
    quiet: dict[str, tuple[str, str]] = field(default_factory=dict)  # a bookmark, and `loads` when it needed no pass
    out_of_reach: set[str] = field(default_factory=set)  # locked or gone when last asked, so a survey passes them by
    surveyed: list[Spec] = field(default_factory=list)  # the tables of the last survey
    alters: Alters | None = None
    _reviewed: float = field(default_factory=time.monotonic)
    _reviews: int = 0

    def recall(self, spec: Spec) -> Known | None:
        known = self.known.get(spec.table)
        return known if known and known.capture.plan.spec == spec else None

    def learn(self, db: Connection, spec: Spec) -> Known | None:
        """Describe a table's capture afresh. Returns None unless it is sound. Raises DefinerError."""
        before = self.known.pop(spec.table, None)
        capture = TableCapture.of(db, spec)
        if not capture.is_sound(db):
            return None
        is_same = before and before.capture.fingerprint == capture.fingerprint
        self.known[spec.table] = known = Known(capture, before.since if before and is_same else time.monotonic())
        return known

    def is_due_for_review(self) -> bool:
        return time.monotonic() > self._reviewed + _REVIEW_EVERY

    def review(self, db: Connection) -> None:
        """Accounts and replication change with no DDL. They mostly affect all tables alike, so it asks about one."""
        self._reviewed, self._reviews = time.monotonic(), self._reviews + 1
        captures = [known.capture for spec in self.surveyed if (known := self.recall(spec))]
        if not captures:
            return
        with suppress(DefinerError):
            if captures[self._reviews % len(captures)].is_vouched_for(db) and not replication.obstacle(db):
                return
        self.known.clear()
