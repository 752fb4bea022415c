"""Polls of a SQLite file. Its rows do not say when they were written, so a poll reads either all of them or none."""

import hashlib

import apsw

from gapless.source.plan import Plan
from gapless.source.sqlite import rendering

_CLOCKS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
_UNSTEADY = {*_CLOCKS, "current_date", "current_time", "current_timestamp", "random", "randomblob"}


def content_mark(before: object, after: object) -> str:
    """A name for what a snapshot shows, given the file's pulse on each side of its start. Empty if they differ."""
    return hashlib.sha256(repr(before).encode()).hexdigest()[:32] if before == after else ""


def is_steady(db: apsw.Connection, plan: Plan) -> bool:
    """Whether only a commit can change a plan's rows. SQLite's program for the query shows what any view calls."""
    query = rendering.query(plan.layout.columns, plan.values, plan.owner, f"FROM {plan.joined}")
    program = [(step[1], str(step[5]).partition("(")[0]) for step in db.execute(f"EXPLAIN {query}")]
    return not any(opcode == "VOpen" or (opcode == "Function" and name in _UNSTEADY) for opcode, name in program)
