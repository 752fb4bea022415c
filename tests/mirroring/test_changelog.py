"""`--changelog`."""

import json

import pytest

import gapless
from gapless import TryAgainError
from support.vendor import Answer


def entries(copy):
    """Takes them out of the changelog, as a consumer does."""
    found = copy.query('SELECT run, table_name, op, CAST("key" AS text) FROM _gapless_changes ORDER BY 1, 2, 3, 4')
    copy.execute("DELETE FROM _gapless_changes")
    return [(run, table, op, json.loads(key)) for run, table, op, key in found]


def test_it_lists_each_runs_real_changes_and_the_destination_remembers_the_flag(vendor, copy, sync):
    vendor.put({"id": 1, "n": 1}, {"id": 2, "n": 2}, {"id": 3, "n": 3})
    sync(copy, changelog=True)
    assert entries(copy) == [(1, "items", "added", id_) for id_ in (1, 2, 3)]

    vendor.put({"id": 1, "n": 9}, {"id": 3, "n": 3}, {"id": 4, "n": 4})
    vendor.delete(2, 99)
    sync(copy)
    assert entries(copy) == [(2, "items", "added", 4), (2, "items", "changed", 1), (2, "items", "removed", 2)]

    del vendor.changes[3]
    vendor.script.append(Answer({"error": {"code": "sync_window_expired"}}, 400))
    sync(copy)
    assert entries(copy) == [(3, "items", "removed", 3)]


def test_a_run_that_fails_lists_nothing_and_dropping_the_table_turns_it_off(vendor, sqlite_copy, sync):
    vendor.put({"id": 1})
    sync(sqlite_copy)
    vendor.page_size = 1
    vendor.put({"id": 2}, {"id": 3})
    vendor.script += [None, *[Answer(b"", 502)] * 4]
    with pytest.raises(TryAgainError):
        sync(sqlite_copy, changelog=True)
    assert entries(sqlite_copy) == []

    sqlite_copy.execute("DROP TABLE _gapless_changes")

    assert sync(sqlite_copy) == (2, 0, 0)
    assert sqlite_copy.query("SELECT 1 FROM sqlite_schema WHERE name = '_gapless_changes'") == []


def test_a_table_with_no_key_has_one_entry_for_each_run_that_changed_it(vendor, copy, sync):
    vendor.put({"id": 1}, {"id": 2})
    sync(copy, "tables", changelog=True)
    sync(copy, "tables")
    vendor.put({"id": 3})
    vendor.delete(1)
    sync(copy, "tables")

    assert [entry[1:] for entry in entries(copy)] == [("items", "changed", None)] * 2


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_key_is_spelled_as_the_server_spells_it(api, make_database):
    api.source.execute(
        "CREATE TABLE things (a text, b bigint, c numeric, d boolean, e bytea, f date, g timestamp, h timestamptz,"
        " PRIMARY KEY (a, b, c, d, e, f, g, h))",
        """INSERT INTO things VALUES ('say "é" $1', 9007199254740993, 12345678901234567890.12, true,
           decode(repeat('00ff', 50), 'hex'), '2026-02-03', '2026-02-03 04:05:06.000007', '2026-02-03 04:05:06+02')""",
    )
    key = api.serve("[tables.things.watermark]").key(raw=True)
    [row] = api.get("/things", key).json()["data"]

    for engine in ("sqlite", "duckdb", "postgres"):
        copy = make_database(engine, "copy")
        gapless.mirror(api.url, copy.url, api_key=key, changelog=True)

        assert entries(copy) == [(1, "things", "added", [row[field] for field in "abcdefgh"])]
