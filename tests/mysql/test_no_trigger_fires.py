"""Cascades, TRUNCATE and DDL change rows with no trigger firing. All of it arrives."""

from contextlib import closing

import pytest

from gapless.errors import ConfigError, GaplessError, TryAgainError
from gapless.source.interface import SnapshotTooOldError
from support.rig import ids, only

CASCADE = "ON DELETE CASCADE ON UPDATE CASCADE"
NUMBERS = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})".format


def assert_exact(source, rig, *, rescanned=False, table="birds"):
    assert table in rig.with_work()
    changes = rig.sync(table)
    assert sorted(rig.rows(table), key=repr) == sorted(source.query(f"SELECT * FROM {table}"), key=repr)
    assert changes.rescanned == rescanned
    assert not (changes.expired and rig.state(table).spec.needs_key)
    assert not rig.with_work()


@pytest.fixture
def zoo(source, rig):
    source.execute(
        "CREATE TABLE zoos (id integer PRIMARY KEY)",
        f"CREATE TABLE cages (id integer PRIMARY KEY, zoo integer REFERENCES zoos {CASCADE})",
        "CREATE TABLE keepers (id integer PRIMARY KEY)",
        f"CREATE TABLE birds (id integer PRIMARY KEY, cage integer REFERENCES cages {CASCADE},"
        " keeper integer REFERENCES keepers ON DELETE SET NULL ON UPDATE SET NULL)",
        "INSERT INTO zoos VALUES (1), (2); INSERT INTO keepers VALUES (1), (2)",
        "INSERT INTO cages VALUES (1, 1), (2, 2), (3, 2); INSERT INTO birds VALUES (1, 1, 1), (2, 2, 1), (3, 3, 2)",
    )
    return rig.follow()


def test_cascades_from_tables_that_are_not_served_arrive_by_key(source, zoo):
    for write in (
        "DELETE FROM keepers WHERE id = 1",
        "UPDATE keepers SET id = 7",
        "UPDATE cages SET id = 9 WHERE id = 1",
        "DELETE cages FROM cages JOIN birds ON cage = cages.id WHERE birds.id = 3",
        "REPLACE INTO zoos VALUES (1)",
        "DELETE FROM zoos",
    ):
        source.execute(write)
        assert_exact(source, zoo)
    assert zoo.rows() == []


def test_a_cascade_takes_the_rows_that_its_own_snapshot_cannot_see(source, zoo):
    with closing(source.connect()) as db:
        db.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        source.execute("INSERT INTO birds VALUES (4, 1, NULL)")
        zoo.sync()
        db.execute("DELETE FROM zoos WHERE id = 1; COMMIT")

    assert ids(zoo.sync().deleted) == [1, 4]


def test_a_cascade_that_changes_a_key_arrives(source, rig):
    source.execute(
        "CREATE TABLE kinds (id integer PRIMARY KEY)",
        f"CREATE TABLE birds (a integer REFERENCES kinds {CASCADE}, b integer REFERENCES kinds {CASCADE},"
        " PRIMARY KEY (a, b))",
        "INSERT INTO kinds VALUES (1), (2); INSERT INTO birds VALUES (2, 1), (1, 2)",
    )
    rig.follow()
    source.execute("UPDATE kinds SET id = 9 WHERE id = 1")

    assert_exact(source, rig)


def test_a_cascade_down_one_table_arrives_by_key_or_if_very_deep_by_a_rescan(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, mother integer REFERENCES birds ON DELETE CASCADE)",
        f"{NUMBERS(18)} INSERT INTO birds SELECT i, NULLIF(i - 1, 0) FROM n",
    )
    rig.follow()
    source.execute("DELETE FROM birds WHERE id = 14")
    assert_exact(source, rig)
    source.execute("DELETE FROM birds WHERE id = 2")
    assert_exact(source, rig, rescanned=True)


def test_a_cascade_that_is_added_later_is_watched(source, birds):
    source.execute(
        "CREATE TABLE rings (id integer PRIMARY KEY)",
        "INSERT INTO rings SELECT id FROM birds",
        f"ALTER TABLE birds ADD FOREIGN KEY (id) REFERENCES rings (id) {CASCADE}",
        "DELETE FROM rings WHERE id = 1",
    )
    assert_exact(source, birds, rescanned=True)
    source.execute("DELETE FROM rings WHERE id = 2")
    assert_exact(source, birds)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_truncate_arrives_even_if_the_table_is_filled_again(source, rig, rows):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", f"{NUMBERS(rows)} INSERT INTO birds SELECT i FROM n")
    rig.follow()
    assert not rig.with_work()

    source.execute("TRUNCATE birds", f"{NUMBERS(rows)} INSERT INTO birds SELECT i FROM n WHERE i <> {rows // 2}")
    assert_exact(source, rig, rescanned=rows > 3)
    source.execute("TRUNCATE birds")
    assert_exact(source, rig, rescanned=rows > 3)


def test_a_row_that_differs_only_in_case_hides_no_truncate(source, rig):
    source.execute(
        "CREATE TABLE birds (id varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY)", "INSERT INTO birds VALUES ('a')"
    )
    rig.follow()
    source.execute("TRUNCATE birds", "INSERT INTO birds VALUES ('A')")

    assert_exact(source, rig)


def test_a_table_with_no_key_is_followed_through_writes_and_a_truncate(source, rig):
    source.execute("CREATE TABLE birds (name text)")
    rig.follow("[tables.birds]")
    for write in ("INSERT INTO birds VALUES ('wren'), ('wren')", "TRUNCATE birds"):
        source.execute(write)
        assert_exact(source, rig, rescanned=True)


def test_ddl_on_other_tables_and_writes_at_both_ends_need_no_rescan(source, rig):
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", f"{NUMBERS(40)} INSERT INTO birds SELECT i FROM n")
    rig.follow()
    source.execute("CREATE TABLE other (id int)", "TRUNCATE other")
    assert not rig.with_work()
    source.execute("TRUNCATE other", "DELETE FROM birds WHERE id < 20 OR id = 40")

    assert_exact(source, rig)


def test_changes_to_partitions_arrive(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN"
        " (10), PARTITION b VALUES LESS THAN (30), PARTITION c VALUES LESS THAN (50))",
        f"{NUMBERS(45)} INSERT INTO birds SELECT i, 'wren' FROM n",
        "CREATE TABLE spare (id integer PRIMARY KEY, name text)",
        "INSERT INTO spare VALUES (11, 'rook')",
    )
    rig.follow()
    source.execute("DELETE FROM birds WHERE id = 45")
    assert_exact(source, rig)
    for ddl in ("TRUNCATE PARTITION b", "EXCHANGE PARTITION b WITH TABLE spare", "DROP PARTITION a"):
        source.execute(f"ALTER TABLE birds {ddl}")
        assert_exact(source, rig, rescanned=True)


def test_an_exchange_of_rows_with_the_same_keys_arrives_on_both_sides(source, rig):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text) PARTITION BY KEY (id) PARTITIONS 1",
        "CREATE TABLE spare (id integer PRIMARY KEY, name text)",
        "CREATE TABLE cages (id integer PRIMARY KEY)",
        f"{NUMBERS(40)} INSERT INTO birds SELECT i, 'wren' FROM n",
        f"{NUMBERS(40)} INSERT INTO spare SELECT i, IF(i = 20, 'rook', 'wren') FROM n",
    )
    rig.follow("[tables.birds.watermark]\n[tables.spare.watermark]\n[tables.cages.watermark]")
    source.execute("ALTER TABLE birds EXCHANGE PARTITION p0 WITH TABLE spare")

    assert rig.with_work() == {"birds", "spare"}
    assert rig.sync().put == [{"id": 20, "name": "rook"}]
    assert rig.sync("spare").put == [{"id": 20, "name": "wren"}]
    assert not rig.with_work()


@only("mariadb")
@pytest.mark.parametrize(
    "period", ["", ", a timestamp(6) AS ROW START, z timestamp(6) AS ROW END, PERIOD FOR SYSTEM_TIME (a, z)"]
)
def test_a_system_versioned_table_shows_its_present_rows(source, rig, period):
    source.execute(
        f"CREATE TABLE birds (id integer PRIMARY KEY, name text{period}) WITH SYSTEM VERSIONING",
        "INSERT INTO birds (id) VALUES (1), (2)",
    )
    rig.follow()
    source.execute("DELETE FROM birds WHERE id = 1", "UPDATE birds SET name = 'rook'")
    changes = rig.sync()
    assert (ids(changes.deleted), ids(changes.put), changes.rescanned) == ([1], [2], False)

    source.execute("DELETE HISTORY FROM birds")
    assert not rig.sync()


def test_a_snapshot_from_before_a_truncate_never_shows_an_empty_table(source, birds):
    site, state = birds.sequencer.site, birds.state()
    with closing(site.source.snapshot(site.store.id)) as snapshot:
        source.execute("TRUNCATE birds", "INSERT INTO birds VALUES (1, 'wren')")
        with pytest.raises(SnapshotTooOldError):
            snapshot.table(state.spec, state.bookmark)

    assert_exact(source, birds)


def test_a_snapshot_from_before_a_repair_is_not_trusted(source, birds):
    site, state = birds.sequencer.site, birds.state()
    with closing(site.source.snapshot(site.store.id)) as snapshot:
        source.execute(*(f"DROP TRIGGER {name}" for name, *_ in source.query("SHOW TRIGGERS")), "DELETE FROM birds")
        site.source.install(state.spec, site.store.id)
        with pytest.raises(SnapshotTooOldError):
            snapshot.table(state.spec, state.bookmark)

    assert_exact(source, birds, rescanned=True)


def test_a_swap_as_online_schema_tools_do_it_brings_the_triggers_back(source, birds):
    source.execute(
        "CREATE TABLE fresh LIKE birds",
        "INSERT INTO fresh VALUES (5, 'swift')",
        "RENAME TABLE birds TO stale, fresh TO birds",
    )
    assert_exact(source, birds, rescanned=True)
    assert {table for _, _, table, *_ in source.query("SHOW TRIGGERS")} & {"birds", "stale"} == {"birds"}


def test_a_restore_from_a_dump_converges(source, birds):
    dump = source.server.client("mysqldump", source.url, user="root")
    source.execute("DELETE FROM birds WHERE id = 1", "INSERT INTO birds VALUES (4, 'swift')")
    birds.sync()
    source.server.client("mysql", source.url, user="root", script=dump)

    assert_exact(source, birds, rescanned=True)


def test_a_second_store_is_refused_until_it_takes_over(source, birds, tmp_path):
    birds.stop()
    birds.site.store = "second"
    with pytest.raises(ConfigError, match="Another Gapless store"):
        birds.start()
    birds.start(take_over=True).sync()

    birds.site.store = "gapless-store"
    with pytest.raises(ConfigError, match="Another Gapless store"):
        birds.start()


def test_a_cascade_from_a_table_that_is_gone_is_a_fault(source, zoo):
    source.execute("SET foreign_key_checks = 0; DROP TABLE keepers")

    with pytest.raises(GaplessError, match="Writes to 'keepers' cascade to table 'birds'"):
        zoo.sync()


@only("mariadb")
def test_after_a_crash_of_the_source_the_queue_goes_on_unless_a_receipt_was_lost(source, birds):
    source.execute("DELETE FROM birds WHERE id = 1")
    source.server.kill()
    with pytest.raises(TryAgainError, match="Cannot connect"):
        birds.sync()
    source.server.start()
    assert_exact(source, birds)

    source.execute("UPDATE _gapless_receipts SET token = token - 1")  # as on a replica that lacks the last commits
    source.server.kill()
    source.server.start()
    assert_exact(source, birds, rescanned=True)
