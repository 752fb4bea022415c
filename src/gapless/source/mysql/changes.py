"""Works out what may have changed in one table since its bookmark: from its fingerprint, queues and witnesses."""

from typing import NamedTuple

from gapless.db.mysql import Connection
from gapless.source.mysql import queue
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.exchanges import Alters
from gapless.source.mysql.progress import Bookmark, Present
from gapless.source.mysql.queue import Taken
from gapless.source.mysql.witnesses import Part, Witnesses


class Changes(NamedTuple):
    bookmark: Bookmark  # the next one, but for its token
    rescan_reason: str | None  # why only a rescan can tell, if that is so
    taken: Taken | None = None  # a polled table has no queues
    queued: bool = False
    ahead: int = 0
    unwatched: list[int] | None = None  # see `Taps`


def find_changes(
    db: Connection, capture: TableCapture, before: Bookmark, now: Present, alters: Alters | None
) -> Changes:
    """`alters` is needed only if `loads` has changed."""
    plan, receipt = capture.plan, now.receipt(capture.plan.spec.table)
    taken = Taken(capture.queues, len(plan.taps))
    taken.read(db)
    for entries in taken.entries[1:]:
        entries.difference_update([*filter(queue.has_null, entries)])  # those join nothing
    rescan_reason, unwatched = _what_was_missed(capture, before, now, taken, alters)

    witnesses, may_be_truncated = [], before.loads != now.loads
    for n, (tap, entries) in enumerate(zip(plan.taps, taken.entries, strict=True)):
        chosen = {}
        for part in Part.all_of(db, tap):
            old = None if {0, n} & unwatched else before.witnesses[n][part.name]
            if old and not may_be_truncated and _still_stand(old, entries):
                chosen[part.name] = old
                continue
            chosen[part.name] = new = part.choose(unique=n == 0)
            if old and may_be_truncated and not _account_for(part, old, new, entries):
                rescan_reason = rescan_reason or "it, or a table that it is read from, may have been truncated"
                unwatched.add(n)
        witnesses.append(chosen)

    altered = alters.counted if alters else before.alters
    after = Bookmark(
        capture.fingerprint,
        now.claim,
        0,
        receipt,
        now.server,
        now.loads,
        witnesses,
        now.replicated,
        altered,
        capture.tap_fingerprints,
    )
    # A pass with nothing to publish still makes up for an acknowledgement that was lost.
    queued = receipt != before.token or taken.count > 0 or any(taken.entries) or bool(rescan_reason)
    ahead = receipt if receipt > before.token else 0
    return Changes(
        after, rescan_reason, taken, queued, ahead, sorted(unwatched) if rescan_reason and 0 not in unwatched else None
    )


def _what_was_missed(
    capture: TableCapture, before: Bookmark, now: Present, taken: Taken, alters: Alters | None
) -> tuple[str | None, set[int]]:
    """Why the queues may not tell every change, and for which taps. Tap 0 stands for them all."""
    plan, rescan_reason, unwatched = capture.plan, None, set[int]()
    if reason := before.mismatch(plan.spec.table, now):
        return reason, {0}
    if before.fingerprint != capture.fingerprint:
        rescan_reason = "it was restored or altered, or its triggers were"
        if len(before.taps) != len(plan.taps):
            return rescan_reason, {0}
        unwatched = {n for n, fingerprint in enumerate(capture.tap_fingerprints) if fingerprint != before.taps[n]}
    if alters and alters.may_have_exchanged(plan, since=before.alters):
        return rescan_reason or "a table was altered, which may have exchanged one of its partitions", {0}
    if taken.overflowed:
        return rescan_reason or "too many rows were written to look each one up", {0}
    for n, (tap, entries) in enumerate(zip(plan.taps, taken.entries, strict=True)):
        if taken.has_whole_table or not all(queue.is_usable(tap, entry) for entry in entries):
            rescan_reason = rescan_reason or "a write could not be queued by key"
            unwatched.add(n)
    return rescan_reason, unwatched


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
