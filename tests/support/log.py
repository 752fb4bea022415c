"""A rig whose tables are captured from PostgreSQL's log."""

import threading
from contextlib import contextmanager

from support.site import eventually

LOG = 'capture = "log"\n'
BIRDS = "[tables.birds.watermark]\n"
SLOTS = "FROM pg_replication_slots WHERE database = current_database()"


class Logged:
    """PostgreSQL notes each of Gapless's statements, so that a test can tell whether a table was scanned."""

    def __init__(self, rig, source, cluster):
        self.rig, self.source, self.cluster = rig, source, cluster
        self.woken = threading.Event()
        self.database = source.url.rpartition("/")[2]
        self.admin(f"ALTER DATABASE {self.database} SET log_statement = 'all'")

    def admin(self, statement):
        self.cluster.admin(statement, self.database)

    def follow(self, settings=BIRDS, *, from_the_log=None):
        """Start, and wait until the log has taken over these tables, or else all."""
        self.rig.follow(LOG + settings)
        self.listen()
        self.settle(*(self.rig.sequencer.passes if from_the_log is None else from_the_log))
        return self

    def listen(self):
        """As the scheduler does."""
        specs = [passes.spec for passes in self.rig.sequencer.passes.values()]
        return self.rig.sequencer.site.source.listen(specs, self.woken.set)

    def method(self, table="birds"):
        state = self.rig.state(table)
        return self.rig.sequencer.site.source.method(state.spec, state.bookmark)

    def settle(self, *tables):
        def has_taken_over():
            for table in tables or ["birds"]:
                self.rig.sync(table)
                assert self.method(table).name == "log", self.method(table)

        eventually(has_taken_over)

    @contextmanager
    def expecting(self, *, scan):
        file = self.cluster.home / "log"
        start = file.stat().st_size
        yield
        with file.open("rb") as statements:
            statements.seek(start)
            assert (b"age(xmin) BETWEEN" in statements.read()) == scan

    def sync(self, table="birds", *, scan=False):
        """A pass that needs no rescan, and a scan only if it is meant to."""
        with self.expecting(scan=scan):
            changes = self.rig.sync(table)
        assert not changes.rescanned and not changes.expired
        return changes

    def slots(self):
        return [name for (name,) in self.source.query(f"SELECT slot_name {SLOTS} AND active")]

    def lose_slot(self):
        self.source.query(f"SELECT pg_terminate_backend(active_pid, 5000) {SLOTS}")

    def published(self):
        tables = "SELECT prrelid::regclass::text FROM pg_publication_rel ORDER BY 1"
        return [name for (name,) in self.source.query(tables)]

    @contextmanager
    def setting(self, name, value):
        """Of the whole server."""

        def apply(statement, expected):
            self.cluster.admin(statement)
            self.cluster.admin("SELECT pg_reload_conf()")

            def has_applied():
                assert self.source.query(f"SHOW {name}") == [(expected,)]

            eventually(has_applied)

        [(before,)] = self.source.query(f"SHOW {name}")
        apply(f"ALTER SYSTEM SET {name} = '{value}'", value)
        try:
            yield
        finally:
            apply(f"ALTER SYSTEM RESET {name}", before)
