"""What the log needs, as the commands see to it; and the log behind a whole server."""

import time
from contextlib import closing

import psycopg
import pytest

from gapless.commands import install
from gapless.commands.check import check
from gapless.config import read_config
from gapless.db.pool import Pool
from gapless.db.postgres import connect, is_idle
from gapless.errors import ConfigError, GaplessError
from gapless.source import open_source
from gapless.source.postgres.log import stream
from gapless.status.collecting import collect
from gapless.status.terminal import table_rows
from support.database import Database
from support.hosted import Api
from support.log import BIRDS, LOG, Logged
from support.rig import ids, only
from support.site import eventually
from support.sync_client import SyncClient

pytestmark = only("postgres")


@pytest.fixture
def logged(rig, source, cluster):
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, name text, secret text); CREATE TABLE loose (n integer)",
        "CREATE TABLE nests (id integer PRIMARY KEY); INSERT INTO birds VALUES (1, 'wren'), (2, 'rook')",
    )
    return Logged(rig, source, cluster)


def configured(site, settings=BIRDS):
    return read_config(site.configure(LOG + settings).config)


def checked(site, settings=BIRDS):
    config = configured(site, settings)
    with closing(open_source(config.source)) as source:
        found = check(config, source)
    return "\n".join(found.misfits), "\n".join(found.warnings)


def test_the_log_is_only_for_postgresql_and_not_beside_a_top_level_poll(sqlite_site, site):
    with pytest.raises(ConfigError, match="only for a PostgreSQL source"):
        configured(sqlite_site)
    with pytest.raises(ConfigError, match="both"):
        configured(site, 'poll = "2s"\n' + BIRDS)


def test_check_names_all_that_is_missing_with_the_statement_that_mends_it(source, logged, site, role):
    misfits, warnings = checked(site, BIRDS + "[tables.loose]")
    assert not misfits and '"loose" has no primary key' in warnings
    source.execute(warnings.rpartition("owner: ")[2])
    assert checked(site) == ("", "")

    site.source = reader = role("SELECT ON birds")
    slots = "SELECT pg_create_physical_replication_slot('s' || n, temporary => true) FROM generate_series(1, 10) AS n"
    with closing(source.connect()) as hog, logged.setting("synchronous_standby_names", "ANY 1 (a, *)"):
        eventually(lambda: _assert_no_slots(source))
        hog.execute(slots)
        misfits, _ = checked(site)
        with pytest.raises(ConfigError, match="may not read the log"):
            logged.rig.start(LOG + BIRDS)
    [(name,)] = reader.query("SELECT current_user")
    assert f'`ALTER ROLE "{name}" REPLICATION`' in misfits
    assert "10 of 10 in use" in misfits and "`ALTER SYSTEM SET max_replication_slots = 14`" in misfits
    assert "would take Gapless for a standby" in misfits


def test_a_source_that_nobody_writes_to_keeps_speaking(source, logged, monkeypatch):
    """Or its stream would be taken for lost."""
    monkeypatch.setattr(stream, "_ACKNOWLEDGE_EVERY", 0.02)
    logged.follow()
    with (
        closing(Pool(lambda: connect(source.url), is_idle, 1)) as pool,
        closing(stream.Stream(source.url, pool)) as feed,
    ):
        heard, deadline = set(), time.monotonic() + 30
        while len(heard) < 12 and time.monotonic() < deadline:
            feed.read(0.02)
            heard.add(feed._heard_at)
    assert len(heard) == 12


def test_check_tries_the_connection_that_would_read_the_log(source, logged, site, cluster, pooler):
    site.source = pooled = Database(pooler(cluster).url(source.url))
    try:
        connect(pooled.url, replication="database").close()
    except GaplessError:  # before version 1.23
        assert "needs a replication connection" in checked(site)[0]
    else:
        assert not checked(site)[0]


def test_check_and_status_say_that_a_table_served_under_another_key_is_scanned(source, logged, site):
    settings = '[tables.birds]\npk = ["name"]\n' + BIRDS
    assert "`pk`" in checked(site, settings)[1]
    logged.follow(settings + "[tables.nests]", from_the_log=["nests"]).rig.sync()
    source.execute("DELETE FROM birds WHERE id = 1")
    assert len(logged.sync(scan=True).deleted) == 1
    assert logged.method().name == "scan" and "`pk`" in logged.method().why


def _assert_no_slots(source):
    assert not source.query("SELECT FROM pg_replication_slots")


def test_a_standby_and_a_plain_wal_level_are_refused(pair, rig):
    primary = Database(pair.url)
    primary.execute("CREATE TABLE birds (id integer PRIMARY KEY)")
    pair.fall_behind()
    rig.site.source = Database(pair.standby.url(pair.name))
    assert "standby" in checked(rig.site)[0]
    with pytest.raises(ConfigError, match="standby"):
        rig.start(LOG + BIRDS)

    rig.site.source = primary
    assert "`ALTER SYSTEM SET wal_level = logical`" in checked(rig.site)[0]
    with pytest.raises(ConfigError, match="wal_level = logical"):
        rig.start(LOG + BIRDS)
    assert not rig.site.source.query("SELECT FROM pg_publication")


def test_the_script_lets_a_role_that_owns_nothing_serve_from_the_log(source, logged, site, role):
    feeds, settings, notices = role(), '[tables.birds]\nhidden = ["secret"]\n[tables.loose]\n' + BIRDS, []
    [(name,)] = feeds.query("SELECT current_user")
    source.execute("CREATE PUBLICATION gapless FOR TABLE nests")
    script = install.install_script(configured(site, settings), name)
    with closing(source.connect()) as owner:
        owner.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        owner.execute(script)
    assert f'ALTER ROLE "{name}" REPLICATION' in notices[0]
    logged.admin(script)
    assert logged.published() == ["birds"]

    site.source = feeds
    logged.follow(settings, from_the_log=["birds"])
    source.execute("UPDATE birds SET name = 'jay', secret = 'hush' WHERE id = 1")
    assert logged.sync().put == [{"id": 1, "name": "jay"}]

    source.execute("ALTER PUBLICATION gapless DROP TABLE birds", "DELETE FROM birds WHERE id = 2")
    assert ids(logged.sync(scan=True).deleted) == [2], "it may not mend that, and need not"
    assert "not in the publication" in logged.method().why
    with pytest.raises(GaplessError, match="as the owner"):
        install.install(configured(site, settings), None, print)


def test_only_served_tables_stay_published_and_uninstall_leaves_nothing(source, logged, site):
    install.install(configured(site, BIRDS + "[tables.nests]"), None, print)
    assert logged.published() == ["birds", "nests"]
    install.install(configured(site), None, print)
    assert logged.published() == ["birds"]
    install.uninstall(configured(site))
    assert not source.query("SELECT FROM pg_publication")


def test_moving_between_triggers_and_the_log_sends_no_row_again(source, logged):
    for n, setting in enumerate(["", LOG, ""]):
        source.execute(f"UPDATE birds SET name = '{n}' WHERE id = 1")
        changes = logged.rig.start(setting + BIRDS).sync()
        assert not changes.expired and ids(changes.put) == ([1] if n else [1, 2])
        assert bool(source.query("SELECT FROM pg_trigger WHERE NOT tgisinternal")) == (not setting)
        assert bool(source.query("SELECT FROM pg_publication")) == bool(setting)


def test_a_server_on_the_log_syncs_patches_wakes_members_and_reports_how_it_follows(
    source, logged, tmp_path, make_database, threads
):
    source.execute(
        "CREATE TABLE keepers (login text, flock integer, PRIMARY KEY (login, flock))",
        "ALTER TABLE birds ADD flock integer; UPDATE birds SET flock = id; INSERT INTO keepers VALUES ('ann', 1)",
    )
    settings = f"""{LOG}
        [[members]]
        table = "keepers"
        owner_column = "flock"
        member_column = "login"
        [tables.birds]
        owner_column = "flock"
        watermark.writable = ["name"]
    """
    with closing(Api(tmp_path, source, make_database("postgres").url)) as api:
        raw, ann = (
            api.serve(settings).key(raw=True),
            api.key(owners={"login": "ann"}, scopes=["birds:read", "birds:write"]),
        )
        client = SyncClient(api, ann, birds={})
        client.sync()

        def is_all_from_the_log():
            assert {table.capture for table in collect(api.site).tables} == {"log"}

        eventually(is_all_from_the_log)
        with logged.expecting(scan=False):
            assert api.http.patch("/birds/1", json={"name": "jay"}, headers={"X-API-Key": ann}).status_code == 200
            client.sync()
            waiting = threads.submit(client.sync, wait=50)
            eventually(lambda: _assert_quiet(api.sequencer.scheduler))
            source.execute("INSERT INTO keepers VALUES ('ann', 2)")
            waiting.result()
        assert {id_: row["name"] for id_, row in client.rows["birds"].items()} == {1: "jay", 2: "rook"}

        report = collect(api.serve(settings + "[tables.loose]").site)
        assert '"loose" has no primary key' in "".join(report.warnings)
        assert table_rows(report)[1][4].startswith("scan")
        metrics = api.get("/_gapless/metrics", raw).text
        assert 'gapless_table_capture{by="scan",table="loose"} 1' in metrics
        assert 'gapless_table_log_behind_bytes{table="birds"}' in metrics


def _assert_quiet(scheduler):
    assert scheduler.listeners and scheduler.is_quiet


def test_an_idle_server_lets_its_slot_go_and_wakes_fresh_in_every_shape(source, logged, tmp_path):
    settings = f'{LOG}idle_after = "1s"\n{BIRDS}[tables.fowl]\nfrom = "birds"\nwatermark = {{}}'
    with closing(Api(tmp_path, source, "store")) as api:
        client = SyncClient(api, api.serve(settings).key(raw=True), birds={}, fowl={})
        client.sync()
        eventually(lambda: _assert_no_slots(source))
        source.execute("DELETE FROM birds WHERE id = 1")

        assert client.sync()[-1]["stale"] == []
        assert client.ids("birds") == client.ids("fowl") == [2]
        assert logged.published() == ["birds"]


def test_a_running_server_mends_the_publication_and_takes_out_a_table_that_it_would_harm(source, logged, tmp_path):
    def publishes(*tables):
        assert logged.published() == [*tables]

    with closing(Api(tmp_path, source, "store")) as api:
        SyncClient(api, api.serve(LOG + BIRDS + "[tables.nests.watermark]").key(raw=True), birds={}, nests={}).sync()
        source.execute("ALTER PUBLICATION gapless DROP TABLE nests")
        eventually(lambda: publishes("birds", "nests"), 20)
        source.execute("ALTER TABLE birds DROP CONSTRAINT birds_pkey")  # so that it cannot even be served
        eventually(lambda: publishes("nests"), 20)
        source.execute("DELETE FROM birds")


def test_a_server_that_may_not_take_a_table_out_says_that_its_updates_fail(source, logged, site, role, caplog):
    feeds, settings = role(), BIRDS + "[tables.nests]"
    logged.admin(install.install_script(configured(site, settings), feeds.query("SELECT current_user")[0][0]))
    site.source = feeds
    logged.follow(settings)
    source.execute("ALTER TABLE birds DROP CONSTRAINT birds_pkey")
    with pytest.raises(ConfigError, match="key"):
        logged.rig.sync()
    for said in (caplog.text, checked(site, settings)[0]):
        assert "may fail until you run `ALTER PUBLICATION gapless DROP TABLE" in said


def test_where_a_role_stands_for_the_attribute_as_on_rds_that_is_asked_for_and_granted(logged, site, role):
    site.source = role("SELECT ON birds")
    [(name,)] = site.source.query("SELECT current_user")
    logged.admin("CREATE ROLE rds_replication")
    try:
        assert f'`GRANT rds_replication TO "{name}"`' in checked(site)[0]
        logged.admin(install.install_script(configured(site), name))
        misfits, _ = checked(site)  # here the role is only a name, which the last trial finds out
        assert misfits.startswith("The log needs a replication connection.") and "may not read" not in misfits
        assert site.source.query("SELECT rolreplication FROM pg_roles WHERE rolname = user") == [(False,)]
    finally:
        logged.admin("DROP ROLE rds_replication")


def test_the_limits_that_the_manual_states_are_real(source, logged, role):
    logged.follow('[tables.birds]\nhidden = ["secret"]\n' + BIRDS)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        source.execute("ALTER TABLE birds SET UNLOGGED")
    with pytest.raises(psycopg.errors.ObjectInUse):
        logged.cluster.admin(f"DROP DATABASE {logged.database} WITH (FORCE)")

    ungranted = role()
    logged.admin(f"ALTER ROLE {ungranted.query('SELECT current_user')[0][0]} REPLICATION")
    with closing(ungranted.connect()) as db:
        db.execute("SELECT pg_create_logical_replication_slot('peek', 'pgoutput', temporary => true)")
        source.execute("UPDATE birds SET secret = 'hush'")
        options = "'proto_version', '1', 'publication_names', 'gapless'"
        sent = db.execute(f"SELECT data FROM pg_logical_slot_get_binary_changes('peek', NULL, NULL, {options})")
        assert any(b"hush" in data for (data,) in sent)
