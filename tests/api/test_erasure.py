import re
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

import gapless
from gapless.commands.erase import erase_from
from support.post_office import EXACT_FEEDS, GRANTS, MAIL, MEMBERS, WatermarkFollower, post_office
from support.site import kill
from support.versions import chunk_texts, chunks

WHOLE = MEMBERS + MAIL.replace("filters", 'tombstones = "row"\nfilters')


def erase(api, table=None, ids=None, owner=None):
    """In the process of the server, which has the same SQLite library."""
    return [(t.name, t.erased, t.live) for t in erase_from(api.config, table, ids, owner, guest=False).tables]


def stored(api):
    """All that the store holds of the table: for SQLite, every byte of every file."""
    return b"".join(chunk_texts(api.config.store)) + raw_bytes(api)


def raw_bytes(api):
    if api.source.engine == "sqlite":
        return b"".join(path.read_bytes() for path in Path(api.config.store).iterdir() if path.suffix != ".db-shm")
    dump = subprocess.run(["pg_dump", api.config.store], capture_output=True, text=True, check=True).stdout
    return bytes.fromhex("".join(re.findall(r"\\x((?:[0-9a-f]{2})+)", dump)))


def test_erasing_an_owner_leaves_its_content_nowhere_and_every_client_still_gets_the_deletions(api):
    post_office(api, WHOLE)
    key, raw = api.key(owners={"user_id": "6"}, **GRANTS), api.key(raw=True)
    api.source.execute(
        "UPDATE mail SET body = 'JANE', folder = 'JANES' WHERE box = 2", "UPDATE mail SET body = 'JOE' WHERE id = 30"
    )
    clients = [style(api, key) for style in EXACT_FEEDS] + [WatermarkFollower(api, raw, folder="JANES")]
    for client in clients:
        client.sync()
    api.source.execute(
        "DELETE FROM mail WHERE id IN (20, 21, 30)", "UPDATE mail SET body = '', folder = '' WHERE id = 22"
    )
    assert b"JANE" in stored(api)

    [(name, erased, live)] = erase(api, owner="box=2")
    assert (name, live) == ("mail", 1) and erased >= 5
    assert b"JANE" not in stored(api) and b"JOE" in stored(api)
    assert "JANE" not in api.get("/mail", raw, updated_after=0).text
    assert [sorted(client.sync()) for client in clients] == [[-21, -20, 22]] * 3 + [[-21, -20]]
    assert erase(api, owner="box=2") == [("mail", 0, 1)]


def test_compressed_content_is_erased_and_its_neighbours_stay(api):
    post_office(api, WHOLE)
    raw = api.key(raw=True)
    rows = ", ".join(f"({n}, {n % 2}, '{'JANE' if n % 2 else 'JOE'}')" for n in range(100, 200))
    for statement in (f"INSERT INTO mail (id, box, body) VALUES {rows}", "DELETE FROM mail WHERE body = 'JANE'"):
        api.source.execute(statement)
        api.read("/mail", raw)
    assert b"".join(chunk_texts(api.config.store)).count(b"JANE") == 100
    old_chunks = [chunk for chunk in chunks(api.config.store) if b"JANE" in zstandard.decompress(chunk)]

    erase(api, owner="box=1")

    assert b"JANE" not in stored(api) and not any(chunk[:100] in raw_bytes(api) for chunk in old_chunks)
    assert api.get("/mail", raw, limit=1000).text.count("JOE") == 50


def test_erasing_keys_takes_their_history_with_every_owner_and_no_other(api):
    post_office(api, WHOLE)
    raw, first_owner = api.key(raw=True), api.key(owners={"box": "2"}, **GRANTS)
    for statement in (
        "UPDATE mail SET body = 'JANE' || id",
        "UPDATE mail SET box = 3 WHERE id = 20",
        "DELETE FROM mail WHERE id IN (20, 21)",
    ):
        api.source.execute(statement)
        api.read("/mail", raw)
    assert erase(api, "mail", ["20", "10", "99"])[0][2] == 1
    assert b"JANE20" not in stored(api) and b"JANE21" in stored(api) and b"JANE10" in stored(api)
    assert {row["id"]: "body" in row for row in api.read("/mail", first_owner, updated_after=0)["data"]} == {
        20: False,
        21: True,
        22: True,
    }
    assert erase(api, "mail")[0][2] == 3 and b"JANE21" not in stored(api)


def test_a_run_that_was_under_way_shows_nothing_that_was_erased(api):
    post_office(api, WHOLE)
    raw = api.key(raw=True)
    api.source.execute("UPDATE mail SET body = 'JANE' WHERE id = 30")
    client, cursor = WatermarkFollower(api, raw), api.read("/v1/post/mail", raw, limit=1)["next_cursor"]
    client.step()
    api.source.execute("UPDATE mail SET body = 'nobody' WHERE id = 30")
    erase(api, "mail")
    assert api.get("/v1/post/mail", raw, cursor=cursor).status_code == 409
    client.sync()
    client.sync()
    assert client.rows[30] == "nobody" and (30, "JANE") not in client.heard


def test_key_only_tombstones_match_every_filter_in_their_order(api):
    post_office(api, WHOLE)
    keys = api.key(raw=True), api.key(owners={"box": "2"}, **GRANTS), api.key(owners={"user_id": "6"}, **GRANTS)
    api.source.execute("DELETE FROM mail WHERE id = 20")
    assert api.read("/mail", keys[0], updated_after=0)["data"][-1]["body"] == "b"

    api.serve(MEMBERS + MAIL.replace("filters", 'tombstones = "key"\nfilters'))
    for statement in ("UPDATE mail SET folder = 'out' WHERE id = 21", "DELETE FROM mail WHERE id = 22"):
        api.source.execute(statement)
        api.read("/mail", keys[0])
    for key in keys:
        client = WatermarkFollower(api, key, limit=1, folder="out")
        client.sync()
        assert client.heard == [(20, None), (21, "c"), (22, None)]
        assert [row["id"] for row in api.read("/mail", key, folder="out")["data"]] == [21]


def test_a_table_that_is_not_configured_any_more_goes_wholly(api):
    post_office(api, WHOLE)
    api.source.execute("UPDATE mail SET body = 'JANE'")
    client = WatermarkFollower(api, api.key(raw=True))
    client.sync()
    api.serve('[tables.shares]\nowner_column = "box"')
    assert "'mail'" in " ".join(erase_from(api.config, None, None, "box=2", guest=False).warnings)
    assert erase_from(api.config, "mail", None, None, guest=False).tables[0].dropped
    assert b"JANE" not in stored(api)
    api.serve(MAIL)
    assert api.get("/mail", client.key, **client.checkpoint).json()["error"]["code"] == "sync_window_expired"


def test_erase_does_not_claim_success_for_a_table_that_it_could_not_read(sqlite_api):
    post_office(sqlite_api)
    sqlite_api.source.execute("ALTER TABLE mail RENAME TO away")
    with pytest.raises(gapless.GaplessError, match="may still hold"):
        erase(sqlite_api, "mail")


def notes(site, rows):
    site.source.execute(
        "CREATE TABLE notes (team text, n integer, body text, PRIMARY KEY (team, n))",
        f"WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {rows})"
        " INSERT INTO notes SELECT iif(n % 3, 'red', 'blue'), n,"
        " iif(n % 3, 'JANE', 'JOE') || hex(randomblob(n % 90)) FROM s",
    )
    site.configure('[tables.notes]\nowner_column = "team"\nfilters = ["body"]\ntombstones = "row"\nwatermark = {}')
    site.run("rescan")


def files_hold(site, text):
    return any(text in path.read_bytes() for path in (site.folder / "gapless-store").iterdir())


def test_with_no_server_a_killed_erase_is_finished_by_the_next(sqlite_site):
    site = sqlite_site
    notes(site, 3000)
    site.source.execute("DELETE FROM notes WHERE team = 'red'")
    # It dies after its commit, and before it has cleaned the files.
    script = (
        "import os, signal, gapless; from gapless.store.sqlite import SqliteStore;"
        "SqliteStore.scrub = lambda *_: os.kill(os.getpid(), signal.SIGKILL); gapless.erase(owner={'team': 'red'})"
    )
    process = subprocess.Popen([sys.executable, "-c", script], cwd=site.folder, start_new_session=True)
    try:
        assert process.wait(60) == -9
    finally:
        kill(process)
    assert files_hold(site, b"JANE")

    assert site.run("erase", "--owner", "team=red").stdout == "notes: 0 versions erased, 0 live rows stay\n"
    assert not files_hold(site, b"JANE") and files_hold(site, b"JOE")
    assert site.run("rescan").stdout == "notes: 1,000 rows, 0 changes\n"


def test_an_application_erases_from_python_and_mistakes_are_named(sqlite_site):
    site = sqlite_site
    notes(site, 3)
    site.source.execute("DELETE FROM notes WHERE n = 1")
    [table] = gapless.erase("notes", keys=[("red", 1), ("red", 2)], config=site.config).tables
    assert (table.name, table.erased, table.live) == ("notes", 2, 1)
    assert gapless.erase("notes", keys=[], config=site.config).tables[0].live == 0
    for arguments, message in [
        ({}, "Name the table"),
        ({"keys": [1]}, "Name the table"),
        ({"table": "note"}, "Did you mean 'notes'"),
        ({"table": "notes", "keys": [1]}, "JSON array of team, n"),
        ({"owner": {"teem": "red"}}, "Did you mean 'team'"),
        ({"owner": {"team": None}}, "one name and one value"),
        ({"owner": "red"}, "one name and one value"),
    ]:
        with pytest.raises(gapless.ConfigError, match=message):
            gapless.erase(**arguments, config=site.config)
    assert "once for each" in site.run("erase", "--owner", "team=red", "--owner", "team=blue", code=2).stderr


def test_an_id_or_an_owner_in_another_spelling_is_erased_or_refused_and_never_passed_over(sqlite_api):
    api, uuid = sqlite_api, "6f1c2a3e-0b4d-4c5e-8f6a-7b8c9d0e1f2a"
    api.source.execute(
        "CREATE TABLE parts (org integer, big integer, n integer, id text, PRIMARY KEY (org, big, n, id))",
        f"INSERT INTO parts VALUES (7, 8, 9, '{uuid}')",
    )
    api.serve('[tables.parts]\nowner_column = "org"\nprefixes = { org = "org_" }\nstrings = ["big"]')

    assert erase(api, "parts", [f'["org_7", 8, "9", "{uuid.upper()}"]']) == [("parts", 0, 1)]
    assert erase(api, "parts", [f'["org_7", 8, "10", "{uuid}"]']) == [("parts", 0, 0)]
    assert erase(api, owner="org=7") == [("parts", 0, 1)]
    with pytest.raises(gapless.ConfigError, match="start with 'org_'"):
        erase(api, "parts", [f'[7, "8", 9, "{uuid}"]'])
    with pytest.raises(gapless.ConfigError, match="Write org=7"):
        erase(api, owner="org=org_7")
