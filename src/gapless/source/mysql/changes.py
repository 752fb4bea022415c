"""Works out what may have changed in one table since its bookmark: from its fingerprint, queues and witnesses."""

from typing import NamedTuple

from gapless.db.mysql import Connection
from gapless.source.mysql import queue
from gapless.source.mysql.capture import Capture
from gapless.source.mysql.exchanges import Alters
from gapless.source.mysql.progress import Bookmark, Present
from gapless.source.mysql.queue import Taken
from gapless.source.mysql.witnesses import Part, Witnesses
from gapless.source.plan import Plan


class Changes(NamedTuple):
    bookmark: Bookmark  # the next one, but for its token
    whole: str | None  # why only a rescan can tell, if that is so
    taken: Taken | None = None  # a polled table has no queues
    queued: bool = False
    ahead: int = 0


def find_changes(db: Connection, capture: Capture, before: Bookmark, now: Present, alters: Alters | None) -> Changes:
    """`alters` is needed only if `loads` has changed."""
    plan, receipt = capture.plan, now.receipt(capture.plan.spec.table)
    taken = Taken(capture.queues, len(plan.taps))
    taken.read(db)
    for entries in taken.entries[1:]:
        entries.discard(b"[null]")  # it joins nothing
    whole = before.mismatch(plan.spec.table, now)
    if not whole and before.fingerprint != capture.fingerprint:
        whole = "it was restored or altered, or its triggers were"
    if not whole and alters and alters.may_have_exchanged(plan, since=before.alters):
        whole = "a table was altered, which may have exchanged one of its partitions"
    whole = whole or _why_not_by_key(plan, taken)

    witnesses, may_be_truncated = [], before.loads != now.loads
    for n, (tap, entries) in enumerate(zip(plan.taps, taken.entries, strict=True)):
        chosen = {}
        for part in Part.all_of(db, tap):
            old = None if whole else before.witnesses[n][part.name]
            if old and not may_be_truncated and _still_stand(old, entries):
                chosen[part.name] = old
                continue
            chosen[part.name] = new = part.choose(unique=n == 0)
            if old and may_be_truncated and not _account_for(part, old, new, entries):
                whole = "it, or a table that it is read from, may have been truncated"
        witnesses.append(chosen)

    altered = alters.counted if alters else before.alters
    after = Bookmark(
        capture.fingerprint, now.claim, 0, receipt, now.server, now.loads, witnesses, now.replicated, altered
    )
    # A pass with nothing to publish still makes up for an acknowledgement that was lost.
    queued = receipt != before.token or taken.count > 0 or any(taken.entries)
    return Changes(after, whole, taken, queued, ahead=receipt if receipt > before.token else 0)


def _why_not_by_key(plan: Plan, taken: Taken) -> str | None:
    if taken.overflowed:
        return "too many rows were written to look each one up"
    by_tap = zip(plan.taps, taken.entries, strict=True)
    if taken.has_whole_table or not all(queue.is_usable(tap, entry) for tap, entries in by_tap for entry in entries):
        return "a write could not be queued by key"
    return None


def _still_stand(witnesses: Witnesses, queued: set[bytes]) -> bool:
    """Whether they are as good as new ones, given that nothing was truncated."""
    return not queued if witnesses.are_all else queued.isdisjoint(witnesses.entries)


def _account_for(part: Part, old: Witnesses, new: Witnesses, queued: set[bytes]) -> bool:
    """Whether the queued entries can tell all that has happened to these rows. It may add some to make that so."""
    untouched = set(old.entries) - queued
    if not untouched.isdisjoint(new.entries) or part.has_any(untouched):
        return True
    # If the witnesses were all the rows, a TRUNCATE took just those, and they can be looked up like any others.
    if old.are_all and queued.issuperset(new.entries):
        queued.update(old.entries)
        return True
    return False
