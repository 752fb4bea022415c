"""Two sessions of the application at once: no row is lost between them, and our triggers make neither fail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.rig import ids
from support.site import eventually

CAGES = (
    "CREATE TABLE zoos (id integer PRIMARY KEY)",
    "CREATE TABLE cages (id integer PRIMARY KEY, zoo integer REFERENCES zoos ON DELETE CASCADE)",
    "CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages ON DELETE CASCADE)",
    "INSERT INTO zoos VALUES (1); INSERT INTO cages VALUES (1, 1)",
)
BY_CODE = (
    "CREATE TABLE zoos (id integer PRIMARY KEY, code integer UNIQUE)",
    "CREATE TABLE birds (id integer PRIMARY KEY, zoo integer REFERENCES zoos (code) ON DELETE CASCADE)",
    "INSERT INTO zoos VALUES (1, 1)",
)
MOTHERS = (
    "CREATE TABLE birds (id integer PRIMARY KEY, mother integer REFERENCES birds ON DELETE CASCADE)",
    "INSERT INTO birds VALUES (2, NULL), (1, 2)",
)


@pytest.mark.parametrize(
    ("schema", "parent", "deleted", "isolation", "rescanned"),
    [
        (CAGES, "cages WHERE id = 1", "zoos", "READ COMMITTED", False),
        (CAGES, "cages WHERE id = 1", "zoos", "REPEATABLE READ", False),
        (BY_CODE, "zoos FORCE INDEX (code) WHERE code = 1", "zoos WHERE id = 1", "READ COMMITTED", True),
        (MOTHERS, "birds WHERE id = 1", "birds WHERE id = 2", "READ COMMITTED", True),
    ],
)
def test_a_row_that_is_added_while_a_cascade_waits_goes_with_it(
    source, rig, schema, parent, deleted, isolation, rescanned
):
    source.execute(*schema)
    rig.follow()

    def deleter_waits():
        assert "LOCK WAIT" in source.server.admin("SHOW ENGINE INNODB STATUS")[0][2].partition("LIST OF TRANS")[2]

    with ThreadPoolExecutor() as pool, closing(source.connect()) as deleter, closing(source.connect()) as adder:
        for db in (deleter, adder):
            db.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}; BEGIN")
        adder.execute(f"SELECT 1 FROM {parent} LOCK IN SHARE MODE")  # as adding any other child of it does
        deleting = pool.submit(deleter.execute, f"DELETE FROM {deleted}")
        eventually(deleter_waits)
        adder.execute("INSERT INTO birds VALUES (7, 1); COMMIT")
        deleting.result()
        assert ids(rig.sync().put) == [7]
        deleter.execute("COMMIT")

    assert rig.sync().rescanned == rescanned
    assert rig.rows() == source.query("SELECT * FROM birds")
    assert rig.rows() == [] or schema is BY_CODE  # where MySQL 9.6 leaves an orphan, with or without triggers


def test_a_bulk_load_with_the_checks_off_holds_up_no_other_writer(source, birds):
    with closing(source.connect()) as loader:
        loader.execute("SET foreign_key_checks = 0, unique_checks = 0; BEGIN; INSERT INTO birds VALUES (7, 'swift')")
        source.execute("SET innodb_lock_wait_timeout = 1", "INSERT INTO birds VALUES (8, 'rook')")
        loader.execute("COMMIT")

    assert ids(birds.sync().put) == [7, 8]
