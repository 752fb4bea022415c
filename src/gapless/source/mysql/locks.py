"""Keeps the application from queueing behind our metadata locks, and behind our waits for one."""

import time
from collections.abc import Iterable
from contextlib import closing

import pymysql
from pymysql.constants import ER

from gapless.db import quote
from gapless.db.mysql import LOCKED, STARTED, TIMED_OUT, Connection, code
from gapless.db.pool import Pool
from gapless.source.watchdog import Watchdog

_TRIES_TO_LOCK = 2  # on MySQL. One can run out of time on a busy machine, or in loading the tables' definitions
_TRIES_WITHOUT_WAITING = 20


def opening(tables: Iterable[str]) -> str:
    """A condition that is false. Its statement takes a read lock on each of these tables, and reads no row."""
    return " OR ".join(f"EXISTS (SELECT 1 FROM {quote(table)} WHERE FALSE)" for table in tables)


def lock(db: Connection, tables: Iterable[str]) -> None:
    """Keep DDL off these tables until the transaction ends. It fails if anyone has, or waits for, a stronger lock."""
    condition = opening(tables)
    for tries_left in reversed(range(_TRIES_WITHOUT_WAITING if db.is_mariadb else _TRIES_TO_LOCK)):
        try:
            db.select_briefly(condition)
            return
        except pymysql.Error as error:
            if code(error) not in TIMED_OUT or not tries_left:
                raise
        time.sleep(0.01)


def are_wanted(db: Connection, tables: Iterable[str]) -> bool:
    """Whether a statement has one of these tables to itself, or waits for that. Asking so needs no privilege."""
    try:
        lock(db, tables)
    except pymysql.Error as error:
        if code(error) not in LOCKED:
            raise
        return True
    return False


def giving_way(reader: Connection, server: str, tables: list[str], others: Pool[Connection]) -> Watchdog:
    """Ends a read that someone waits for. We block only DDL and LOCK TABLES, but all else queues behind those."""

    def should_end(db: Connection) -> bool:
        # After a restart, the reader's id would be someone else's.
        return are_wanted(db, tables) and server.startswith(db.query(f"SELECT {STARTED}")[0][0])

    return Watchdog(
        others, pymysql.Error, check=should_end, action=lambda db: db.execute(f"KILL CONNECTION {reader.id}")
    )


def run_ddl(db: Connection, statement: str, others: Pool[Connection], *, may_wait: bool) -> None:
    """Gives up on a lock after about 100 ms, or, unless it `may_wait`, at once where the server can do that.

    While DDL waits, the server ends any transaction that has read the table and goes on to write it, as a deadlock.
    """

    def is_waiting(other: Connection) -> bool:
        state = other.query(f"SELECT state FROM information_schema.processlist WHERE id = {db.id}")
        return bool(state and "metadata lock" in (state[0][0] or ""))

    def cancel(other: Connection) -> None:
        other.execute(f"KILL QUERY {db.id}")

    prefix = "" if may_wait else "/*M! SET STATEMENT lock_wait_timeout = 0 FOR */ "
    with closing(Watchdog(others, pymysql.Error, check=is_waiting, action=cancel)) as watchdog:
        for tries_left in reversed(range(1 if may_wait else _TRIES_WITHOUT_WAITING)):
            try:
                db.execute(prefix + statement)
                return
            except pymysql.Error as error:
                if watchdog.has_fired:
                    raise pymysql.OperationalError(ER.LOCK_WAIT_TIMEOUT, "gave up on a lock") from error
                if code(error) != ER.LOCK_WAIT_TIMEOUT or not tries_left:
                    raise
            time.sleep(0.005)
