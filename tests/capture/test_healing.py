"""After a migration, lost triggers or a restore, clients converge by ordinary changes."""

import shutil
import subprocess
from contextlib import closing

import apsw
import pytest

from gapless.errors import GaplessError
from support.database import Database
from support.rig import ids, only
from torture.backups import PostgresBackup


def drop_triggers(source):
    if source.engine == "sqlite":
        found = source.query("SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = 'birds'")
        source.execute(*(f"DROP TRIGGER {name}" for (name,) in found))
    elif source.engine == "mysql":
        source.execute(*(f"DROP TRIGGER {name}" for name, *_ in source.query("SHOW TRIGGERS LIKE 'birds'")))
    else:
        found = source.query("SELECT tgname FROM pg_trigger WHERE tgrelid = 'birds'::regclass")
        source.execute(*(f"DROP TRIGGER {name} ON birds" for (name,) in found))


def assert_healed(source, rig):
    """The client has the source's rows without starting again, and the queue works once more."""
    assert not rig.sync().expired
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")

    source.execute("INSERT INTO birds (id) VALUES (99)")
    changes = rig.sync()
    assert (ids(changes.put), changes.rescanned) == ([99], False)


REBUILD = [
    "CREATE TABLE new_birds (id integer PRIMARY KEY, name text)",
    "INSERT INTO new_birds SELECT id, upper(name) FROM birds WHERE id > 1",
]


@pytest.mark.parametrize(
    "migration",
    [
        pytest.param(["ALTER TABLE birds ADD COLUMN legs int DEFAULT 2"], id="add column"),
        pytest.param(["ALTER TABLE birds DROP COLUMN name"], id="drop column"),
        pytest.param(["ALTER TABLE birds RENAME COLUMN name TO species"], id="rename column"),
        pytest.param([*REBUILD, "DROP TABLE birds", "ALTER TABLE new_birds RENAME TO birds"], id="rebuild"),
        pytest.param([*REBUILD, "ALTER TABLE birds RENAME TO old", "ALTER TABLE new_birds RENAME TO birds"], id="swap"),
    ],
)
def test_a_migration_is_followed(source, birds, migration):
    source.execute(*migration)

    assert_healed(source, birds)


def test_writes_made_while_the_triggers_were_gone_arrive(source, birds):
    drop_triggers(source)
    source.execute("DELETE FROM birds WHERE id = 1", "UPDATE birds SET name = 'raven' WHERE id = 2")

    assert_healed(source, birds)


@only("postgres")
@pytest.mark.parametrize(
    "statements",
    [
        "ALTER TABLE birds DISABLE TRIGGER USER; DELETE FROM birds WHERE id = 1; ALTER TABLE birds ENABLE TRIGGER USER",
        "ALTER TABLE birds DISABLE TRIGGER {0}; DELETE FROM birds; ALTER TABLE birds ENABLE TRIGGER {0}",
        "TRUNCATE birds; INSERT INTO birds VALUES (2, 'rook')",
        "ALTER TABLE birds ALTER name TYPE text USING upper(name)",
        "ALTER TABLE birds ALTER id TYPE bigint USING id + 5000000000",
        "DROP SCHEMA gapless CASCADE; DELETE FROM birds WHERE id = 1",
    ],
)
def test_postgres_changes_that_fire_no_trigger_arrive(source, birds, statements):
    [(trigger,)] = source.query("SELECT tgname FROM pg_trigger WHERE tgname LIKE '%delete'")
    source.execute(statements.format(trigger))

    assert_healed(source, birds)


@pytest.mark.parametrize("change", ["id integer, name text PRIMARY KEY", "id text PRIMARY KEY, name text"])
def test_another_key_or_kind_of_key_expires_checkpoints(source, birds, change):
    source.execute("DROP TABLE birds", f"CREATE TABLE birds ({change})", "INSERT INTO birds VALUES ('1', 'wren')")
    changes = birds.sync()

    assert (changes.expired, len(changes.put), changes.deleted) == (True, 1, [])


def test_a_table_that_is_gone_is_not_an_empty_table(source, birds):
    source.execute("ALTER TABLE birds RENAME TO away", "DELETE FROM away WHERE id = 1")

    with pytest.raises(GaplessError, match="no table 'birds'"):
        birds.sync()
    birds.start()
    assert birds.state().missing
    assert len(birds.rows()) == 3

    source.execute("ALTER TABLE away RENAME TO birds")
    assert_healed(source, birds)


def test_a_table_that_does_not_exist_yet_is_read_in_when_it_does(source, rig):
    source.execute("CREATE TABLE other (id int)")
    rig.start()
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")

    assert_healed(source, rig)


@only("sqlite")
def test_a_sqlite_source_restored_in_place_converges_though_its_ring_has_caught_up(source, birds):
    def copy(origin, target):  # as the shell's .backup and .restore do
        with target.backup("main", origin, "main") as copying:
            copying.step()

    with closing(source.connect()) as db, closing(apsw.Connection(":memory:")) as backup:
        copy(db, backup)
        db.execute("DELETE FROM birds WHERE id = 1")
        birds.sync()
        copy(backup, db)
        db.execute("UPDATE birds SET name = 'raven' WHERE id = 2")

    assert_healed(source, birds)


@only("sqlite")
def test_a_sqlite_source_copied_back_while_gapless_is_stopped_converges(source, birds, tmp_path):
    birds.stop()
    shutil.copy(source.url, tmp_path / "backup.db")
    source.execute("DELETE FROM birds WHERE id = 1")
    birds.follow().stop()
    shutil.copy(tmp_path / "backup.db", source.url)  # the same inode, and the same schema_version
    source.execute("UPDATE birds SET name = 'raven' WHERE id = 2")

    assert_healed(source, birds.start())


@only("sqlite")
def test_a_sqlite_file_that_is_replaced_is_reopened(source, birds, tmp_path):
    source.execute(f"VACUUM INTO '{tmp_path}/backup.db'", "DELETE FROM birds")
    birds.sync()
    for file in tmp_path.glob("app.db*"):
        file.unlink()
    (tmp_path / "backup.db").rename(source.url)

    assert_healed(source, birds)


@only("postgres")
def test_a_postgres_source_restored_from_a_dump_converges(source, birds, cluster, tmp_path):
    dump = tmp_path / "dump"
    subprocess.run([cluster.tools / "pg_dump", "--format=custom", "--no-sync", "--file", dump, source.url], check=True)
    source.execute("DELETE FROM birds WHERE id = 1", "INSERT INTO birds VALUES (4, 'swift')")
    birds.sync()
    subprocess.run([cluster.tools / "pg_restore", "--clean", "--dbname", source.url, dump], check=True)

    assert_healed(source, birds)


@only("postgres")
def test_a_postgres_source_replaced_by_its_copy_on_the_same_server_converges(source, birds, cluster):
    backup = PostgresBackup(cluster, source.url)
    source.execute("DELETE FROM birds WHERE id = 1")
    birds.follow().stop()  # one pass, so the copy's receipt is the last but one, as if ours were merely late
    backup.restore()

    assert_healed(source, birds.start())


@only("postgres")
def test_a_failover_that_loses_commits_takes_them_out_of_the_feed(rig, pair):
    source = rig.site.source = Database(pair.url)
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")
    rig.follow()
    pair.fall_behind()
    source.execute("UPDATE birds SET id = 2")
    rig.sync()
    pair.fail_over()

    assert_healed(source, rig)
    assert rig.rows() == [(1,), (99,)]


@pytest.mark.parametrize("source", ["postgres", "mariadb", "mysql"], indirect=True)
def test_a_restored_store_is_noticed_and_expires_checkpoints(source, birds, tmp_path):
    store = tmp_path / "gapless-store"
    birds.stop()
    shutil.copytree(store, tmp_path / "backup")
    source.execute("INSERT INTO birds VALUES (4, 'swift'), (5, 'tern')")
    birds.follow().stop()
    source.execute("DELETE FROM birds WHERE id = 4")  # the restored store never knew it, so can send no tombstone
    shutil.copytree(tmp_path / "backup", store, dirs_exist_ok=True)

    assert birds.start().sync().expired
    assert [id_ for id_, _ in birds.rows()] == [1, 2, 3, 5]
    assert_healed(source, birds)


def test_a_new_store_expires_checkpoints(source, birds, tmp_path):
    birds.stop()
    shutil.rmtree(tmp_path / "gapless-store")
    birds.jump(2)

    assert birds.start(take_over=True).sync().expired
    assert_healed(source, birds)
