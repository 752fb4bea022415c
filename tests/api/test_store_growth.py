"""A running server keeps its store no larger than its clients need."""

import contextlib
import itertools
import secrets

import apsw
import pytest

from gapless.sequencer.maintenance import cleaner, pruning
from gapless.sequencer.scheduling import decide
from support.site import eventually

SETTINGS = "[tables.notes.watermark]"


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(cleaner, "_GRACE", 1.5)


def serve_notes(api, count, settings=SETTINGS):
    api.source.execute(
        "CREATE TABLE notes (id integer PRIMARY KEY, text text)",
        "INSERT INTO notes VALUES " + ", ".join(f"({n}, 'first')" for n in range(count)),
    )
    return api.serve(settings).key(raw=True, rate_limit=None)


def replaced_versions(api):
    with api.site.store.write("notes", wait=10) as writer:
        return len(writer.replaced_between(0, 2**62, 10**6))


def sync(api, key, **cursor):
    body = {"tables": {"notes": {}}, "limit": 100 if cursor else 1, **cursor}
    response = api.http.post("/_gapless/sync", json=body, headers={"X-API-Key": key})
    assert response.status_code == 200, response.text
    return response.json()


def leave_this_second(api):
    """A run keeps every version of the second in which it began."""
    api.travel(seconds=1)


def test_a_row_that_keeps_changing_leaves_only_the_versions_that_open_runs_show(api):
    key = serve_notes(api, 3)
    tables_run = api.read("/v1/raw/notes", key, limit=1)
    leave_this_second(api)
    api.source.execute("UPDATE notes SET text = 'second'")
    watermark_run = api.read("/notes", key, updated_after=0, limit=1)
    leave_this_second(api)
    api.source.execute("UPDATE notes SET text = 'third'")
    sync_run = sync(api, key)
    leave_this_second(api)

    for _ in range(40):
        api.source.execute(f"UPDATE notes SET text = '{secrets.token_hex(100_000)}' WHERE id = 2")
        api.read("/notes/0", key)

    def pruned():
        # The runs show seven. The last few were too little to bring the table's next turn forward.
        assert replaced_versions(api) <= 7 + 5
        assert sum(file.stat().st_size for file in api.file.parent.glob("store/table-*")) < 2 * 2**20

    eventually(pruned)
    rest = api.read("/v1/raw/notes", key, cursor=tables_run["next_cursor"])
    assert [row["text"] for row in rest["data"]] == ["first"] * 2
    rest = api.read("/notes", key, updated_after=0, starting_after=watermark_run["next_cursor"])
    assert [row["text"] for row in rest["data"]] == ["second"] * 2
    rest = sync(api, key, cursor=sync_run["next_cursor"])
    assert [row["text"] for row in rest["changes"]["notes"]["rows"]] == ["third"] * 2
    assert not rest["has_more"]


def test_many_batches_are_pruned_between_the_passes_of_a_busy_table(sqlite_api, monkeypatch):
    monkeypatch.setattr(pruning, "_MOST_ROWS", 100)
    api, key = sqlite_api, serve_notes(sqlite_api, 10_000, f'snapshot_ttl = "1s"\n{SETTINGS}')
    api.source.execute("UPDATE notes SET text = 'second'")

    updates = itertools.count()

    def most_are_pruned_while_the_writer_goes_on():
        api.source.execute(f"UPDATE notes SET text = '{next(updates)}' WHERE id = 0")
        api.read("/notes/0", key)
        assert replaced_versions(api) < 1000

    eventually(most_are_pruned_while_the_writer_goes_on, 80)  # too short for one batch in each turn


def test_a_failure_to_prune_is_logged_once_and_tried_again_and_the_feed_goes_on(sqlite_api, caplog, monkeypatch):
    monkeypatch.setattr(decide, "SLOW", 0)  # so that each pass prunes too
    api, key = sqlite_api, serve_notes(sqlite_api, 3, f'snapshot_ttl = "1s"\n{SETTINGS}')
    [file] = (api.file.parent / "store").glob("table-notes-*.db")

    def in_store(statement):
        with contextlib.closing(apsw.Connection(str(file))) as db:
            db.set_busy_timeout(20_000)
            db.execute(statement)

    in_store("CREATE TRIGGER refuse BEFORE DELETE ON versions BEGIN SELECT raise(ABORT, 'not now'); END")
    api.source.execute("UPDATE notes SET text = 'second'")

    def logged():
        assert "Cannot tidy the store of table 'notes'" in caplog.text and "not now" in caplog.text

    eventually(logged)
    api.source.execute("UPDATE notes SET text = 'third'")
    assert api.read("/notes/0", key)["text"] == "third"

    def pruned():
        assert replaced_versions(api) == 0

    in_store("DROP TRIGGER refuse")
    eventually(pruned)
    assert caplog.text.count("Cannot tidy") == 1
