"""A store that comes back from a backup refuses what was issued since, and a restart refuses nothing."""

import shutil
import subprocess
from contextlib import closing
from email.utils import parsedate_to_datetime
from pathlib import Path

import pytest

from gapless.sequencer import Sequencer
from gapless.site import Site
from support.database import Database
from support.post_office import (
    ALL_STYLES,
    GRANTS,
    MAIL,
    MEMBERS,
    PlainWatermarkFollower,
    SyncFollower,
    TablesFollower,
    WatermarkFollower,
    join,
    post_office,
)
from support.site import GAPLESS, eventually

WATCHED = MEMBERS + MAIL
POLLED = WATCHED.replace('owner_column = "box"', 'owner_column = "box"\npoll = "1s"')


class Backup:
    """Of a stopped store. It comes back as a disk snapshot would, so nothing in the store shows the restore."""

    def __init__(self, api):
        api.close()
        self.api, self.location = api, api.config.store
        if api.store_location == "store":
            self.store = None
            shutil.copytree(self.location, f"{self.location}.bak")
            return
        self.store = Database(self.location)
        self.tables = [
            n for (n,) in self.store.query("SELECT tablename FROM pg_tables WHERE schemaname = 'gapless_store'")
        ]
        copies = (f"CREATE TABLE backup.{name} AS TABLE gapless_store.{name}" for name in self.tables)
        self.store.execute("CREATE SCHEMA backup", *copies)

    def restore(self, files="*.db"):
        self.api.close()
        if self.store:
            self.store.execute(f"TRUNCATE {', '.join(f'gapless_store.{name}' for name in self.tables)}")
            for name in self.tables:
                self.store.execute(f"INSERT INTO gapless_store.{name} OVERRIDING SYSTEM VALUE TABLE backup.{name}")
            return
        folder = Path(self.location)
        for path in folder.glob(f"{files}*"):
            path.unlink()
        for path in Path(f"{folder}.bak").glob(f"{files}*"):
            shutil.copy(path, folder)


def restart(api, settings):
    api.close()
    api.travel(seconds=10)
    api.serve(settings)


def shows(api, key, *ids):
    def check():
        assert [row["id"] for row in api.read("/mail", key)["data"]] == list(ids)

    eventually(check)


def synced(api, key):
    clients = [style(api, key) for style in ALL_STYLES]
    for client in clients:
        client.sync()
    return clients


def list_date(api, key):
    return parsedate_to_datetime(api.get("/v1/me/mail/items", key).headers["Date"]).isoformat()


def shape(api, key, before=None):
    if not before:
        return api.get("/_gapless/shape", key, table="mail", offset="-1")
    place = {name: before.headers[f"electric-{name}"] for name in ("offset", "handle")}
    return api.get("/_gapless/shape", key, table="mail", **place)


def sync(api, key, checkpoint, **more):
    body = {"tables": {"mail": {"checkpoint": checkpoint}}, **more}
    return api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": key})


@pytest.mark.parametrize(
    ("engine", "settings"),
    [("sqlite", WATCHED), ("sqlite", POLLED), ("postgres", WATCHED), ("postgres", POLLED), ("mariadb", POLLED)],
    ids=["sqlite", "sqlite polled", "postgres", "postgres polled", "mariadb polled"],
)
def test_all_that_a_lost_store_issued_has_expired(make_api, engine, settings):
    api = make_api(engine)
    member = post_office(api, settings)
    owner = api.key(owners={"box": "1"}, **GRANTS)
    backup = Backup(api)

    api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1), (12, 1)", join(2))
    restart(api, settings)
    shows(api, member, 10, 11, 12, 20, 21, 22)
    held = {key: (synced(api, key), list_date(api, key), shape(api, key)) for key in (member, owner)}
    runs = [style(api, owner) for style in (WatermarkFollower, SyncFollower, TablesFollower)]
    assert all(run.step() for run in runs)

    backup.restore()
    api.source.execute("DELETE FROM mail WHERE id IN (11, 12)", "DELETE FROM shares WHERE id = 3")
    restart(api, settings)
    shows(api, member, 10)
    for key, ((exact, position, syncing, plain, tables), date, shaped) in held.items():
        refusals = [api.get("/mail", key, **client.checkpoint) for client in (exact, plain)]
        refusals += [api.get("/v1/me/mail/changes", key, since=since) for since in (position.checkpoint, date)]
        assert ["sync_window_expired" in refusal.text for refusal in refusals] == [True] * 4
        for checkpoint in (syncing.checkpoint, position.checkpoint, exact.checkpoint["checkpoint"]):
            assert sync(api, key, checkpoint).json()["reset"] == ["mail"]
        assert shape(api, key, shaped).status_code == 409
        assert (tables.sync(), list(tables.rows), tables.sync()) == ([10], [10], [])

    watermark, syncing, tables = (run.cursor for run in runs)
    assert "sync_window_expired" in api.get("/mail", owner, updated_after=0, starting_after=watermark).text
    assert sync(api, owner, None, cursor=syncing).status_code == 404
    assert api.get("/v1/post/mail", owner, cursor=tables).status_code == 409


@pytest.mark.parametrize("settings", [WATCHED, POLLED], ids=["watched", "polled"])
def test_restarts_expire_nothing_that_was_issued(api, settings):
    member = post_office(api, settings)
    keys = member, api.key(owners={"box": "1"}, **GRANTS)
    held = []
    for _ in range(3):
        held += [(key, synced(api, key), list_date(api, key), shape(api, key)) for key in keys]
        restart(api, settings)

    for key, (exact, position, syncing, plain, tables), date, shaped in held:
        assert [client.sync() for client in (exact, position, syncing, tables)] == [[]] * 4
        assert set(plain.sync()) <= {10}
        api.read("/v1/me/mail/changes", key, since=date)
        assert shape(api, key, shaped).status_code == 200


@pytest.mark.parametrize("style", ALL_STYLES)
def test_a_joining_from_just_before_a_restart_arrives_once(sqlite_api, style):
    api = sqlite_api
    settings = WATCHED + '[tables.shares]\nowner_column = "box"\nwatermark = {}'
    client = style(api, post_office(api, settings))
    client.sync()
    api.source.execute(join(3))
    api.read("/shares", client.key)  # the ledger has it, and the horizon of `mail` is still short of it
    restart(api, settings)
    assert 30 in client.sync()
    assert client.sync() == [] or style is PlainWatermarkFollower


def test_a_member_goes_on_in_a_table_that_a_restart_added(sqlite_api):
    api = sqlite_api
    key = post_office(api, MEMBERS + '[tables.shares]\nowner_column = "box"')
    restart(api, MEMBERS + '[tables.shares]\nowner_column = "box"' + MAIL)
    client = SyncFollower(api, key)
    assert (client.sync(), client.sync()) == ([10], [])


def test_a_checkpoint_from_before_the_backup_goes_on_and_a_command_hides_no_restore(sqlite_api):
    api = sqlite_api
    key = post_office(api)
    early, late = WatermarkFollower(api, key), WatermarkFollower(api, key)
    early.sync()
    backup = Backup(api)
    api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1), (12, 1)")
    restart(api, WATCHED)
    late.sync()

    backup.restore()
    api.source.execute("DELETE FROM mail WHERE id = 11")
    api.travel(seconds=10)
    with closing(Sequencer(Site(api.config, clock=api.now), serving=False)) as command:
        command.rescan("mail")
    restart(api, WATCHED)

    assert early.sync() == [12]
    assert "sync_window_expired" in api.get("/mail", key, **late.checkpoint).text


@pytest.mark.parametrize("others", [[], ["catalog.db"]], ids=["alone", "with the catalog"])
def test_files_of_different_ages_leave_no_membership_behind(sqlite_api, others):
    api = sqlite_api
    key = post_office(api)
    backup = Backup(api)
    api.source.execute(join(2))
    restart(api, WATCHED)
    shows(api, key, 10, 20, 21, 22)

    for files in ("table-*shares*.db", *others):
        backup.restore(files)
    api.source.execute("DELETE FROM shares WHERE id = 3")
    restart(api, WATCHED)

    assert [row["id"] for row in api.read("/mail", key)["data"]] == [10]


def test_a_member_of_nothing_gets_a_good_checkpoint_after_the_ledger_is_lost(sqlite_api):
    api = sqlite_api
    key = post_office(api)
    api.source.execute("DELETE FROM shares")
    shows(api, key)
    api.close()
    for path in Path(api.config.store).glob("table-*members_of_box*"):
        path.unlink()
    restart(api, WATCHED)

    checkpoint = sync(api, key, None).json()["checkpoints"]["mail"]
    assert sync(api, key, checkpoint).json()["reset"] == []


@pytest.mark.parametrize("command", ["load", "grant"])
def test_a_command_before_the_first_start_hides_no_restore_from_the_tables_style(sqlite_api, command):
    api, settings = sqlite_api, WATCHED + '[tables.rates]\ncategory = "money"\nshared = true\n'
    api.travel(seconds=-30)
    api.source.execute("CREATE TABLE rates (id integer PRIMARY KEY)")
    post_office(api, settings)
    key, _ = (api.key(name, owners={"box": "1"}, **GRANTS) for name in ("acme", "other"))
    backup = Backup(api)
    api.source.execute("INSERT INTO mail (id, box) VALUES (11, 1)")
    restart(api, settings)
    shows(api, key, 10, 11)
    (client := TablesFollower(api, key)).sync()

    backup.restore()
    api.source.execute("DELETE FROM mail WHERE id = 11")
    api.travel(seconds=20)  # up to the system's clock, which commands go by
    if command == "load":
        (file := api.file.with_name("rates.csv")).write_text("id\n1\n")
        subprocess.run([*GAPLESS, "load", file, "rates", "--config", api.file], check=True)
    else:
        api.update_key("other", categories=["post", "money"])
    restart(api, settings)
    shows(api, key, 10)

    client.sync()
    assert list(client.rows) == [10]
