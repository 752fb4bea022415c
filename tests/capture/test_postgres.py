"""The ways in which a PostgreSQL source can mislead a reader."""

import threading
import uuid
from contextlib import closing

import pytest

from gapless.errors import GaplessError, TryAgainError
from support.database import Database
from support.rig import ids, only
from support.site import eventually

pytestmark = only("postgres")

PARTITIONED = (
    "CREATE TABLE birds (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);"
    "CREATE TABLE low PARTITION OF birds FOR VALUES FROM (0) TO (10);"
    "CREATE TABLE high PARTITION OF birds FOR VALUES FROM (10) TO (20);"
    "INSERT INTO birds VALUES (1, 'wren'), (11, 'rook')"
)


@pytest.fixture
def role(source, as_superuser):
    """Makes a role, and returns the source as that role sees it."""

    def make(*grants, name=None):
        name = name or f"r{uuid.uuid4().hex[:12]}"
        as_superuser(f"DROP ROLE IF EXISTS {name}; CREATE ROLE {name} LOGIN")
        for grant in grants:
            as_superuser(f"GRANT {grant.format(database=source.url.rpartition('/')[2])} TO {name}")
        return Database(source.url.replace("//app@", f"//{name}@"))

    return make


def test_a_table_that_is_truncated_and_refilled_never_looks_empty(source, birds):
    def commit_once_the_pass_waits():
        while not done.is_set() and not db.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount:
            pass
        db.execute("COMMIT")

    done = threading.Event()
    with closing(source.connect()) as db:
        db.execute("BEGIN; TRUNCATE birds; INSERT INTO birds VALUES (1, 'wren'), (2, 'rook'), (3, 'kite')")
        with pytest.raises(TryAgainError, match="lock"):
            birds.sync()
        committer = threading.Thread(target=commit_once_the_pass_waits)
        committer.start()
        try:
            birds.sequencer.rescan("birds")
        finally:
            done.set()
            committer.join()

    assert not birds.sync()


def test_forced_row_security_is_reported_and_is_no_mass_deletion(source, birds):
    source.execute("ALTER TABLE birds ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")

    with pytest.raises(GaplessError, match=r"row-level security.*BYPASSRLS"):
        birds.sync()
    assert not birds.fetch()


@pytest.mark.parametrize(
    ("type_", "key"),
    [
        ("date", "2026-04-03"),
        ("timestamptz", "2026-04-03 10:00:00.000001+00"),
        ("interval", "-1 day -2 hours"),
        ("float8", "0.30000000000000004"),
        ("bytea", r"\x00225c"),
        ("char(4)", "ab"),
        ("int[]", "{1,NULL}"),
    ],
)
def test_a_writers_settings_do_not_change_how_its_key_is_queued(source, rig, type_, key):
    source.execute(f"CREATE TABLE birds (id {type_} PRIMARY KEY)", f"INSERT INTO birds VALUES ('{key}')")
    rig.follow()
    source.execute(
        "SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kolkata'; SET IntervalStyle = 'sql_standard';"
        "SET extra_float_digits = -3; SET bytea_output = 'escape'; SET standard_conforming_strings = off",
        "DELETE FROM birds",
    )
    changes = rig.sync()

    assert (len(changes.deleted), changes.rescanned) == (1, False)


def test_writers_need_no_rights_on_our_schema_and_cannot_bypass_it(birds, role, as_superuser):
    role("INSERT ON birds").execute("SET search_path = ''", "INSERT INTO public.birds VALUES (4, 'swift')")
    as_superuser("SET session_replication_role = replica; INSERT INTO birds VALUES (5, 'tern')")
    changes = birds.sync()

    assert (ids(changes.put), changes.rescanned) == ([4, 5], False)


def test_writes_straight_to_a_partition_and_moves_between_them_arrive(source, rig):
    source.execute(PARTITIONED)
    rig.follow()
    source.execute("INSERT INTO high VALUES (12, 'kite')", "UPDATE birds SET id = 13 WHERE id = 1")
    changes = rig.sync()

    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == ([12, 13], [1], False)


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE high",
        "DROP TABLE high",
        "ALTER TABLE birds DETACH PARTITION high",
        "CREATE TABLE top AS TABLE high; ALTER TABLE top ALTER id SET NOT NULL; UPDATE top SET id = 21;"
        " ALTER TABLE birds ATTACH PARTITION top DEFAULT",
        "ALTER TABLE birds DETACH PARTITION high; UPDATE high SET name = 'raven';"
        " ALTER TABLE birds ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
    ],
)
def test_changes_to_partitions_arrive(source, rig, change):
    source.execute(PARTITIONED)
    rig.follow()
    source.execute(change)

    assert rig.sync()
    assert rig.rows() == source.query("SELECT * FROM birds ORDER BY id")


def test_a_table_that_inherits_later_is_watched_too(source, birds):
    source.execute("CREATE TABLE owls () INHERITS (birds)", "INSERT INTO owls VALUES (4, 'barn')")
    assert ids(birds.sync().put) == [4]

    source.execute("DELETE FROM owls")
    assert ids(birds.sync().deleted) == [4]


def test_the_application_can_add_partitions_when_gapless_has_a_role_of_its_own(source, rig, role):
    source.execute(PARTITIONED)
    rig.site.source = role("app", "CREATE ON DATABASE {database}")
    rig.follow()
    source.execute("CREATE TABLE top PARTITION OF birds DEFAULT", "INSERT INTO birds VALUES (21, 'kite')")

    assert ids(rig.sync().put) == [21]


def test_a_role_named_like_our_schema_still_finds_the_applications_tables(source, rig, role):
    source.execute("CREATE TABLE store AS SELECT 1 AS mine")
    rig.site.source = role("app", name="gapless")  # so "$user" puts our schema first in its search_path
    rig.follow("[tables.store]")

    assert rig.rows("store") == [(1,)]


def test_a_role_that_may_only_read_is_told_to_poll_and_can(source, rig, role):
    source.execute("CREATE TABLE birds AS SELECT 1 AS id")
    rig.site.source = role("SELECT ON birds")

    rig.start("[tables.birds]")
    with pytest.raises(GaplessError, match=r"gapless install.*poll"):
        rig.sync()
    assert rig.follow('[tables.birds]\npoll = "1m"').rows() == [(1,)]


def test_a_role_that_cannot_create_our_schema_is_told_so_and_can_be_given_one(source, rig, as_superuser):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    as_superuser(f"REVOKE CREATE ON DATABASE {source.url.rpartition('/')[2]} FROM app")
    with pytest.raises(GaplessError, match="CREATE on the database"):
        rig.start().sync()

    as_superuser("CREATE SCHEMA gapless AUTHORIZATION app")
    rig.follow().sequencer.site.source.uninstall()
    assert source.query("SELECT nspname FROM pg_namespace WHERE nspname = 'gapless'") == [("gapless",)]


def test_the_queue_can_be_emptied_under_a_publication_of_all_tables(source, birds, as_superuser):
    as_superuser("CREATE PUBLICATION everything FOR ALL TABLES")
    source.execute("DELETE FROM birds WHERE id = 1")

    assert ids(birds.sync().deleted) == [1]
    assert birds.sequencer.site.source.backlog(birds.state().spec, "") == 0


def test_all_works_through_a_transaction_pooler_and_leaves_nothing_in_its_sessions(source, rig, cluster, pooler):
    source.execute("CREATE TABLE birds (id int PRIMARY KEY)")
    pooled = rig.site.source = Database(pooler(cluster).url(source.url))
    rig.follow()
    for n in range(5):
        source.execute(f"INSERT INTO birds VALUES ({n})")
        changes = rig.sync()
        assert (ids(changes.put), changes.rescanned) == ([n], False)

    for _ in range(5):
        assert (
            pooled.query(
                "SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^(application|transaction)_'"
            )
            == []
        )
    here = "(SELECT oid FROM pg_database WHERE datname = current_database())"
    assert source.query(f"SELECT FROM pg_locks WHERE locktype = 'advisory' AND database = {here}") == []
    assert source.query("SELECT FROM pg_proc WHERE pronamespace = 'gapless'::regnamespace AND prosrc ~* 'notify'") == []


@pytest.mark.parametrize("column", ["mood", "mood[]", "strict_mood"])
def test_a_renamed_enum_label_arrives(source, rig, column):
    source.execute(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN strict_mood AS mood NOT NULL",
        f"CREATE TABLE birds (id int PRIMARY KEY, mood {column})",
        "INSERT INTO birds VALUES (1, '{calm}')" if column == "mood[]" else "INSERT INTO birds VALUES (1, 'calm')",
    )
    rig.follow()
    source.execute("ALTER TYPE mood RENAME VALUE 'calm' TO 'serene'")

    assert ids(rig.sync().put) == [1]
    assert b"serene" in rig.listing()


def test_renaming_the_type_of_the_key_does_not_stop_the_queue(source, rig):
    source.execute("CREATE DOMAIN ring AS int", "CREATE TABLE birds (id ring PRIMARY KEY)")
    rig.follow()
    source.execute("ALTER DOMAIN ring RENAME TO band", "INSERT INTO birds VALUES (1)")

    assert ids(rig.sync().put) == [1]


def test_a_queued_key_that_no_longer_fits_its_type_brings_a_rescan(source, rig):
    source.execute("CREATE DOMAIN ring AS int; CREATE TABLE birds (id ring PRIMARY KEY); INSERT INTO birds VALUES (-1)")
    rig.follow()
    source.execute("UPDATE birds SET id = 1", "ALTER DOMAIN ring ADD CHECK (VALUE > 0)")
    rig.sequencer.start()

    def converged():
        assert rig.rows() == [(1,)]

    eventually(converged)
