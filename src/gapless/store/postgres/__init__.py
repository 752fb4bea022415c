"""The PostgreSQL store: the schema `gapless_store`, shared by any number of servers.

Nothing outlives a transaction, neither a setting nor a lock, so it works through a transaction-mode pooler.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gapless.clock import Clock
from gapless.db.shares import UNCAPPED, Shares
from gapless.store.postgres.cuts import PostgresCuts
from gapless.store.postgres.database import ConnectionPool, Database
from gapless.store.postgres.home import PostgresHome
from gapless.store.postgres.locks import PassLocks
from gapless.store.postgres.metadata import PostgresKeys, PostgresNotes, PostgresSyncs
from gapless.store.postgres.ranges import PLAIN_PLANS
from gapless.store.postgres.vacuum import Vacuum
from gapless.store.postgres.view import FIND_TABLE, PostgresView
from gapless.store.postgres.writer import LINEAGE, PostgresWriter

# A reader takes no lock that matters, but the snapshot of a frozen one would hold back VACUUM.
_BEGIN_READ = f"""
    BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY;
    SET LOCAL idle_in_transaction_session_timeout = '30s';
    SET LOCAL lock_timeout = 0;
    {PLAIN_PLANS}
"""

_SIZE = """
    SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
    WHERE relnamespace = 'gapless_store'::regnamespace AND relkind = 'r'
"""


class PostgresStore:
    local = False

    def __init__(self, url: str, clock: Clock | None = None, shares: Shares = UNCAPPED) -> None:
        database = Database(url)
        self.id, self.secret = database.id, database.secret
        self._clock = clock or database.clock.now
        # Each kind of work has connections of its own, so that slow passes starve neither reads nor rate counts.
        self._reads = ConnectionPool(database, size=shares.pages)
        self._catalog = ConnectionPool(database, size=shares.lookups)
        passes = ConnectionPool(database, size=shares.passes + 1)  # a round holds one more, for its lock
        self._locks = PassLocks(passes=passes, heartbeats=ConnectionPool(database, size=1))
        self._vacuum = Vacuum(passes)
        self.keys = PostgresKeys(self._catalog, self._clock)
        self.syncs = PostgresSyncs(self._catalog, self._clock)
        self.cuts = PostgresCuts(self._catalog, self._locks)
        self.notes = PostgresNotes(self._catalog)
        self._home = PostgresHome(self._catalog, self.notes)

    def now(self) -> int:
        return self._clock()

    @contextmanager
    def read(self, table: str) -> Iterator[PostgresView]:
        with self._reads.transaction() as transaction:
            (found,) = transaction.begin(_BEGIN_READ, [FIND_TABLE], {"table": table})
            yield PostgresView(transaction, found)

    @contextmanager
    def write(self, table: str, wait: float) -> Iterator[PostgresWriter]:
        with self._locks.hold(table, wait, then=[FIND_TABLE, LINEAGE]) as (transaction, (found, [(lineage,)])):
            yield (writer := PostgresWriter(transaction, table, found, lineage))
        self._vacuum.note(writer.dead)

    def is_copy(self) -> bool:
        return self._home.is_copy()

    def adopt_home(self) -> None:
        self._home.adopt()

    def check_writable(self) -> None:
        self._catalog.check_writable()

    def scrub(self, table: str, wait: float) -> None:
        """Only VACUUM FULL would, and that locks out every reader. The manual leaves it to the operator."""

    def shrink(self, table: str) -> bool:
        """Autovacuum frees the space for new rows, and gives back what is free at a table's end."""
        return False

    def size(self) -> int:
        return int(self._reads.run(_SIZE)[0][0])

    def close(self) -> None:
        self._locks.close()
        self._reads.close()
        self._catalog.close()
