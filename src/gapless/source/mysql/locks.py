"""Keeps the application from queueing behind our metadata locks, and behind our waits for one."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

import pymysql
from pymysql.constants import ER

from gapless.db import quote
from gapless.db.mysql import BRIEF_SELECT, LOCKED, SERVER, TIMED_OUT, Connection, code
from gapless.db.pool import Pool
from gapless.errors import GaplessError

_INTERVAL = 0.1  # seconds
_TRIES_TO_LOCK = 2  # one can run out of time on a busy machine, or in loading the tables' definitions
_TRIES_WITHOUT_WAITING = 20


def opening(tables: Iterable[str]) -> str:
    """A condition that is false. Its statement takes a read lock on each of these tables, and reads no row."""
    return " OR ".join(f"EXISTS (SELECT 1 FROM {quote(table)} WHERE FALSE)" for table in tables)


def lock(db: Connection, tables: Iterable[str]) -> None:
    """Keep DDL off these tables until the transaction ends. It fails if anyone has, or waits for, a stronger lock."""
    statement = f"{BRIEF_SELECT} {opening(tables)}"
    for tries_left in reversed(range(_TRIES_TO_LOCK)):
        try:
            db.execute(statement)
            return
        except pymysql.Error as error:
            if code(error) not in TIMED_OUT or not tries_left:
                raise


def are_wanted(db: Connection, tables: Iterable[str]) -> bool:
    """Whether a statement has one of these tables to itself, or waits for that. Asking so needs no privilege."""
    try:
        lock(db, tables)
    except pymysql.Error as error:
        if code(error) not in LOCKED:
            raise
        return True
    return False


class Watchdog:
    """From another connection, ends a session or its statement as soon as `should_end` says so."""

    def __init__(self, lookouts: Pool[Connection], should_end: Callable[[Connection], bool], kill: str) -> None:
        self.has_fired = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(lookouts, should_end, kill), daemon=True)
        self._thread.start()

    def _watch(self, lookouts: Pool[Connection], should_end: Callable[[Connection], bool], kill: str) -> None:
        while not (self.has_fired or self._done.wait(_INTERVAL)):
            with suppress(pymysql.Error, GaplessError), lookouts.connection() as db:
                if should_end(db) and not self._done.is_set():
                    self.has_fired = True
                    db.execute(kill)

    def close(self) -> None:
        self._done.set()
        self._thread.join()


def giving_way(reader: Connection, server: str, tables: list[str], lookouts: Pool[Connection]) -> Watchdog:
    """Ends a read that someone waits for. We block only DDL and LOCK TABLES, but all else queues behind those."""

    def should_end(db: Connection) -> bool:
        # After a restart, the reader's id would be someone else's.
        return are_wanted(db, tables) and db.query(f"SELECT {SERVER}") == [(server,)]

    return Watchdog(lookouts, should_end, f"KILL CONNECTION {reader.id}")


def run_ddl(db: Connection, statement: str, lookouts: Pool[Connection], *, may_wait: bool) -> None:
    """Gives up on a lock after about 100 ms, or, unless it `may_wait`, at once where the server can do that.

    While DDL waits, the server ends any transaction that has read the table and goes on to write it, as a deadlock.
    """

    def is_waiting(lookout: Connection) -> bool:
        state = lookout.query(f"SELECT state FROM information_schema.processlist WHERE id = {db.id}")
        return bool(state and "metadata lock" in (state[0][0] or ""))

    prefix = "" if may_wait else "/*M! SET STATEMENT lock_wait_timeout = 0 FOR */ "
    with closing(Watchdog(lookouts, is_waiting, f"KILL QUERY {db.id}")) as watchdog:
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
