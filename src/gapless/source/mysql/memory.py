"""What outlasts a snapshot. It only saves work: losing any of it changes no answer."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from gapless.config.spec import Spec
from gapless.db.mysql import Connection
from gapless.source.mysql.capture import Capture


class Known(NamedTuple):
    """Capture that was sound when its tables were last described."""

    capture: Capture
    since: float  # by the monotonic clock: from when on it is known to have had this fingerprint
    loads: str = ""  # `Present.loads` when it was last found to be current


@dataclass
class Memory:
    known: dict[str, Known] = field(default_factory=dict)
    quiet: dict[str, tuple[str, str]] = field(default_factory=dict)  # a bookmark, and `loads` when it needed no pass
    out_of_reach: set[str] = field(default_factory=set)  # locked or gone when last asked, so a survey passes them by
    surveyed: list[Spec] = field(default_factory=list)  # the tables of the last survey

    def recall(self, spec: Spec) -> Known | None:
        known = self.known.get(spec.table)
        return known if known and known.capture.plan.spec == spec else None

    def learn(self, db: Connection, spec: Spec) -> Known | None:
        """Describe a table's capture afresh. Returns None unless it is sound."""
        before = self.known.pop(spec.table, None)
        capture = Capture.of(db, spec)
        if not capture.is_sound(db):
            return None
        is_same = before and before.capture.fingerprint == capture.fingerprint
        self.known[spec.table] = known = Known(capture, before.since if before and is_same else time.monotonic())
        return known
