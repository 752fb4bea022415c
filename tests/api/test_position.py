import sqlite3
from contextlib import closing

CHANGES, LIST = "/v1/me/notes/changes", "/v1/me/notes/items"
SETTINGS = "[tables.notes.position]\nmax_limit = 3"


def notebook(api, settings=SETTINGS):
    api.source.execute(
        "CREATE TABLE notes (id text PRIMARY KEY, body text)",
        "INSERT INTO notes VALUES " + ", ".join(f"('{letter}', 'diary {letter}')" for letter in "abcdef"),
    )
    return api.serve(settings).key(scopes=["notes:read"])


def step(api, key, since, **params):
    data = api.read(CHANGES, key, since=since, **params)["data"]
    return [row["id"] for row in data["updated"]], data["deleted"], data["next_since"]


def code(response):
    assert response.json()["meta"]["request_id"] == response.headers["X-Request-Id"]
    return response.json()["error"]["code"]


def test_the_list_pages_live_rows_and_keeps_its_first_next_since(api):
    key = notebook(api)
    first = api.read(LIST, key, limit=50)
    assert first["data"][0] == {"object": "notes", "id": "a", "body": "diary a"} and len(first["data"]) == 3

    api.source.execute("DELETE FROM notes WHERE id IN ('a', 'e')")
    api.read(LIST, key)
    second = api.read(LIST, key, cursor=first["next_cursor"])
    assert ([row["id"] for row in second["data"]], second["has_more"]) == (["d", "f"], False)
    assert sorted(step(api, key, second["next_since"])[1]) == ["a", "e"]
    assert code(api.get(LIST, key, cursor=first["next_since"])) == "invalid_request"


def test_a_walk_neither_revives_nor_repeats_a_deleted_id(api):
    key = notebook(api)
    (sent,), _, since = step(api, key, api.ago(days=1), limit=1)
    doomed, reborn = sorted(set("abcdef") - {sent})[:2]
    api.source.execute(f"DELETE FROM notes WHERE id IN ('{doomed}', '{reborn}')")
    updated, deleted, since = step(api, key, since, limit=1)
    assert sorted(deleted) == [doomed, reborn]

    api.source.execute(f"INSERT INTO notes VALUES ('{reborn}', 'again')")
    for _ in range(3):
        more, deleted, since = step(api, key, since)
        updated += more
        assert deleted == []
    assert sorted(updated) == sorted(set("abcdef") - {sent, doomed}) and updated[-1] == reborn


def test_deletions_are_remembered_for_45_days(api):
    key = notebook(api)
    absent = polling = api.read(LIST, key)["next_since"]
    api.source.execute("DELETE FROM notes WHERE id = 'b'")
    polling = step(api, key, polling)[2]

    api.travel(days=44.9)
    api.prune("notes")
    assert step(api, key, absent)[1] == ["b"]
    polling = step(api, key, polling)[2]

    api.travel(days=0.2)
    assert code(api.get(CHANGES, key, since=absent)) == "sync_window_expired"
    assert code(api.get(CHANGES, key, since=api.ago(days=45.05))) == "sync_window_expired"
    assert step(api, key, api.ago(days=44))[:2] == step(api, key, polling)[:2] == ([], [])


def test_only_the_id_of_a_deleted_row_outlives_snapshot_ttl(sqlite_api, tmp_path):
    api, key = sqlite_api, notebook(sqlite_api)
    since = api.read(LIST, key)["next_since"]
    api.source.execute("DELETE FROM notes WHERE id = 'b'")
    step(api, key, since)
    api.travel(seconds=3700)
    api.prune("notes")
    assert step(api, key, since)[1] == ["b"]

    [file] = (tmp_path / "store").glob("table-*.db")
    api.close()
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"diary a" in file.read_bytes() and b"diary b" not in file.read_bytes()


def test_a_timestamp_includes_its_own_instant_and_converts_its_offset(sqlite_api):
    api, key = sqlite_api, notebook(sqlite_api)
    api.travel(seconds=10)
    since = api.ago()
    api.source.execute("UPDATE notes SET body = '' WHERE id = 'c'")
    assert step(api, key, since)[0] == step(api, key, since[:-1])[0] == ["c"]
    assert step(api, key, since[:-1] + "-00:01")[0] == []
    assert len(step(api, key, since[:-1] + "+00:01")[0]) == 3
    assert code(api.get(CHANGES, key, since=since[:10])) == "invalid_since"


def test_handles_and_times_from_before_an_expiry_or_another_store_are_expired(sqlite_api):
    api, key = sqlite_api, notebook(sqlite_api)
    handle, time = api.read(LIST, key)["next_since"], api.ago()
    api.expire("notes")
    assert code(api.get(CHANGES, key, since=handle)) == code(api.get(CHANGES, key, since=time)) == "sync_window_expired"
    handle = api.read(LIST, key)["next_since"]
    assert step(api, key, handle)[:2] == ([], [])

    api.store_location = "another"
    key = api.serve(SETTINGS).key(raw=True)
    assert code(api.get(CHANGES, key, since=handle)) == "sync_window_expired"
    assert code(api.get(CHANGES, key, since="x" + handle[1:] if handle[0] != "x" else handle[1:])) == "invalid_since"
