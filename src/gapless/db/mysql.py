"""Connecting to MySQL and MariaDB."""

import re
import select
import socket
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import pymysql
from pymysql.constants import CLIENT, CR, ER, SERVER_STATUS
from pymysql.cursors import SSCursor

from gapless.db import without_secrets
from gapless.db.mysql_rows import Row, StreamedRows
from gapless.db.mysql_url import connection_settings
from gapless.errors import ConfigError, GaplessError, TryAgainError

# PyMySQL has no public way to reach its socket, or to abandon a result. Only `Connection` goes behind its types.
_connect: Any = pymysql.connect

# In this mode the server reads `quote` and `literal` as the other engines do.
SQL_MODE = "ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES"

# A process that freezes cannot let go of its locks, so the server must end its session. It does that after this many
# seconds in which we send nothing inside a transaction, or take nothing of a result.
LONGEST_SILENCE = 4
_HEARTBEAT = 0.5  # seconds

# The server's defaults are meant for its application. None may change how a value prints, or cut a result short.
# Only MariaDB runs what is in /*M! */, and only MySQL what is in /*!80000 */.
_SETTINGS = f"""
    SET sql_mode = '{SQL_MODE}', time_zone = '+00:00', completion_type = 'NO_CHAIN',
        group_concat_max_len = {2**30}, sql_select_limit = {2**64 - 1},
        sql_big_selects = 1, sql_safe_updates = 0, sql_auto_is_null = 0,
        lock_wait_timeout = 1, innodb_lock_wait_timeout = 2,
        net_read_timeout = {LONGEST_SILENCE}, net_write_timeout = {LONGEST_SILENCE},
        /*M! max_statement_time = 0 */ /*!80000 max_execution_time = 0 */;
    SHOW VARIABLES WHERE variable_name IN ('log_bin', 'binlog_format', 'innodb_snapshot_isolation')
"""

# A server, and the second in which it started.
STARTED = "CONCAT(@@server_id, ' ', UUID_SHORT() >> 24, ' ')"
# Names one unbroken run of one server, in which no commit is lost. A server can start twice in one second, so this adds
# a UUID's clock sequence, which each run draws anew. Setting the clock back changes it too, and may cost a rescan.
SERVER = f"CONCAT({STARTED}, SUBSTRING(UUID(), 20, 4))"

TABLE_CHANGED = 1412  # since the transaction's snapshot
TIMED_OUT = {ER.LOCK_WAIT_TIMEOUT, 3024}  # how each server ends a `select_briefly`
LOCKED = {ER.LOCK_DEADLOCK, *TIMED_OUT}
DENIED = {
    ER.DBACCESS_DENIED_ERROR,
    ER.TABLEACCESS_DENIED_ERROR,
    ER.COLUMNACCESS_DENIED_ERROR,
    ER.SPECIFIC_ACCESS_DENIED_ERROR,
}
_UNAVAILABLE = {
    0,  # the connection was closed
    CR.CR_CONN_HOST_ERROR,
    CR.CR_SERVER_GONE_ERROR,
    CR.CR_SERVER_LOST,
    ER.CON_COUNT_ERROR,
    ER.OPTION_PREVENTS_STATEMENT,  # such as read_only
    ER.QUERY_INTERRUPTED,
    ER.SERVER_SHUTDOWN,
    ER.TOO_MANY_USER_CONNECTIONS,
    ER.USER_LIMIT_REACHED,
    TABLE_CHANGED,
    1927,  # the connection was killed
    4031,  # or was idle for too long
}
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}


class Connection:
    """In autocommit mode. Statements take no parameters, so a % in a user's name needs no escaping."""

    def __init__(self, url: str) -> None:
        settings = connection_settings(url)
        self._turn = threading.RLock()  # between the connection's user and its heartbeat
        self._rows: StreamedRows | None = None  # while a `stream` is open
        try:
            self._driver = _connect(
                **settings,
                autocommit=True,
                client_flag=CLIENT.MULTI_STATEMENTS,
                connect_timeout=5,
                read_timeout=5,
                program_name="gapless",
            )
            self.is_mariadb = "MariaDB" in self._driver.get_server_info()
            version = self._driver.get_server_info().removeprefix("5.5.5-")  # which MariaDB puts first, for old clients
            self.version = tuple(map(int, re.findall("[0-9]+", version)[:3]))
            if self.version < ((10, 11) if self.is_mariadb else (8, 0, 17)):
                self.close()
                raise ConfigError(f"The source is version {version}, and Gapless needs MySQL 8.0.17 or MariaDB 10.11.")
            found: dict[str, str] = dict(self.query(_SETTINGS))
            self.has_snapshot_isolation = "innodb_snapshot_isolation" in found  # the setting, whether on or off
            self.logs_statements = (found["log_bin"], found.get("binlog_format")) == ("ON", "STATEMENT")
            # READ COMMITTED locks no gaps. But a server that logs statements allows no write at that level.
            level = "REPEATABLE READ" if self.logs_statements else "READ COMMITTED"
            [(self.account, self.database)] = self.query(
                f"SET SESSION TRANSACTION ISOLATION LEVEL {level}; SELECT CURRENT_USER(), DATABASE()"
            )
        except (pymysql.Error, OSError) as error:
            raise _cannot_connect(url, error) from None
        self.id: int = self._driver.thread_id()
        self._driver._read_timeout = None  # from here on a statement may take long, and TCP notices a lost server
        for name, value in _KEEPALIVE.items():
            with suppress(AttributeError, OSError):  # not on this system, or not a TCP socket
                self._driver._sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def execute(self, statements: str) -> list[list[Row]]:
        """Run any number of statements in one round trip. Returns the rows of each that is a query."""
        with self._turn:
            cursor, found = self._driver.cursor(), []
            cursor.execute(statements)
            while True:
                if cursor.description:
                    found.append(list(cursor.fetchall()))
                if not cursor.nextset():
                    return found

    def select_briefly(self, selected: str) -> list[Row]:
        """Gives up on a locked table: at once on MariaDB, and after 100 ms on MySQL, which has no shorter lock wait.

        MariaDB must get no time limit. One that ends the opening of a table leaves its triggers half parsed in the
        server's cache, and the application's writes then fail.
        """
        if self.is_mariadb:
            return self.query(f"SET STATEMENT lock_wait_timeout = 0 FOR SELECT {selected}")
        return self.query(f"SELECT /*+ MAX_EXECUTION_TIME(100) */ {selected}")

    def query(self, sql: str) -> list[Row]:
        return self.execute(sql)[-1]

    def describe(self, query: str) -> Row:
        """The first column of a query, as the DB-API describes it."""
        with self._turn:
            cursor = self._driver.cursor()
            cursor.execute(query)
            return tuple(cursor.description[0])

    def stream(self, query: str) -> Generator[Row, None, None]:
        """Rows as they arrive. The protocol cannot stop a result, so leaving before the end closes the connection."""
        cursor = self._driver.cursor(SSCursor)
        with closing(StreamedRows(iter(cursor.read_next, None))) as rows:
            try:
                with self._turn:
                    cursor.execute(query)
                    self._rows = rows
                while True:
                    with self._turn:
                        chunk = rows.take()
                    if not chunk:
                        return
                    yield from chunk
            finally:
                with self._turn:
                    self._rows = None
                    if self._is_streaming():
                        self.close()

    def _is_streaming(self) -> bool:
        return bool(self._driver._result and self._driver._result.unbuffered_active)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A short one, which the server ends if we fall silent."""
        self.execute(f"SET wait_timeout = {LONGEST_SILENCE}; BEGIN")
        try:
            yield
            self.execute("COMMIT; SET wait_timeout = DEFAULT")
        except BaseException:
            self.attempt("ROLLBACK; SET wait_timeout = DEFAULT")
            raise

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """A transaction that reads one instant. It may be long, since a thread shows the server that we are alive."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(_HEARTBEAT):
                with self._turn:
                    if ended.is_set():
                        return
                    if self._rows:
                        self._rows.read_ahead()
                    if not self._is_streaming():
                        self.attempt("DO 0")

        try:
            self.execute(
                f"SET wait_timeout = {LONGEST_SILENCE}; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;"
                " START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
            )
            threading.Thread(target=beat, daemon=True).start()
            yield
        finally:
            ended.set()
            self.attempt("ROLLBACK; SET wait_timeout = DEFAULT")

    def attempt(self, statements: str) -> None:
        """For tidying up. If that fails, the session is in an unknown state, and so is closed."""
        try:
            self.execute(statements)
        except pymysql.Error:
            self.close()

    @property
    def closed(self) -> bool:
        return not self._driver.open

    def is_idle(self) -> bool:
        """Whether it can be used again. The server writes to an idle connection only to say goodbye."""
        if self.closed or self._driver.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS:
            return False
        poll = select.poll()
        poll.register(self._driver._sock, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        with self._turn, suppress(pymysql.Error):
            if self._is_streaming():
                self._driver._result.unbuffered_active = False  # or the driver would read the rest
            self._driver.close()


def backticked(name: str) -> str:
    """An identifier for SQL that others will run, in whatever mode their session has."""
    return f"`{name.replace('`', '``')}`"


def code(error: Exception) -> int:
    """The server's or the driver's number for an error."""
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


def reason(error: Exception) -> str:
    return (str(error.args[-1] if error.args else "") or "the connection was lost").splitlines()[0].rstrip(".")


def is_transient(error: Exception) -> bool:
    return code(error) in LOCKED | _UNAVAILABLE


def _cannot_connect(url: str, error: Exception) -> GaplessError:
    message = f"Cannot connect to {without_secrets(url)}: {reason(error)}."
    if "SSL" in reason(error):
        return ConfigError(message, hint="Check the URL's ssl-mode and ssl-ca.")
    if is_transient(error) or isinstance(error, OSError):
        return TryAgainError(message, hint="Check that MySQL is running at that address.")
    return ConfigError(message, hint="Check the user, the password and the database's name.")


def translate(error: pymysql.Error) -> GaplessError:
    if code(error) in LOCKED:
        return TryAgainError("Another session holds a lock in the source.", hint="Try again when it has finished.")
    if is_transient(error):
        return TryAgainError(f"Cannot use the source just now: {reason(error)}.")
    return GaplessError(f"Cannot use the source: {reason(error)}.")


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except pymysql.Error as error:
        raise translate(error) from error
