"""What a journal can say at the instant of one snapshot."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import psycopg

from gapless.errors import TryAgainError
from gapless.source.plan import Relation
from gapless.source.postgres.by_scans import Keys, Mark
from gapless.source.postgres.captures import Session
from gapless.source.postgres.catalog import native
from gapless.source.postgres.fingerprint import oid_array
from gapless.source.postgres.log.decoding import Written
from gapless.source.postgres.log.follower import new_xid
from gapless.source.postgres.log.journal import Journal, Seen
from gapless.source.postgres.log.publication import Published

POSITIONS = "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8, (pg_current_wal_flush_lsn() - '0/0')::int8"
# Only what is on disk is streamed, and an asynchronous commit is seen before it gets there. This commit takes it along.
_FENCE = """
    BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET LOCAL synchronous_commit = local;
    SELECT pg_logical_emit_message(true, 'gapless', ''); COMMIT
"""
MOST_KEYS = 300_000  # for one pass. Unpacked, they take some twenty times the room that they do in the journal.
_SECONDS_A_PAGE = 30e-6  # about what a scan takes


class Instant:
    """`published` has the tables that it is asked about, as the snapshot shows them."""

    def __init__(self, session: Session, journal: Journal, published: dict[int, Published]) -> None:
        self.journal = journal
        self.now = Seen.parse(session.now.snapshot)
        self._session = session
        self._published = published
        self._began = time.monotonic()
        self._keys: dict[tuple[int, str], Keys | None] = {}
        # Every commit that the snapshot sees is in the log before this position, since it is read afterwards.
        [[(self.position, flushed)]] = session.once(POSITIONS)
        if flushed < self.position:
            self._fence()

    def _fence(self) -> None:
        """Without it, the stream gets there when PostgreSQL next writes its log by itself."""
        with suppress(psycopg.Error, TryAgainError), self._session.others.connection() as db:
            db.execute(_FENCE)

    def wait(self, seconds: float) -> bool:
        """For the stream to get here, until so long after the snapshot was taken. Returns whether it has."""
        return self.journal.reaches(self.position, max(0, self._began + seconds - time.monotonic()))

    def scan_seconds(self, roots: Iterable[int]) -> float:
        pages = f"SELECT coalesce(sum(relpages), 0) FROM pg_class WHERE oid = ANY ({oid_array(self.leaves(roots))})"
        [(count,)] = self._session.db.execute(pages)
        return int(count) * _SECONDS_A_PAGE

    def leaves(self, roots: Iterable[int]) -> dict[int, str]:
        """Those of the tables that are published, as a journal takes them."""
        tables = (self._published[root] for root in roots if self.is_published(root))
        return {leaf: table.identity for table in tables for leaf in table.leaves}

    def is_published(self, root: int) -> bool:
        return root in self._published and bool(self._published[root].identity)

    def keep(self, roots: Iterable[int]) -> None:
        def take_xid() -> int:
            with self._session.others.connection() as db:
                return new_xid(db)

        self.journal.keep(self.leaves(roots), take_xid)

    def trim(self, marks: Iterable[Mark]) -> None:
        """Drop from the journal what all of these are past. The ids of another server say nothing about that."""
        ours = [mark for mark in marks if mark.server == self.journal.server]
        readers = [(leaf, Seen.parse(mark.snapshot)) for mark in ours for leaf in self.leaves(mark.roots)]
        self.journal.trim(readers, self.now)

    def can_go_on(self, roots: Collection[int]) -> bool:
        """Whether the log will tell all that happens to these tables after this instant."""
        return all(map(self.is_published, roots)) and self.journal.covers(self.leaves(roots), self.now)

    def written(self, root: int, mark: Mark) -> list[Written] | None:
        if not (self.is_published(root) and mark.server == self.journal.server and self.wait(0)):
            return None
        return self.journal.between(self.leaves([root]), Seen.parse(mark.snapshot), self.now)

    def is_unwritten(self, root: int, mark: Mark) -> bool:
        return self.written(root, mark) == []

    def keys(self, relation: Relation, mark: Mark) -> Keys | None:
        """As `by_scans.Told`."""
        asked = native(relation).oid, mark.snapshot
        if self._keys.get(asked) is None:
            written = self.written(asked[0], mark)
            self._keys[asked] = None if written is None else _keys(written, relation.primary_key)
        return self._keys[asked]


def _keys(written: Collection[Written], key: Sequence[str]) -> Keys | None:
    if sum(entry.values.count(0) + 1 for entry in written) > MOST_KEYS * len(key):
        return None
    by_columns = defaultdict(list)  # partitions may have them in different orders
    for entry in written:
        by_columns[entry.columns].append(entry.values)
    keys: set[tuple[str, ...]] = set()
    for columns, parts in by_columns.items():
        if set(columns) != set(key):
            return None
        values = b"\0".join(parts).decode().split("\0")
        keys.update(zip(*(values[columns.index(column) :: len(columns)] for column in key), strict=True))
    return keys
