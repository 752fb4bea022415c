"""Backups, publications, foreign tables and migrations work beside Gapless, also while it is stopped or frozen."""

import os
import signal
import subprocess
import time
from contextlib import closing

import psycopg
import pytest

from gapless.errors import GaplessError
from support.database import Database
from support.postgres import Cluster
from support.rig import ids, only
from support.site import eventually

pytestmark = only("postgres")

ENTRIES = "SELECT count(*), count(*) FILTER (WHERE keys IS NULL) FROM gapless.queue_entries WHERE name = 'birds'"


def name_of(role):
    return role.query("SELECT current_user")[0][0]


@pytest.mark.parametrize("how", ["command", "script", "server"])
def test_a_role_that_could_dump_the_database_still_can_and_no_other_reads_the_queue(source, rig, role, cluster, how):
    def install(settings):
        if how == "server":
            rig.start(settings)
        elif how == "script":
            source.execute(rig.site.configure(settings).run("install", "--sql").stdout)
        else:
            rig.site.configure(settings).run("install")

    source.execute("CREATE TABLE birds (id int PRIMARY KEY); CREATE TABLE tokens (id text PRIMARY KEY)")
    group = role("SELECT ON birds, tokens")
    backup, analyst, writer = role(name_of(group)), role("SELECT ON birds"), role("INSERT ON birds")
    install("[tables.birds]")
    monitor = role("USAGE ON SCHEMA gapless", "SELECT ON gapless.queue_entries")
    install("[tables.birds]\n[tables.tokens]")

    subprocess.run([cluster.tools / "pg_dump", backup.url], check=True, stdout=subprocess.DEVNULL)
    assert monitor.query(ENTRIES) == [(0, 0)]
    for other in (analyst, writer):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            other.query(ENTRIES)


def test_a_publication_made_later_loses_the_queue_at_the_next_pass(source, birds, as_superuser):
    assert birds.with_work() == set()
    as_superuser("CREATE PUBLICATION everything FOR ALL TABLES")
    assert birds.with_work() == {"birds"}
    assert "publication FOR ALL TABLES" in birds.site.run("check", code=1).stdout
    source.execute("DELETE FROM birds WHERE id = 1")

    assert ids(birds.sync().deleted) == [1]
    assert source.query("SELECT tablename FROM pg_publication_tables") == [("birds",)]
    assert birds.with_work() == set()


def test_a_role_that_cannot_take_the_queue_out_of_a_publication_names_the_remedy(birds, role, as_superuser):
    feeds = role()
    birds.site.run("install", "--role", name_of(feeds))
    birds.site.source = feeds
    as_superuser("CREATE PUBLICATION everything FOR ALL TABLES")

    with pytest.raises(GaplessError, match=r"publication FOR ALL TABLES.*gapless install"):
        birds.start().sync()


def test_triggers_come_off_a_table_that_gets_a_foreign_child(source, birds, as_superuser, cluster):
    database = source.url.rpartition("/")[2]
    as_superuser(f"""
        CREATE EXTENSION postgres_fdw; CREATE TABLE far_away (LIKE birds); INSERT INTO far_away VALUES (7, 'tern');
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '127.0.0.1', port '{cluster.port}', dbname '{database}');
        CREATE USER MAPPING FOR postgres SERVER here;
        CREATE FOREIGN TABLE far () INHERITS (birds) SERVER here OPTIONS (table_name 'far_away')""")

    assert birds.with_work() == {"birds"}
    with pytest.raises(GaplessError, match=r"foreign table.*poll"):
        birds.sync()
    as_superuser("UPDATE birds SET name = 'gull'")
    assert not source.query("SELECT FROM pg_trigger WHERE tgrelid = 'birds'::regclass")


@pytest.mark.parametrize("relation", ["birds", "seen"])
def test_check_names_a_polled_table_whose_rows_are_hidden_from_its_role(source, site, relation):
    source.execute(
        "CREATE TABLE birds (id int PRIMARY KEY); CREATE VIEW seen AS TABLE birds",
        "ALTER TABLE birds ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    )
    said = site.configure(f'[tables.{relation}]\npoll = "1m"').run("check", code=1).stdout

    assert f"cannot serve table '{relation}'" in said and "row-level security" in said and "BYPASSRLS" in said


def write_often(source, times, isolation="read committed"):
    source.execute(
        f"SET default_transaction_isolation = '{isolation}'",
        f"DO $$ BEGIN FOR n IN 1..{times} LOOP UPDATE birds SET name = n WHERE id = 1; COMMIT; END LOOP; END $$",
    )


def stop(rig, source):
    def has_left():
        assert not source.query(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'gapless'"
        )

    rig.stop()
    eventually(has_left)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_the_queue_has_a_cap_while_gapless_is_stopped_and_loses_nothing(source, birds, isolation):
    stop(birds, source)
    source.execute("DELETE FROM birds WHERE id = 2")
    write_often(source, 30_000, isolation=isolation)
    [(entries, whole)] = source.query(ENTRIES)
    changes = birds.start().sync()

    assert entries < 20_000 and whole == 1
    assert (changes.put, ids(changes.deleted), changes.expired) == ([{"id": 1, "name": "30000"}], [2], False)
    assert source.query(ENTRIES) == [(0, 0)]


def test_a_writer_that_has_reached_the_cap_and_stays_open_delays_no_pass(source, birds):
    stop(birds, source)
    source.execute("DELETE FROM birds WHERE id = 2")
    with closing(source.connect()) as db:
        db.execute(
            "BEGIN; INSERT INTO gapless.queue_entries (name, tap, size, keys) VALUES ('birds', 0, 1000000, '{\"{1}\"}')"
        )
        assert db.execute(ENTRIES).fetchall() == [(1, 1)]
        assert ids(birds.start().sync().deleted) == [2]
        db.execute("UPDATE birds SET name = 'raven' WHERE id = 1; COMMIT")

    assert birds.sync().put == [{"id": 1, "name": "raven"}]


def test_a_server_that_runs_is_not_given_a_rescan_by_the_cap(source, birds):
    write_often(source, 20_000)

    assert not birds.sync().rescanned


def test_a_queue_from_before_the_cap_gets_it_with_no_rescan(source, birds):
    source.execute("DROP FUNCTION gapless.cap_queue CASCADE", "DELETE FROM birds WHERE id = 2")
    changes = birds.start().sync()

    assert (ids(changes.deleted), changes.rescanned) == ([2], False)
    assert source.query("SELECT FROM pg_trigger WHERE tgname = 'cap'")


@pytest.fixture
def over_unix_socket():
    cluster = Cluster()
    cluster.admin(f"ALTER SYSTEM SET unix_socket_directories = '{cluster.home}'")
    cluster.stop("fast")
    cluster.start()
    yield Database(f"{cluster.create_database()}?host={cluster.home}")
    cluster.remove()


@pytest.mark.parametrize("state", ["idle", "sending", "sending over a Unix socket"])
def test_a_frozen_server_holds_up_a_migration_only_briefly(site, state, request):
    """Its pass waits at a gate, and is frozen there. What follows fits the sockets' buffers, or does not."""

    def waits_at_the_gate():
        assert gate.execute("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted").rowcount

    def has_caught_up():
        assert "ring" in site.get("/birds/3000", key).json()

    source = site.source = request.getfixturevalue("over_unix_socket") if "Unix" in state else site.source
    # Rows that grow at the gate make one fetch as large as it can be.
    length = {"idle": "1", "sending": "CASE WHEN n > 300 THEN 8000 ELSE 1 END"}.get(state, "1000")
    source.execute(
        "CREATE FUNCTION pass_gate(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql SET lock_timeout = 0 AS"
        " 'BEGIN IF $1 = 300 THEN PERFORM pg_advisory_xact_lock_shared(7); END IF; RETURN false; END'",
        "CREATE TABLE birds (id int PRIMARY KEY, name text)",
    )
    key = site.configure("[tables.birds]\ndeleted_when = 'pass_gate(id)'\nwatermark = {}").start().key("--type", "raw")
    with closing(source.connect()) as gate:
        gate.execute("SELECT pg_advisory_lock(7)")
        gate.execute(f"INSERT INTO birds SELECT n, repeat('x', {length}) FROM generate_series(1, 3000) AS n")
        eventually(waits_at_the_gate)
        os.killpg(site.server.pid, signal.SIGSTOP)

    source.execute("SET lock_timeout = '8s'", "ALTER TABLE birds ADD COLUMN ring int")
    os.killpg(site.server.pid, signal.SIGCONT)
    eventually(has_caught_up)


def test_a_snapshot_outlasts_slow_work_between_its_statements(source, birds):
    site, [(spec, bookmark)] = birds.sequencer.site, birds.watched()
    with closing(site.source.snapshot(site.store.id)) as snapshot, closing(snapshot.table(spec, bookmark)) as table:
        source.execute("DELETE FROM birds")
        time.sleep(4)

        assert sum(len(batch.bodies) for batch in table.all_rows()) == 3
