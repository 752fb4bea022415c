"""Connecting to PostgreSQL. No connection keeps session state, so a transaction-mode pooler works."""

import re
import select
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, TransactionStatus

from gapless.db import literal, without_secrets
from gapless.errors import ConfigError, GaplessError, TryAgainError

Connection = psycopg.Connection[tuple[Any, ...]]

LONGEST_NAME = 63  # bytes
SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")

# The URL's own parameters win over these.
_DEFAULTS = {
    "application_name": "gapless",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# libpq gives no SQLSTATE for a failed connection, so only its words tell a refusal from an outage.
_REFUSED = re.compile(r"authentication failed|no password supplied|does not exist|no pg_hba|no such (user|database)")


def unhurried(**settings: str) -> str:
    """One statement that sets these for the rest of a transaction, and lifts the time limits that they do not name.

    A database's limits are meant for its application's requests, and would end every long read or write of ours.
    """
    limits = {"statement_timeout": "0", "idle_in_transaction_session_timeout": "0", "transaction_timeout": "0"}
    rows = ", ".join(f"({literal(name)}, {literal(value)})" for name, value in (limits | settings).items())
    return (
        f"SELECT set_config(name, value, true) FROM (VALUES {rows}) AS wanted (name, value)"
        " WHERE current_setting(name, true) IS NOT NULL;"  # only PostgreSQL 17 and later know transaction_timeout
    )


NO_TIME_LIMITS = unhurried()

# Settings with which PostgreSQL ends our transaction if we stop asking, or stop taking its answer.
IF_FROZEN = {"idle_in_transaction_session_timeout": "3s", "tcp_user_timeout": "3s"}


def connect(url: str, **parameters: str) -> Connection:
    """An autocommit connection. Parameters are written $1, $2, so a % in a user's name needs no escaping."""
    try:
        settings: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url), **parameters, "client_encoding": "UTF8"}
    except psycopg.Error:  # its message may quote the password
        raise ConfigError(
            "The PostgreSQL URL is malformed.",
            hint="Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, percent-encoding special characters.",
        ) from None
    try:
        db = psycopg.connect(autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **settings)
    except psycopg.Error as error:
        reason = str(error).splitlines()[0].rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        if "@" in str(settings.get("host", "")):  # an unescaped @ has put part of the password there
            raise ConfigError("The PostgreSQL URL is malformed.", hint="Write an @ in the password as %40.") from None
        message = f"Cannot connect to {without_secrets(url)}: {reason}."
        if _REFUSED.search(str(error)):
            raise ConfigError(message, hint="Check the user, the password and the database's name.") from None
        raise TryAgainError(message, hint="Check that PostgreSQL is running at that address.") from None
    db.server_cursor_factory = psycopg.RawServerCursor
    return db


def is_idle(db: Connection) -> bool:
    """Whether a connection can be used again. The server writes to an idle one only to say goodbye."""
    if db.closed or db.info.transaction_status != TransactionStatus.IDLE:
        return False
    poll = select.poll()
    poll.register(db.fileno(), select.POLLIN)
    return not poll.poll(0)


def constant(text: str) -> str:
    """A string constant that means the same whatever standard_conforming_strings says."""
    return "E" + literal(text.replace("\\", "\\\\")) if "\\" in text else literal(text)


def results(db: Connection, statements: str) -> list[list[tuple[Any, ...]]]:
    """Run several statements in one round trip. Returns the rows of each that is a query."""
    cursor, found = db.execute(statements), []
    while True:
        if cursor.rownumber is not None:
            found.append(cursor.fetchall())
        if not cursor.nextset():
            return found


def quick_value(db: Connection, query: str) -> bytes | None:
    """A query's first value, as text. For one that runs many times a second, since a cursor costs more than it."""
    result = db.pgconn.exec_(query.encode())
    if result.status != ExecStatus.TUPLES_OK:
        error = psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(str(error)) if db.broken else error
    return result.get_value(0, 0)


@contextmanager
def copying(db: Connection, target: str, options: str = "FORMAT text") -> Iterator[psycopg.Copy]:
    """A COPY into `target`, which is SQL for a table and perhaps its columns."""
    try:
        with db.cursor().copy(f"COPY {target} FROM STDIN ({options})") as copy:
            yield copy
    except ValueError as error:
        # When a session ends, PostgreSQL and a pooler each send an error. psycopg fails to unpack the two as one.
        if db.broken:
            raise psycopg.OperationalError("the connection was lost") from error
        raise


def translate(error: psycopg.Error, what: str) -> GaplessError:
    """Our error for the driver's. `what` names the database, as in "the source"."""
    reason = (error.diag.message_primary or str(error) or type(error).__name__).splitlines()[0]
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return TryAgainError(f"Another session holds a lock in {what}.", hint="Try again when it has finished.")
    if isinstance(error, psycopg.errors.ProgramLimitExceeded):
        return GaplessError(f"Cannot use {what}: {reason}.")
    if isinstance(error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout):
        return TryAgainError(f"Cannot use {what} just now: {reason}.")
    return GaplessError(f"Cannot use {what}: {reason}.")


@contextmanager
def translating(what: str) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise translate(error, what) from error
