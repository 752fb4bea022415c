"""How the store talks to its database: in few round trips, and only while that is still the store it opened."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from gapless.db import without_secrets
from gapless.db.pool import Pool
from gapless.db.postgres import Connection, connect, copying, is_idle, translate
from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.store.postgres.clock import NOW, DatabaseClock, ticks
from gapless.store.postgres.migrations import migrate, refuse_newer

Rows = list[tuple[Any, ...]]

DURABLE = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
NOT_DURABLE = "SET LOCAL synchronous_commit = off"
_CHECK = f"SELECT id, format, pg_is_in_recovery(), {NOW} FROM gapless_store.store"
_OLDEST_SERVER = 14
_PUBLICATIONS = """
    SELECT pubname FROM pg_publication WHERE puballtables
    UNION SELECT pubname FROM pg_publication_tables WHERE schemaname = 'gapless_store'
"""


def _read_only() -> TryAgainError:
    return TryAgainError(
        "The store's database is read-only, as a standby is, and as some hosts make one whose disk is full.",
        hint="Point `store` at the primary, or free some space.",
    )


@contextmanager
def _translating(db: Connection) -> Iterator[None]:
    try:
        yield
    except (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.ObjectNotInPrerequisiteState) as error:
        db.close()  # the next connection may reach a new primary
        raise _read_only() from error
    except psycopg.errors.InsufficientPrivilege as error:
        raise ConfigError(
            translate(error, "the store").message,
            hint="Its role must own the schema gapless_store, or have CREATE on the database to make it.",
        ) from error
    except psycopg.Error as error:
        raise translate(error, "the store") from error


def _refuse_unfit(db: Connection) -> None:
    if (major := db.info.server_version // 10000) < _OLDEST_SERVER:
        raise ConfigError(f"The store needs PostgreSQL {_OLDEST_SERVER} or later, and found {major}.")
    if db.info.parameter_status("standard_conforming_strings") == "off":  # the driver would garble arrays of bytes
        raise ConfigError(
            "The store's database has standard_conforming_strings off.",
            hint="Turn it on for Gapless: ALTER ROLE … SET standard_conforming_strings = on.",
        )
    if found := db.execute(_PUBLICATIONS).fetchone():
        raise ConfigError(
            f"The publication {found[0]!r} covers the store's tables, so its subscribers would be sent the API keys "
            "and every row, or fail for lack of those tables.",
            hint="Give `store` a database of its own, or make the publication list the application's tables.",
        )


def has_store(url: str) -> bool:
    with closing(connect(url)) as db, _translating(db):
        return bool(db.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'gapless_store'").fetchone())


class Database:
    """The store's database, created or upgraded if need be."""

    def __init__(self, url: str) -> None:
        self.url = url
        db = connect(url)
        try:
            with _translating(db):
                _refuse_unfit(db)
                migrate(db)
                [(id_, secret, now)] = db.execute(f"SELECT id, secret, {NOW} FROM gapless_store.store")
        finally:
            db.close()
        self.id: str = id_
        self.secret: bytes = secret
        self.clock = DatabaseClock(now)


class Transaction:
    """One transaction. Errors are translated call by call, since its user's block may talk to other databases too."""

    def __init__(self, database: Database, db: Connection) -> None:
        self._database = database
        self._db = db

    def begin(self, preamble: str, statements: Sequence[str], values: Mapping[str, Any]) -> list[Rows]:
        """Send a preamble and some statements as one message, and return the rows of each statement.

        Such a message takes no parameters, so the driver writes each %(name)s into it.
        """
        # The database's time limits are meant for its application, and would end a large page or a long pass.
        preamble += "; SET LOCAL statement_timeout = 0"
        if self._db.info.server_version >= 170000:
            preamble += "; SET LOCAL transaction_timeout = 0"
        cursor = psycopg.ClientCursor(self._db)
        asked = ticks()
        with _translating(self._db):
            cursor.execute(";".join([preamble, _CHECK, *statements]), values)
            answered = ticks()
            results = []
            for position in range(-len(statements) - 1, 0):
                cursor.set_result(position)
                results.append(cursor.fetchall() if cursor.description else [])
        [(id_, format_, standby, now)], *wanted = results
        if standby:
            self._db.close()
            raise _read_only()
        refuse_newer(format_)
        if id_ != self._database.id:
            raise GaplessError(
                f"The store at {without_secrets(self._database.url)} has been replaced by another.",
                hint="Restart Gapless.",
            )
        self._database.clock.observe(now, asked, answered)
        return wanted

    def execute(self, statement: str, *values: Any) -> None:
        with _translating(self._db):
            self._db.execute(statement, values)

    def query(self, statement: str, *values: Any) -> Rows:
        with _translating(self._db):
            return self._db.execute(statement, values, binary=True).fetchall()

    def copy(self, target: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with _translating(self._db), copying(self._db, target, "FORMAT binary") as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)

    def commit(self) -> None:
        if self._db.info.transaction_status == TransactionStatus.INERROR:  # COMMIT would roll back, and not say so
            raise TryAgainError("A statement in the store failed, so its transaction was undone.")
        with _translating(self._db):
            self._db.commit()


class ConnectionPool:
    """A bounded pool of connections for one kind of work."""

    def __init__(self, database: Database, size: int) -> None:
        self._database = database
        self._pool = Pool(lambda: connect(database.url), is_idle, size)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Leaving the block commits what was begun in it."""
        with self._pool.connection() as db:
            try:
                transaction = Transaction(self._database, db)
                yield transaction
                transaction.commit()
            finally:
                with suppress(psycopg.Error):  # the pool then drops the connection
                    db.rollback()

    def run(self, *statements: str, durable: bool = True, lock_wait: float = 0, **values: Any) -> Rows:
        """Run statements as a transaction of their own, and return the rows of the last.

        It is one message, which PostgreSQL commits without waiting for us. So a process that freezes at any
        point holds none of its locks.
        """
        preamble = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {DURABLE if durable else NOT_DURABLE}"
        preamble += f"; SET LOCAL lock_timeout = {round(1000 * lock_wait)}"  # 0 waits for as long as it takes
        with self.transaction() as transaction:
            return transaction.begin(preamble, statements, values)[-1]

    def run_outside_transaction(self, statement: str) -> None:
        with self._pool.connection() as db, _translating(db):
            db.execute(statement)

    def check_writable(self) -> None:
        if self.run("SHOW transaction_read_only") == [("on",)]:
            self.close()  # a session keeps the setting that it began with
            raise _read_only()

    def close(self) -> None:
        self._pool.close()
