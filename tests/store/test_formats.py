"""A store carries the number of its format, upgrades itself, and is left alone by an older Gapless."""

from pathlib import Path

import pytest

from gapless.errors import ConfigError, GaplessError
from gapless.store.postgres import migrations
from support.database import Database
from support.versions import fill, stored, version

on_postgres = pytest.mark.parametrize("location", ["postgres"], indirect=True)


def test_newer_format_is_refused(store, location, opened):
    store.close()
    if store.local:
        Database(Path(location, "catalog.db")).execute("PRAGMA user_version = 99")
    else:
        Database(location).execute("UPDATE gapless_store.store SET format = 99")

    with pytest.raises(ConfigError, match=r"has format 99, and this Gapless reads up to \d+\. Upgrade Gapless\."):
        opened(location)


@on_postgres
def test_upgrade_keeps_what_is_stored_and_stops_the_older_servers(store, location, opened, monkeypatch):
    fill(store, [version(1)])
    present = migrations.scripts()

    with monkeypatch.context() as release:
        release.setattr(migrations, "scripts", lambda: [*present, "CREATE TABLE gapless_store.later ()"])
        newer, again = opened(location), opened(location)
        assert (newer.id, newer.secret, stored(again)) == (store.id, store.secret, [1])

    assert Database(location).query("SELECT count(*) FROM gapless_store.later") == [(0,)]
    for use in (lambda: stored(store), lambda: fill(store, [version(2)]), store.keys.all):
        with pytest.raises(ConfigError, match="Upgrade Gapless"):
            use()


@on_postgres
def test_upgrade_that_fails_changes_nothing(store, location, opened, monkeypatch):
    broken = [*migrations.scripts(), "DROP TABLE gapless_store.keys CASCADE", "SELECT 1 / 0"]

    with monkeypatch.context() as release, pytest.raises(GaplessError, match="division by zero"):
        release.setattr(migrations, "scripts", lambda: broken)
        opened(location)

    assert store.keys.all() == []


@on_postgres
def test_store_that_was_replaced_is_not_taken_for_the_old_one(store, location, opened):
    Database(location).execute("DROP SCHEMA gapless_store CASCADE")
    assert opened(location).id != store.id

    with pytest.raises(GaplessError, match=r"has been replaced by another\. Restart Gapless\."):
        fill(store, [version(1)])


def test_role_needs_either_the_schema_or_the_right_to_make_it(cluster, opened):
    name = cluster.create_database().rpartition("/")[2]
    cluster.admin(f"ALTER DATABASE {name} OWNER TO postgres")

    with pytest.raises(ConfigError, match="must own the schema gapless_store, or have CREATE on the database"):
        opened(cluster.url(name))

    cluster.admin("CREATE SCHEMA gapless_store AUTHORIZATION app", name)
    fill(store := opened(cluster.url(name)), [version(1)])
    assert stored(store) == [1]
