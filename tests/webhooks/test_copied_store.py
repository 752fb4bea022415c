"""A PostgreSQL store goes wherever its database does: into dumps, copies and publications."""

from contextlib import closing

import pytest

import gapless
from gapless.store import open_store
from support.site import Site

SETTINGS = "[webhooks]\nallow_private = true\n[tables.bills.watermark]"


@pytest.fixture
def production(make_database, tmp_path, receiver):
    database = make_database("postgres")
    database.execute("CREATE TABLE bills (id integer PRIMARY KEY)")
    with closing(Site(tmp_path, database, database.url)) as site:
        keys = gapless.Keys(site.configure(SETTINGS).config)
        keys.create("acme", scopes=["bills:read"])
        keys.set_webhook("acme", f"{receiver.url}/acme")
        site.start().kill()
        yield site


def restore(cluster, site, into):
    name = f"{site.port}.dump"
    cluster.run("pg_dump", "-Fc", "-f", name, site.source.url)
    cluster.run("pg_restore", "--clean", "--if-exists", "-d", into.url, name)
    site.source, site.store = into, into.url
    return site.configure(SETTINGS)


@pytest.mark.parametrize("noted", [True, False], ids=["of today", "with no note of its home"])
def test_staging_needs_take_over_and_calls_no_webhook_from_before(production, cluster, make_database, receiver, noted):
    if not noted:
        production.source.execute("DELETE FROM gapless_store.notes")
    staging = restore(cluster, production, make_database("postgres"))
    assert "--take-over" in staging.run("serve", "--port", staging.port, code=2).stderr
    receiver.received.clear()

    staging.start("--take-over").kill()
    keys = gapless.Keys(staging.start().config)
    keys.create("tester", scopes=["bills:read"])
    keys.set_webhook("tester", f"{receiver.url}/tester")
    for id_ in (1, 2):
        staging.source.execute(f"INSERT INTO bills VALUES ({id_})")
        receiver.wait_for("/tester", id_)
    assert receiver.calls("/acme") == []
    assert "is paused. The store was copied" in staging.run("status", code=None).stdout

    assert staging.run("key", "resume-webhooks").stdout == "Webhooks resumed: 1\n"
    receiver.wait_for("/acme")


def test_a_dump_that_is_restored_in_place_needs_no_flag(production, cluster, receiver):
    restore(cluster, production, production.source).start().source.execute("INSERT INTO bills VALUES (1)")
    receiver.wait_for("/acme")


@pytest.mark.parametrize("covering", ["ALL TABLES", "TABLE gapless_store.keys"])
def test_a_store_that_a_publication_covers_is_refused(make_database, cluster, covering):
    database = make_database("postgres")
    open_store(database.url).close()
    database.execute("CREATE TABLE bills (id integer PRIMARY KEY)", "CREATE PUBLICATION harmless FOR TABLE bills")
    open_store(database.url).close()
    cluster.admin(f"CREATE PUBLICATION reports FOR {covering}", database.url.rpartition("/")[2])
    with pytest.raises(gapless.ConfigError, match="'reports' covers the store's tables"):
        open_store(database.url)
