"""Works out what may have changed in one table since its bookmark: from its fingerprint, queues and witnesses."""

from collections.abc import Sequence
from typing import NamedTuple

from gapless.db import quote
from gapless.db.mysql import Connection
from gapless.source.mysql import queue
from gapless.source.mysql.capture import Capture
from gapless.source.mysql.progress import Bookmark, Present
from gapless.source.mysql.queue import Taken
from gapless.source.mysql.witnesses import Part, Witnesses
from gapless.source.plan import Tap

_TRUNCATED = "it, or a table that it is read from, may have been truncated"


class Changes(NamedTuple):
    bookmark: Bookmark  # the next one, but for its token
    whole: str | None  # why only a rescan can tell, if that is so
    taken: Sequence[Taken] = ()  # for each tap
    queued: bool = False
    ahead: int = 0


def find_changes(db: Connection, capture: Capture, before: Bookmark, now: Present) -> Changes:
    plan, receipt = capture.plan, now.receipt(capture.plan.spec.table)
    taken = [Taken(name, db.stream(f"SELECT id, entry FROM {quote(name)}")) for name in capture.queues]
    whole = before.mismatch(plan.spec.table, now)
    if not whole and before.fingerprint != capture.fingerprint:
        whole = "it was restored or altered, or its triggers were"

    witnesses = []
    for n, (tap, queued) in enumerate(zip(plan.taps, taken, strict=True)):
        if n > 0:
            queued.entries.discard(b"[null]")  # it joins nothing
        whole = whole or _why_not_by_key(tap, queued)
        chosen = {}
        for part in Part.all_of(db, tap):
            old = None if whole else before.witnesses[n][part.name]
            if old and before.loads == now.loads and _still_stand(old, queued):
                chosen[part.name] = old
                continue
            chosen[part.name] = new = part.choose(unique=n == 0)
            if old and before.loads != now.loads and not _account_for(part, old, new, queued):
                whole = _TRUNCATED
        witnesses.append(chosen)

    after = Bookmark(capture.fingerprint, now.claim, 0, receipt, now.server, now.loads, witnesses)
    # A pass with nothing to publish still makes up for an acknowledgement that was lost.
    has_work = receipt != before.token or any(queued.count or queued.entries for queued in taken)
    return Changes(after, whole, taken, has_work, ahead=receipt if receipt > before.token else 0)


def _why_not_by_key(tap: Tap, queued: Taken) -> str | None:
    if queued.overflowed:
        return "too many rows were written to look each one up"
    if not all(queue.is_usable(tap, entry) for entry in queued.entries):
        return "a write could not be queued by key"
    return None


def _still_stand(witnesses: Witnesses, queued: Taken) -> bool:
    """Whether they are as good as new ones, given that nothing was truncated."""
    return not queued.entries if witnesses.are_all else queued.entries.isdisjoint(witnesses.entries)


def _account_for(part: Part, old: Witnesses, new: Witnesses, queued: Taken) -> bool:
    """Whether the queue can tell all that has happened to these rows. It may add entries to make that so."""
    untouched = set(old.entries) - queued.entries
    if not untouched.isdisjoint(new.entries) or part.has_any(untouched):
        return True
    # If the witnesses were all the rows, a TRUNCATE took just those, and they can be looked up like any others.
    if old.are_all and queued.entries.issuperset(new.entries):
        queued.entries.update(old.entries)
        return True
    return False
