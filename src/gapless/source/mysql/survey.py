"""Finds the tables that have no work, in a few statements for many tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pymysql

from gapless.config.spec import Spec
from gapless.db.mysql import Connection
from gapless.source.mysql import catalog, locks, queue
from gapless.source.mysql.capture import TableCapture
from gapless.source.mysql.exchanges import Alters
from gapless.source.mysql.memory import Memory
from gapless.source.mysql.progress import Bookmark
from gapless.source.mysql.witnesses import Part

_AT_ONCE = 25


class _Answers(NamedTuple):
    holding: set[str]  # the tables whose condition holds
    failed: set[str]  # and those that are locked, gone or changed since the snapshot


def with_empty_queues(db: Connection, memory: Memory, specs: Sequence[Spec]) -> set[str]:
    """It also uses each table that has their triggers, so that a `Present` read afterwards covers those."""
    conditions = {}
    for spec in specs:
        if spec.table not in memory.out_of_reach and (known := memory.recall(spec)):
            tests = [f"EXISTS (SELECT 1 FROM {queue.entries_in(name)})" for name in known.capture.queues]
            conditions[spec.table] = f"NOT ({' OR '.join(tests)} OR {locks.opening(known.capture.tables)})"
    answers = _ask(db, conditions)
    memory.out_of_reach |= answers.failed
    return answers.holding


def untouched_by_ddl(
    db: Connection, other: Connection, suspects: Sequence[tuple[TableCapture, Bookmark]], alters: Alters
) -> set[str]:
    """Of tables with empty queues, those that were neither altered nor truncated since their bookmarks.

    `db` holds the snapshot. The catalog is read by `other`, since inside a snapshot MySQL may show it as it was.
    """
    described = catalog.describe_all(other, {name for capture, _ in suspects for name in capture.tables})
    conditions = {}
    for capture, bookmark in suspects:
        is_same = bookmark.fingerprint == capture.fingerprint and capture.fits(described)
        if is_same and not alters.may_have_exchanged(capture.plan, since=bookmark.alters):
            conditions[capture.plan.spec.table] = " AND ".join(
                part.is_intact(witnesses[part.name])
                for tap, witnesses in zip(capture.plan.taps, bookmark.witnesses, strict=True)
                for part in Part.all_of(db, tap)
            )
    return _ask(db, conditions).holding


def _ask(db: Connection, conditions: Mapping[str, str]) -> _Answers:
    names, answers = list(conditions), _Answers(set(), set())
    groups = [names[start : start + _AT_ONCE] for start in range(0, len(names), _AT_ONCE)]
    for group in groups:  # it grows as we go
        selected = ", ".join(f"({conditions[name]}) AS t{n}" for n, name in enumerate(group))
        try:
            [found] = db.select_briefly(selected)
        except pymysql.Error:
            if db.closed:
                raise
            if len(group) == 1:
                answers.failed.update(group)
            else:  # one of them must not hold up the others
                groups += ([name] for name in group)
        else:
            answers.holding.update(name for name, holds in zip(group, found, strict=True) if holds)
    return answers
