"""Finds the tables that have work, in one statement for many tables."""

from collections.abc import Sequence

import pymysql

from gapless.config.spec import Spec
from gapless.db.mysql import BRIEF_SELECT, Connection
from gapless.source.mysql import locks, queue
from gapless.source.mysql.capture import Capture
from gapless.source.mysql.memory import Memory

_AT_ONCE = 50


def with_empty_queues(db: Connection, memory: Memory, specs: Sequence[Spec]) -> set[str]:
    """It also uses each table that has their triggers, so that a `Present` read afterwards covers those."""
    known = [memory.recall(spec) for spec in specs if spec.table not in memory.out_of_reach]
    captures = [each.capture for each in known if each]
    empty: set[str] = set()
    for start in range(0, len(captures), _AT_ONCE):
        some = captures[start : start + _AT_ONCE]
        try:
            empty |= _ask(db, some)
        except pymysql.Error:  # one of them is locked or gone, and must not hold up the others
            for capture in some:
                try:
                    empty |= _ask(db, [capture])
                except pymysql.Error:
                    if db.closed:
                        raise
                    memory.out_of_reach.add(capture.plan.spec.table)
    return empty


def _ask(db: Connection, captures: list[Capture]) -> set[str]:
    tests = []
    for capture in captures:
        has_entries = " OR ".join(f"EXISTS (SELECT 1 FROM {queue.entries_in(name)})" for name in capture.queues)
        tests.append(f"{has_entries} OR {locks.opening(capture.tables)}")
    [found] = db.query(f"{BRIEF_SELECT} {', '.join(f'({test}) AS t{n}' for n, test in enumerate(tests))}")
    return {capture.plan.spec.table for capture, has_work in zip(captures, found, strict=True) if not has_work}
