"""A pass costs what has changed, not what the table holds. The databases count the work, so no clock is needed."""

import apsw
import pytest

from support.rig import only
from support.site import eventually

ROWS = 5000
NUMBERS = f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS})"


def fill(source, key, parent="integer"):
    primary_key = "id, part" if "part" in key else "id"
    source.execute(
        f"CREATE TABLE cages (id {parent} PRIMARY KEY, zoo int)",
        f"CREATE TABLE birds ({key}, n int, cage integer REFERENCES cages, PRIMARY KEY ({primary_key}))",
        "CREATE INDEX by_cage ON birds (cage)",
        f"{NUMBERS} INSERT INTO cages SELECT i, 1 FROM n",
        f"{NUMBERS} INSERT INTO birds (id, n, cage) SELECT i, i, i FROM n",
        "ANALYZE",
    )


SETTINGS = '[tables.birds]\nowner_column = "cage.zoo"'
WRITES = ("UPDATE birds SET n = 0 WHERE n = 77", "DELETE FROM birds WHERE n = 78")
MOVE = "UPDATE cages SET zoo = 2 WHERE id = '79'"


@pytest.fixture
def steps():
    """Grows by one for each hundred instructions that SQLite runs for Gapless."""
    counted = []

    def count(db):
        db.set_progress_handler(lambda: bool(counted.append(1)), 100)

    apsw.connection_hooks.append(count)
    yield counted
    apsw.connection_hooks.remove(count)


@only("sqlite")
@pytest.mark.parametrize(
    ("key", "parent", "writes"),
    [
        ("id integer", "integer", [*WRITES, MOVE]),
        ("id text", "integer", [*WRITES, MOVE]),
        ("id int, part text DEFAULT 'a'", "integer", [*WRITES, MOVE]),
        ("id integer", "", WRITES),
        ("id integer", "text", WRITES),
    ],
)
def test_sqlite_reads_queued_rows_and_their_parents_by_index(source, rig, steps, key, parent, writes):
    fill(source, key, parent)
    passes = rig.start(SETTINGS).sequencer.passes["birds"]
    passes.run(wait=1)
    source.execute(*writes)
    steps.clear()

    assert passes.run(wait=1).changes > ROWS
    assert len(steps) * 100 < ROWS


@only("postgres")
@pytest.mark.parametrize("key", ["id int", "id varchar(20)", "id bigint, part text DEFAULT 'a'"])
def test_postgres_reads_queued_rows_by_index_though_the_queue_was_large_when_last_analysed(source, rig, key):
    def rows_read():
        rig.stop()  # a session reports its counts when it ends
        others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

        def alone():
            assert not source.query(others)

        eventually(alone)
        counts = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables WHERE schemaname = 'public'"
        return source.query(counts)[0][0]

    fill(source, key)
    rig.start(SETTINGS)
    source.execute("UPDATE birds SET n = n", "ANALYZE")
    rig.sequencer.passes["birds"].run(wait=1)
    source.execute(*WRITES, MOVE)
    before = rows_read()

    assert rig.start(SETTINGS).sequencer.passes["birds"].run(wait=1).changes > ROWS
    assert rows_read() - before < 50


PATHS = """
[tables.birds]
deleted_when = "cage.zoo = 9"
visible_to = [{ owner_column = "cage.zoo" }, { everyone = true, when = "n > 0 AND cage.keeper.is_kind = 1" }]
fields.place = { sql = "cage.zoo + n" }
"""


@pytest.mark.parametrize("source", ["sqlite", "mariadb", "mysql"], indirect=True)
def test_paths_and_keys_of_several_columns_are_followed_by_index(source, rig, steps):
    def work():
        if source.engine == "sqlite":
            return len(steps) * 100
        return sum(int(count) for _, count in source.query("SHOW GLOBAL STATUS LIKE 'Handler_read%'"))

    rows = range(1, 3001)
    source.execute(
        "CREATE TABLE keepers (id int PRIMARY KEY, is_kind int)",
        "CREATE TABLE cages (park int, id int, zoo int, keeper int, PRIMARY KEY (park, id),"
        " FOREIGN KEY (keeper) REFERENCES keepers (id))",
        "CREATE TABLE birds (id int PRIMARY KEY, n int, park int, cage int,"
        " FOREIGN KEY (park, cage) REFERENCES cages (park, id))",
        "CREATE INDEX by_keeper ON cages (keeper)",
        "CREATE INDEX by_cage ON birds (park, cage)",
        f"INSERT INTO keepers VALUES {', '.join(f'({n}, 0)' for n in rows)}",
        f"INSERT INTO cages VALUES {', '.join(f'(1, {n}, 1, {n})' for n in rows)}",
        f"INSERT INTO birds VALUES {', '.join(f'({n}, {n}, 1, {n})' for n in rows)}",
        "ANALYZE" if source.engine == "sqlite" else "ANALYZE TABLE keepers, cages, birds",
    )
    rig.follow(PATHS)
    source.execute(*WRITES, "UPDATE cages SET zoo = 9 WHERE id = 79", "UPDATE keepers SET is_kind = 1 WHERE id = 80")
    before = work()
    rig.sequencer.passes["birds"].run(wait=1)
    assert work() - before < 2 * len(rows)  # a scan would take several times that
    assert [row[0] for row in rig.rows(owner=b"*")] == [80] and len(rig.rows()) == len(rows) - 2
