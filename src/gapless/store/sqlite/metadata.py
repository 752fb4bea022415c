"""What the SQLite store keeps beside its tables: keys, rate counts, sync times and notes."""

from collections.abc import Mapping, Sequence

import apsw
import msgspec

from gapless.clock import HOUR, Clock
from gapless.db.sqlite import File, transaction
from gapless.store.model import COUNT_WAIT, ApiKey, Usage
from gapless.store.sqlite.files import waiting

_decode_key = msgspec.json.Decoder(ApiKey).decode

_COUNT = f"""
    INSERT INTO rates VALUES (?1, ?3, ?2 + {HOUR}, ?2)
    ON CONFLICT DO UPDATE SET
        used = iif(?2 < resets AND ?2 > resets - 2 * {HOUR}, used, 0) + ?3,
        resets = iif(?2 < resets AND ?2 > resets - 2 * {HOUR}, resets, ?2 + {HOUR}),
        last_request = ?2
    RETURNING used, resets, last_request
"""

_FIND = """
    SELECT key, NULL FROM keys WHERE digest = ?1
    UNION ALL
    SELECT key, until FROM former_secrets JOIN keys USING (name) WHERE former_secrets.digest = ?1
"""

_ROTATE = """
    DELETE FROM former_secrets WHERE name = :name AND until <= :now;
    UPDATE former_secrets SET until = min(until, :until) WHERE name = :name;
    INSERT INTO former_secrets SELECT digest, name, :until FROM keys WHERE name = :name;
    UPDATE keys SET digest = :digest WHERE name = :name
"""


def _named(db: apsw.Connection, name: str) -> ApiKey | None:
    key = db.execute("SELECT key FROM keys WHERE name = ?", (name,)).get
    return _decode_key(key) if key else None


def _exists(db: apsw.Connection, key: ApiKey) -> bool:
    stored = _named(db, key.name)
    return stored is not None and stored.id == key.id


class SqliteKeys:
    def __init__(self, catalog: File, counts: File, clock: Clock) -> None:
        self._catalog = catalog
        self._counts = counts
        self._clock = clock

    def add(self, key: ApiKey, digest: bytes) -> bool:
        with self._catalog.connection() as db:
            values = key.name, digest, msgspec.json.encode(key), key.webhook is not None
            db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?, ?, ?)", values)
            return db.changes() == 1

    def replace(self, old: ApiKey, new: ApiKey) -> bool:
        with self._catalog.connection() as db, transaction(db, write=True):
            if _named(db, old.name) != old:
                return False
            values = msgspec.json.encode(new), new.webhook is not None, old.name
            db.execute("UPDATE keys SET key = ?, has_webhook = ? WHERE name = ?", values)
            return True

    def rotate(self, key: ApiKey, digest: bytes, until: int) -> bool:
        with self._catalog.connection() as db, transaction(db, write=True):
            if not _exists(db, key):
                return False
            db.execute(_ROTATE, {"name": key.name, "digest": digest, "until": until, "now": self._clock()})
            return True

    def remove(self, key: ApiKey) -> None:
        with self._catalog.connection() as db, transaction(db, write=True):
            if _exists(db, key):
                db.execute("DELETE FROM former_secrets WHERE name = ?", (key.name,))
                db.execute("DELETE FROM keys WHERE name = ?", (key.name,))

    def all(self, after: str = "", limit: int | None = None) -> list[ApiKey]:
        with self._catalog.connection() as db:
            found = db.execute("SELECT key FROM keys WHERE name > ? ORDER BY name LIMIT ?", (after, limit or -1))
            return [_decode_key(key) for (key,) in found]

    def named(self, name: str) -> ApiKey | None:
        with self._catalog.connection() as db:
            return _named(db, name)

    def with_webhooks(self, limit: int | None = None) -> list[ApiKey]:
        with self._catalog.connection() as db:
            found = db.execute("SELECT key FROM keys WHERE has_webhook ORDER BY name LIMIT ?", (limit or -1,))
            return [_decode_key(key) for (key,) in found]

    def find(self, digest: bytes) -> ApiKey | None:
        with self._catalog.connection() as db:
            found = list(db.execute(_FIND, (digest,)))
        return next((_decode_key(key).expiring_by(until) for key, until in found), None)

    def count(self, subject: str, requests: int = 1, *, wait: bool = True) -> Usage:
        with self._counts.connection() as db, waiting(db, COUNT_WAIT if wait else 0):
            return Usage(*db.execute(_COUNT, (subject, self._clock(), requests)).get)

    def usage(self, subjects: Sequence[str]) -> dict[str, Usage]:
        with self._counts.connection() as db:
            found = db.executemany("SELECT * FROM rates WHERE subject = ?", [(subject,) for subject in subjects])
            return {subject: Usage(*usage) for subject, *usage in found}

    def forget(self, before: int) -> None:
        keys = msgspec.json.encode([key.id for key in self.all()]).decode()
        with self._counts.connection() as db:
            db.execute(
                "DELETE FROM rates WHERE last_request < ? AND subject NOT IN (SELECT value FROM json_each(?))",
                (before, keys),
            )


class SqliteSyncs:
    def __init__(self, catalog: File, clock: Clock) -> None:
        self._catalog = catalog
        self._clock = clock

    def record(
        self, table: str, audiences: Sequence[bytes], span: tuple[int, int] | None = None, not_before: int = 0
    ) -> bool:
        with self._catalog.connection() as db, transaction(db, write=True):
            if span:
                db.execute(
                    "INSERT INTO recorded VALUES (?1, ?3) ON CONFLICT DO UPDATE SET upto = ?3 WHERE upto = ?2",
                    (table, *span),
                )
                if not db.changes():
                    return False
            time = db.execute(
                "UPDATE store SET last_sync = max(last_sync + 1, ?, ?) RETURNING last_sync", (self._clock(), not_before)
            ).get
            db.executemany("REPLACE INTO syncs VALUES (?, ?, ?)", ((table, audience, time) for audience in audiences))
        return True

    def forget(self, table: str) -> None:
        with self._catalog.connection() as db, transaction(db, write=True):
            for times in ("syncs", "recorded"):
                db.execute(f"DELETE FROM {times} WHERE table_name = ?", (table,))

    def recorded(self, table: str) -> int:
        with self._catalog.connection() as db:
            return db.execute("SELECT upto FROM recorded WHERE table_name = ?", (table,)).get or 0

    def times(self, wanted: Sequence[tuple[str, bytes]]) -> dict[str, int]:
        with self._catalog.connection() as db, transaction(db):
            found = db.executemany("SELECT table_name, time FROM syncs WHERE table_name = ? AND audience = ?", wanted)
            return dict(sorted(found))  # each table's latest time comes last

    def latest(self) -> int:
        with self._catalog.connection() as db:
            return db.execute("SELECT last_sync FROM store").get or 0

    def after(self, time: int, limit: int) -> dict[tuple[str, bytes], int]:
        with self._catalog.connection() as db:
            rows = db.execute("SELECT table_name, audience, time FROM syncs WHERE time > ? LIMIT ?", (time, limit))
            return {(table, audience): later for table, audience, later in rows}

    def tables_after(self, time: int) -> dict[str, int]:
        with self._catalog.connection() as db:
            return dict(
                db.execute(
                    "SELECT table_name, max(time) FROM syncs INDEXED BY syncs_by_time WHERE time > ? GROUP BY 1",
                    (time,),
                )
            )


class SqliteNotes:
    def __init__(self, counts: File) -> None:
        self._counts = counts

    def put(self, kind: str, notes: Mapping[str, bytes]) -> None:
        with self._counts.connection() as db, transaction(db, write=True):
            db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", ((kind, *note) for note in notes.items()))

    def get(self, kind: str, names: Sequence[str] | None = None) -> dict[str, bytes]:
        with self._counts.connection() as db:
            if names is None:
                return dict(db.execute("SELECT name, note FROM notes WHERE kind = ?", (kind,)))
            wanted = [(kind, name) for name in names]
            return dict(db.executemany("SELECT name, note FROM notes WHERE kind = ? AND name = ?", wanted))

    def swap(self, kind: str, name: str, old: bytes | None, new: bytes) -> bool:
        with self._counts.connection() as db:
            db.execute(
                "INSERT INTO notes VALUES (?1, ?2, ?4) ON CONFLICT DO UPDATE SET note = ?4 WHERE note = ?3",
                (kind, name, old, new),
            )
            return db.changes() == 1

    def remove(self, kind: str, names: Sequence[str]) -> None:
        with self._counts.connection() as db, transaction(db, write=True):
            db.executemany("DELETE FROM notes WHERE kind = ? AND name = ?", ((kind, name) for name in names))
