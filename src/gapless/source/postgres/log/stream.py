"""A temporary replication slot, and the connection that reads it. The slot ends with the connection.

psycopg has no interface for replication, so this speaks the protocol through its `pq` layer.
"""

import secrets
import select
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from struct import Struct
from typing import Protocol

import msgspec
import psycopg
from psycopg.pq import ExecStatus

from gapless.db.pool import Pool
from gapless.db.postgres import Connection, connect, constant
from gapless.errors import TryAgainError
from gapless.source.postgres import rendering
from gapless.source.postgres.fingerprint import SERVER
from gapless.source.postgres.log import needs, publication
from gapless.source.postgres.log.decoding import Decoder, Written

# Seconds. If we are further behind than this, a scan is quicker, and the slot must not keep so much of the log.
MOST_LAG = 60
# Bytes. A slot holds all the log since the oldest write that is still open, however promptly we read.
MOST_HELD = 2**30
_INSPECT_EVERY = 60  # seconds. Any slot holds about half a minute of the log, so the newest does not count.
_SILENCE = 30  # seconds. We ask the server to speak every three, since it is silent while nothing is written.
_ACKNOWLEDGE_EVERY = 1.0  # seconds
_LONGEST_READ = 0.02  # seconds

SETTINGS = {
    **rendering.SETTINGS,  # so that a key's text means the same to a pass
    "default_transaction_isolation": "read committed",
    # Making the slot waits for every transaction that has written.
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    # If this process freezes, the server ends the connection, and so lets go of the log.
    "wal_sender_timeout": "10s",
    "idle_session_timeout": "10s",
}

_INSPECTION = f"""
    SELECT {SERVER}, (pg_current_wal_lsn() - '0/0')::int8,
        (SELECT restart_lsn - '0/0' FROM pg_replication_slots WHERE slot_name = $1)::int8
"""

_KEEPALIVE = ord("k")
_KEEPALIVE_FIELDS = Struct(">xQ8x?").unpack_from  # how far it has sent, and whether it wants an answer
_SENT_AT, _HEADER = Struct(">17xQ").unpack_from, 25
_STATUS = Struct(">cQQQ8x?").pack  # how far we have written, flushed and applied, and whether we want an answer


class News(msgspec.Struct, array_like=True, frozen=True):
    server: str = ""  # as in `Moment`. It is empty until the slot is ready.
    position: int = 0  # this and the earlier news have every commit up to here
    written: Sequence[Written] = ()


class Feed(Protocol):
    def read(self, timeout: float) -> News:
        """It may be empty. After an error, the feed is of no more use."""

    def close(self) -> None: ...


def replication_connection(url: str) -> Connection:
    return connect(url, replication="database", application_name=needs.APPLICATION)


class Stream:
    def __init__(self, url: str, others: Pool[Connection]) -> None:
        self._others = others
        with others.connection() as db:
            needs.require(db)
            publication.require(db)
        self._slot = needs.SLOT_PREFIX + secrets.token_hex(8)
        self._decoder = Decoder(self._primary_key)
        self._is_ready = False
        self._position = self._acknowledged = 0
        self._heard_at = self._acknowledged_at = self._inspected_at = 0.0
        self._end_when_inspected = 0  # of the whole log
        with ExitStack() as stack:
            self._db = replication_connection(url)
            stack.callback(self._db.close)
            self._server = self._prepare()
            create = f"SELECT pg_create_logical_replication_slot('{self._slot}', 'pgoutput', temporary => true)"
            self._db.pgconn.send_query(create.encode())
            stack.pop_all()
        self._readable = select.poll()
        self._readable.register(self._db.fileno(), select.POLLIN)

    def _prepare(self) -> str:
        rows = ", ".join(f"({constant(name)}, {constant(value)})" for name, value in SETTINGS.items())
        self._db.execute(
            f"SELECT set_config(name, value, false) FROM (VALUES {rows}) AS wanted (name, value)"
            " WHERE current_setting(name, true) IS NOT NULL"
        )
        # So that it stops waiting to make the slot if we are killed. Not every operating system can tell.
        with suppress(psycopg.DataError, psycopg.ProgrammingError):
            self._db.execute("SET client_connection_check_interval = '1s'")
        [(server,)] = self._db.execute(f"SELECT {SERVER}")
        return str(server)

    def _primary_key(self, oid: int) -> list[str]:
        with self._others.connection() as db:
            return publication.primary_key(db, oid)

    def read(self, timeout: float) -> News:
        if time.monotonic() > self._inspected_at + _INSPECT_EVERY:
            self._inspect()
        if not (self._is_ready or self._start(timeout)):
            return News()
        is_asked = self._receive(timeout)
        if time.monotonic() - self._heard_at > _SILENCE:
            raise TryAgainError("The source has stopped sending its log.")
        written, since = self._decoder.take(), time.monotonic() - self._acknowledged_at
        # It takes a query, for which the first rows after a pause should not have to wait.
        is_due = self._position > self._acknowledged and since > _ACKNOWLEDGE_EVERY and not written
        # In a long transaction the server's question may wait behind many rows, so we do not wait for it.
        if is_asked or is_due or since > 3 * _ACKNOWLEDGE_EVERY:
            self._acknowledge()
        return News(self._server, self._position, written)

    def _inspect(self) -> None:
        """Give the slot up if it has become useless or harmful, of which the stream itself shows nothing."""
        with self._others.connection() as db:
            [(server, end, held_from)] = db.execute(_INSPECTION, (self._slot,))
        if server != self._server:
            raise TryAgainError("The source was replaced, or its statistics were reset.")
        if held_from and self._end_when_inspected - held_from > MOST_HELD:
            raise TryAgainError(
                f"The slot was holding back over {MOST_HELD >> 20} MB of WAL.",
                hint="Look for a transaction that stays open, in pg_stat_activity and pg_prepared_xacts.",
            )
        self._inspected_at, self._end_when_inspected = time.monotonic(), end

    def _start(self, timeout: float) -> bool:
        """Begin to stream, if the slot has been made."""
        link = self._db.pgconn
        self._readable.poll(timeout * 1000)
        link.consume_input()
        if link.is_busy():
            return False
        self._require(ExecStatus.TUPLES_OK)
        link.get_result()
        options = f"proto_version '1', publication_names '{publication.NAME}'"
        link.send_query(f"START_REPLICATION SLOT {self._slot} LOGICAL 0/0 ({options})".encode())
        while link.is_busy():
            if not self._readable.poll(_SILENCE * 1000):
                raise TryAgainError("The source does not send its log.")
            link.consume_input()
        self._require(ExecStatus.COPY_BOTH)
        self._is_ready, self._heard_at = True, time.monotonic()
        return True

    def _require(self, status: ExecStatus) -> None:
        result = self._db.pgconn.get_result()
        if not result:
            raise TryAgainError("The source has stopped sending its log.")
        if result.status != status:
            raise psycopg.errors.error_from_result(result)

    def _receive(self, timeout: float) -> bool:
        """Decode what has arrived. Returns whether the server wants an answer."""
        link, decoder = self._db.pgconn, self._decoder
        is_asked, last_row, deadline = False, b"", 0.0
        while True:
            size, data = link.get_copy_data(1)
            if size > 0 and data[0] == _KEEPALIVE:
                position, wants_answer = _KEEPALIVE_FIELDS(data)
                self._position, is_asked = max(self._position, position), is_asked or wants_answer
            elif size > 0:
                last_row = bytes(data)
                decoder.feed(last_row[_HEADER:])
            elif size < 0:
                self._require(ExecStatus.COPY_BOTH)
            elif (deadline and time.monotonic() > deadline) or not self._readable.poll(
                0 if deadline else timeout * 1000
            ):
                break
            else:
                link.consume_input()
                self._heard_at = time.monotonic()
                deadline = deadline or self._heard_at + _LONGEST_READ
        self._position = max(self._position, decoder.position)
        if last_row and _SENT_AT(last_row)[0] - decoder.committed_at > MOST_LAG * 10**6:
            raise TryAgainError(f"The source's log is over {MOST_LAG} seconds behind.")
        return is_asked

    def _acknowledge(self) -> None:
        """Let the server drop what it has sent. Nothing need be stored first: a scan makes up for any loss."""
        if self._position > self._acknowledged:
            with self._others.connection() as db:  # the setting can change at any time
                needs.require_no_commit_waits_for_us(db)
        self._acknowledged, self._acknowledged_at = self._position, time.monotonic()
        self._db.pgconn.put_copy_data(_STATUS(b"r", self._position, self._position, 0, True))
        self._db.pgconn.flush()

    def close(self) -> None:
        if not self._is_ready:  # or it would go on waiting to make the slot
            with suppress(psycopg.Error):
                self._db.cancel_safe(timeout=1)
        self._db.close()
