"""G6: the application never fails or waits because Gapless is there."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest

from gapless.errors import TryAgainError
from gapless.source.sqlite import by_triggers
from support.rig import ids, only
from support.site import eventually


@only("postgres")
@pytest.mark.parametrize("change", ["RENAME id TO ring", "ALTER id TYPE bigint", "DROP id"])
def test_an_open_session_keeps_writing_after_its_key_is_changed(source, birds, change):
    with closing(source.connect()) as db:
        db.execute("UPDATE birds SET name = 'before'")  # the session now has the trigger's function compiled
        source.execute(f"ALTER TABLE birds {change}")
        db.execute("UPDATE birds SET name = 'after'")
    birds.start("[tables.birds]").sync()

    assert [row[-1] for row in birds.rows()] == ["after"] * 3


@only("postgres")
def test_installing_gives_up_on_a_busy_table_and_succeeds_later(source, rig):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    with closing(source.connect()) as db:
        db.execute("BEGIN; INSERT INTO birds VALUES (1)")
        with pytest.raises(TryAgainError, match="lock"):
            rig.start().sync()
        source.execute("SET lock_timeout = '10ms'", "INSERT INTO birds VALUES (2)")
        db.execute("COMMIT")

    assert ids(rig.sync().put) == [1, 2]


@only("postgres")
def test_a_rescan_gives_way_to_a_migration(source, rig, threads):
    source.execute(
        "CREATE TABLE birds AS SELECT 1 AS id, 60 AS pause",
        "CREATE FUNCTION nap(seconds float) RETURNS boolean IMMUTABLE LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM pg_sleep(seconds); RETURN false; END'",
    )
    rig.start("[tables.birds]\ndeleted_when = 'nap(pause)'")
    rescan = threads.submit(rig.sync)

    def reading():
        assert source.query(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        )

    eventually(reading)
    source.execute("SET lock_timeout = '30s'", "ALTER TABLE birds ALTER pause TYPE real USING 0")

    with pytest.raises(TryAgainError, match="gave way"):
        rescan.result()
    assert ids(rig.sync().put) == [1]


@only("sqlite")
def test_passes_need_no_write_lock_on_sqlite(source, birds):
    source.execute("DELETE FROM birds WHERE id = 1")
    with closing(source.connect()) as db:
        db.execute("BEGIN IMMEDIATE")

        assert ids(birds.start().sync().deleted) == [1]
        assert birds.sequencer.rescan("birds") == (2, 0)


@only("sqlite")
def test_our_triggers_do_not_change_what_a_sqlite_writer_is_told(source, birds):
    with closing(source.connect()) as db:
        db.execute("PRAGMA trusted_schema = off; INSERT INTO birds VALUES (70, 'swift')")

        assert (db.last_insert_rowid(), db.changes()) == (70, 1)


@only("sqlite")
def test_triggers_are_not_repaired_in_the_middle_of_a_sqlite_migration(source, birds, monkeypatch):
    def take_a_step(_seconds=None):
        db.execute(f"CREATE TABLE step{next(steps)} (id); COMMIT")  # refused if anyone has written since the read
        db.execute("BEGIN; SELECT count(*) FROM birds").fetchall()

    steps = itertools.count()
    source.execute("CREATE TABLE new (id integer PRIMARY KEY)", "DROP TABLE birds", "ALTER TABLE new RENAME TO birds")
    with closing(source.connect()) as db, monkeypatch.context() as patch:
        db.execute("BEGIN; SELECT count(*) FROM birds").fetchall()
        # Whenever Gapless waits, the migration goes on.
        patch.setattr(by_triggers, "time", SimpleNamespace(sleep=take_a_step))
        with pytest.raises(TryAgainError):
            birds.sync()
        take_a_step()

    birds.sync()
    assert birds.rows() == []
