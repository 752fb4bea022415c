"""What the SQLite store keeps beside its tables: keys, rate counts, sync times and notes."""

from collections.abc import Mapping, Sequence

import msgspec

from gapless.clock import HOUR, Clock
from gapless.db.sqlite import File, transaction
from gapless.store.model import ApiKey, Usage

_decode_key = msgspec.json.Decoder(ApiKey).decode

_COUNT = f"""
    INSERT INTO rates VALUES (?1, ?3, ?2 + {HOUR}, ?2)
    ON CONFLICT DO UPDATE SET
        used = iif(?2 < resets AND ?2 > resets - 2 * {HOUR}, used, 0) + ?3,
        resets = iif(?2 < resets AND ?2 > resets - 2 * {HOUR}, resets, ?2 + {HOUR}),
        last_request = ?2
    RETURNING used, resets, last_request
"""


class SqliteKeys:
    def __init__(self, catalog: File, counts: File, clock: Clock) -> None:
        self._catalog = catalog
        self._counts = counts
        self._clock = clock

    def add(self, key: ApiKey, digest: bytes) -> bool:
        with self._catalog.connection() as db:
            db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", (key.name, digest, msgspec.json.encode(key)))
            return db.changes() == 1

    def replace(self, old: ApiKey, new: ApiKey) -> bool:
        with self._catalog.connection() as db, transaction(db, write=True):
            stored = db.execute("SELECT key FROM keys WHERE name = ?", (old.name,)).get
            if not stored or _decode_key(stored) != old:
                return False
            db.execute("UPDATE keys SET key = ? WHERE name = ?", (msgspec.json.encode(new), old.name))
            return True

    def remove(self, key: ApiKey) -> None:
        with self._catalog.connection() as db:
            db.execute("DELETE FROM keys WHERE name = ?", (key.name,))

    def all(self) -> list[ApiKey]:
        with self._catalog.connection() as db:
            return [_decode_key(key) for (key,) in db.execute("SELECT key FROM keys ORDER BY name")]

    def find(self, digest: bytes) -> ApiKey | None:
        with self._catalog.connection() as db:
            key = db.execute("SELECT key FROM keys WHERE digest = ?", (digest,)).get
        return _decode_key(key) if key else None

    def count(self, subject: str, requests: int = 1) -> Usage:
        with self._counts.connection() as db:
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

    def record(self, table: str, audiences: Sequence[bytes], span: tuple[int, int] | None = None) -> bool:
        with self._catalog.connection() as db, transaction(db, write=True):
            if span:
                db.execute(
                    "INSERT INTO recorded VALUES (?1, ?3) ON CONFLICT DO UPDATE SET upto = ?3 WHERE upto = ?2",
                    (table, *span),
                )
                if not db.changes():
                    return False
            time = db.execute(
                "UPDATE store SET last_sync = max(last_sync + 1, ?) RETURNING last_sync", (self._clock(),)
            ).get
            db.executemany("REPLACE INTO syncs VALUES (?, ?, ?)", ((table, audience, time) for audience in audiences))
        return True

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

    def after(self, time: int, limit: int) -> list[tuple[str, bytes]]:
        with self._catalog.connection() as db:
            return list(db.execute("SELECT table_name, audience FROM syncs WHERE time > ? LIMIT ?", (time, limit)))


class SqliteNotes:
    def __init__(self, counts: File) -> None:
        self._counts = counts

    def put(self, kind: str, notes: Mapping[str, bytes]) -> None:
        with self._counts.connection() as db, transaction(db, write=True):
            db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", ((kind, *note) for note in notes.items()))

    def get(self, kind: str) -> dict[str, bytes]:
        with self._counts.connection() as db:
            return dict(db.execute("SELECT name, note FROM notes WHERE kind = ?", (kind,)))

    def remove(self, kind: str, names: Sequence[str]) -> None:
        with self._counts.connection() as db, transaction(db, write=True):
            db.executemany("DELETE FROM notes WHERE kind = ? AND name = ?", ((kind, name) for name in names))
