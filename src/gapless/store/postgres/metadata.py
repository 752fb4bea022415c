"""What the PostgreSQL store keeps beside its tables: keys, rate counts, sync times and notes.

Each statement commits by itself, so no row stays locked while PostgreSQL waits for a process.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gapless.clock import HOUR, Clock
from gapless.store.model import COUNT_WAIT, ApiKey, Usage
from gapless.store.postgres.database import ConnectionPool

_decode_key = msgspec.json.Decoder(ApiKey).decode

_SAME_HOUR = f"%(now)s < old.resets AND %(now)s > old.resets - {2 * HOUR}"
_COUNT = f"""
    INSERT INTO gapless_store.rates AS old VALUES (%(subject)s, %(requests)s, %(now)s + {HOUR}, %(now)s)
    ON CONFLICT (subject) DO UPDATE SET
        used = CASE WHEN {_SAME_HOUR} THEN old.used ELSE 0 END + excluded.used,
        resets = CASE WHEN {_SAME_HOUR} THEN old.resets ELSE excluded.resets END,
        last_request = excluded.last_request
    RETURNING used, resets, last_request
"""

_FIND = """
    SELECT key, NULL FROM gapless_store.keys WHERE digest = %(digest)s
    UNION ALL
    SELECT key, until FROM gapless_store.former_secrets AS former JOIN gapless_store.keys USING (name)
    WHERE former.digest = %(digest)s
"""

_THIS_KEY = "name = %(name)s AND subject = %(subject)s"  # and not a later one of the same name

# The lock comes in a statement of its own, so that the others see what a simultaneous rotation wrote.
_ROTATE = (
    f"SELECT FROM gapless_store.keys WHERE {_THIS_KEY} FOR UPDATE",
    "DELETE FROM gapless_store.former_secrets WHERE name = %(name)s AND until <= %(now)s",
    "UPDATE gapless_store.former_secrets SET until = least(until, %(until)s)"
    f" WHERE name = (SELECT name FROM gapless_store.keys WHERE {_THIS_KEY})",
    "INSERT INTO gapless_store.former_secrets"
    f" SELECT digest, name, %(until)s FROM gapless_store.keys WHERE {_THIS_KEY}",
    f"UPDATE gapless_store.keys SET digest = %(digest)s WHERE {_THIS_KEY} RETURNING true",
)

# The one row of last_sync stays locked until the commit, so times become visible in the order in which they rise.
_RECORD = """
    WITH advanced AS (
        INSERT INTO gapless_store.recorded AS old SELECT %(table)s, %(upto)s WHERE %(upto)s IS NOT NULL
        ON CONFLICT (table_name) DO UPDATE SET upto = excluded.upto WHERE old.upto = %(after)s
        RETURNING true
    ), issued AS (
        UPDATE gapless_store.last_sync SET time = greatest(time + 1, %(earliest)s)
        WHERE %(upto)s IS NULL OR EXISTS (SELECT FROM advanced)
        RETURNING time
    ), stored AS (
        INSERT INTO gapless_store.syncs SELECT %(table)s, unnest(%(audiences)s::bytea[]), time FROM issued
        ON CONFLICT (table_name, audience) DO UPDATE SET time = excluded.time
    )
    SELECT time FROM issued
"""

_TIMES = """
    SELECT table_name, max(time)
    FROM unnest(%(tables)s::text[], %(audiences)s::bytea[]) AS wanted (table_name, audience), LATERAL (
        SELECT time FROM gapless_store.syncs WHERE (table_name, audience) = (wanted.table_name, wanted.audience) LIMIT 1
    ) AS found
    GROUP BY table_name
"""


def _hashed(subject: str) -> bytes:
    return hashlib.sha256(subject.encode(errors="surrogatepass")).digest()


class PostgresKeys:
    def __init__(self, pool: ConnectionPool, clock: Clock) -> None:
        self._run = pool.run
        self._clock = clock

    def add(self, key: ApiKey, digest: bytes) -> bool:
        added = self._run(
            "INSERT INTO gapless_store.keys VALUES (%(name)s, %(digest)s, %(subject)s, %(key)s, %(has_webhook)s)"
            " ON CONFLICT DO NOTHING RETURNING true",
            name=key.name,
            digest=digest,
            subject=_hashed(key.id),
            key=msgspec.json.encode(key),
            has_webhook=key.webhook is not None,
        )
        return bool(added)

    def replace(self, old: ApiKey, new: ApiKey) -> bool:
        found = self._run("SELECT key FROM gapless_store.keys WHERE name = %(name)s", name=old.name)
        if not found or _decode_key(found[0][0]) != old:
            return False
        replaced = self._run(
            "UPDATE gapless_store.keys SET key = %(new)s, has_webhook = %(has_webhook)s"
            " WHERE name = %(name)s AND key = %(stored)s RETURNING true",
            has_webhook=new.webhook is not None,
            name=old.name,
            stored=found[0][0],
            new=msgspec.json.encode(new),
        )
        return bool(replaced)

    def rotate(self, key: ApiKey, digest: bytes, until: int) -> bool:
        values: dict[str, Any] = {"name": key.name, "subject": _hashed(key.id), "digest": digest, "until": until}
        return bool(self._run(*_ROTATE, durable=True, now=self._clock(), **values))

    def remove(self, key: ApiKey) -> None:
        self._run(f"DELETE FROM gapless_store.keys WHERE {_THIS_KEY}", name=key.name, subject=_hashed(key.id))

    def all(self, after: str = "", limit: int | None = None) -> list[ApiKey]:
        return self._keys("name > %(after)s ORDER BY name LIMIT %(limit)s", after=after, limit=limit)

    def named(self, name: str) -> ApiKey | None:
        return next(iter(self._keys("name = %(name)s", name=name)), None)

    def with_webhooks(self, limit: int | None = None) -> list[ApiKey]:
        return self._keys("has_webhook ORDER BY name LIMIT %(limit)s", limit=limit)

    def _keys(self, condition: str, **values: Any) -> list[ApiKey]:
        found = self._run(f"SELECT key FROM gapless_store.keys WHERE {condition}", **values)
        return [_decode_key(key) for (key,) in found]

    def find(self, digest: bytes) -> ApiKey | None:
        return next((_decode_key(key).expiring_by(until) for key, until in self._run(_FIND, digest=digest)), None)

    def count(self, subject: str, requests: int = 1, *, wait: bool = True) -> Usage:
        # Waiting for the disk with the row locked would cap a key at one request for each flush.
        [usage] = self._run(
            _COUNT,
            durable=False,
            lock_wait=COUNT_WAIT if wait else 0.001,
            subject=_hashed(subject),
            requests=requests,
            now=self._clock(),
        )
        return Usage(*usage)

    def usage(self, subjects: Sequence[str]) -> dict[str, Usage]:
        named = {_hashed(subject): subject for subject in subjects}
        found = self._run("SELECT * FROM gapless_store.rates WHERE subject = ANY (%(all)s::bytea[])", all=[*named])
        return {named[subject]: Usage(*usage) for subject, *usage in found}

    def forget(self, before: int) -> None:
        self._run(
            "DELETE FROM gapless_store.rates"
            " WHERE last_request < %(before)s AND subject NOT IN (SELECT subject FROM gapless_store.keys)",
            durable=False,
            before=before,
        )


class PostgresSyncs:
    def __init__(self, pool: ConnectionPool, clock: Clock) -> None:
        self._run = pool.run
        self._clock = clock
        # A failover can lose times that clients have seen, and the new primary's clock may be behind them.
        # So a process issues no time before one that it has met.
        self._seen = 0

    def _see(self, *times: int) -> None:
        self._seen = max((self._seen, *times))

    def record(
        self, table: str, audiences: Sequence[bytes], span: tuple[int, int] | None = None, not_before: int = 0
    ) -> bool:
        earliest = max(self._clock(), self._seen + 1, not_before)
        after, upto = span or (None, None)
        issued = self._run(_RECORD, table=table, audiences=[*{*audiences}], after=after, upto=upto, earliest=earliest)
        for (time,) in issued:
            self._see(time)
        return bool(issued)

    def forget(self, table: str) -> None:
        for times in ("syncs", "recorded"):
            self._run(f"DELETE FROM gapless_store.{times} WHERE table_name = %(table)s", table=table)

    def recorded(self, table: str) -> int:
        found = self._run("SELECT upto FROM gapless_store.recorded WHERE table_name = %(table)s", table=table)
        return int(found[0][0]) if found else 0

    def times(self, wanted: Sequence[tuple[str, bytes]]) -> dict[str, int]:
        tables, audiences = [table for table, _ in wanted], [audience for _, audience in wanted]
        times: dict[str, int] = dict(self._run(_TIMES, tables=tables, audiences=audiences))
        self._see(*times.values())
        return times

    def latest(self) -> int:
        [(time,)] = self._run("SELECT time FROM gapless_store.last_sync")
        self._see(time)
        return int(time)

    def after(self, time: int, limit: int) -> dict[tuple[str, bytes], int]:
        rows = self._run(
            "SELECT table_name, audience, time FROM gapless_store.syncs"
            " WHERE time > %(time)s ORDER BY time LIMIT %(limit)s",
            time=time,
            limit=limit,
        )
        return {(table, audience): later for table, audience, later in rows}

    def tables_after(self, time: int) -> dict[str, int]:
        return dict(
            self._run(
                "SELECT table_name, max(time) FROM gapless_store.syncs WHERE time > %(time)s GROUP BY 1", time=time
            )
        )


class PostgresNotes:
    def __init__(self, pool: ConnectionPool) -> None:
        self._run = pool.run

    def put(self, kind: str, notes: Mapping[str, bytes]) -> None:
        names = sorted(notes)  # two workers lock the rows in one order, and cannot deadlock
        self._run(
            "INSERT INTO gapless_store.notes SELECT %(kind)s, * FROM unnest(%(names)s::text[], %(notes)s::bytea[])"
            " ON CONFLICT (kind, name) DO UPDATE SET note = excluded.note",
            durable=False,
            kind=kind,
            names=names,
            notes=[notes[name] for name in names],
        )

    def get(self, kind: str, names: Sequence[str] | None = None) -> dict[str, bytes]:
        named = "" if names is None else " AND name = ANY (%(names)s::text[])"
        statement = f"SELECT name, note FROM gapless_store.notes WHERE kind = %(kind)s{named}"
        return dict(self._run(statement, kind=kind, names=[*(names or ())]))

    def swap(self, kind: str, name: str, old: bytes | None, new: bytes) -> bool:
        swapped = self._run(
            "INSERT INTO gapless_store.notes AS stored VALUES (%(kind)s, %(name)s, %(new)s)"
            " ON CONFLICT (kind, name) DO UPDATE SET note = excluded.note WHERE stored.note = %(old)s RETURNING true",
            durable=False,
            kind=kind,
            name=name,
            old=old,
            new=new,
        )
        return bool(swapped)

    def remove(self, kind: str, names: Sequence[str]) -> None:
        self._run(
            "DELETE FROM gapless_store.notes WHERE kind = %(kind)s AND name = ANY (%(names)s::text[])",
            durable=False,
            kind=kind,
            names=[*names],
        )
