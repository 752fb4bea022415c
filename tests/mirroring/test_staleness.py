"""A copy that may be behind its source is never called current, or exact."""

import json

import pytest

import gapless
from gapless import GaplessError, TryAgainError
from gapless.mirroring import job
from support.vendor import Answer

STALE = {"Gapless-Stale-Since": "2026-07-07T06:05:00Z"}
only_sqlite = pytest.mark.parametrize("source", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(job, "STALE_PAUSES", (0.01, 0.01))


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_what_a_stale_server_has_is_kept_and_the_run_says_try_again(vendor, sqlite_copy, sync, style):
    vendor.put({"id": 1})
    vendor.headers = STALE

    with pytest.raises(TryAgainError, match=r"'items'.*behind its source"):
        sync(sqlite_copy, style)

    assert sqlite_copy.query("SELECT id FROM items") == [(1,)]
    with pytest.raises(TryAgainError, match="behind its source"):
        gapless.verify(vendor.arguments(style)["url"], sqlite_copy.url, api_key="first-secret")


def test_a_table_that_is_stale_for_a_moment_is_waited_for(vendor, sqlite_copy, sync):
    vendor.put({"id": 1})
    vendor.script += [Answer({"data": [], "has_more": False, "watermark": 1}, headers=STALE)] * 2

    assert sync(sqlite_copy) == (1, 0, 0)


def test_a_table_that_goes_stale_during_the_check_is_not_exact(vendor, sqlite_site, sqlite_copy, sync):
    vendor.put({"id": 1})
    sync(sqlite_copy)
    vendor.script += [None, lambda asked: vendor.headers.update(STALE)]

    checked = sqlite_site.run("verify", f"{vendor.url}/items", "copy.db", key="first-secret", code=75)

    assert checked.stdout == "items: not checked (stale)\n"


@pytest.fixture
def broken(api, sqlite_copy):
    """Four copied tables that then got a row each. Those called `bad` also lost a published column."""
    names = ("good", "bad", "good_keyless", "bad_keyless")
    for name in names:
        api.source.execute(f"CREATE TABLE {name} (id integer {'' if 'keyless' in name else 'PRIMARY KEY'}, note text)")
    key = api.serve("".join(f'[tables.{name}]\ncolumns = ["id", "note"]\n' for name in names)).key(raw=True)
    gapless.mirror(api.url, sqlite_copy.url, api_key=key)
    api.source.execute(*(f"ALTER TABLE {name} RENAME note TO memo" for name in names if "bad" in name))
    api.source.execute(*(f"INSERT INTO {name} VALUES (1, 'new')" for name in names))
    return key


def outcome(run):
    return {table["name"]: (table["status"], table["added"]) for table in json.loads(run.stdout)["tables"]}


@only_sqlite
def test_the_healthy_tables_go_ahead_and_the_others_catch_up_once_mended(api, broken, sqlite_site, sqlite_copy):
    run = sqlite_site.run("mirror", api.url, "copy.db", "--no-together", "--json", key=broken, code=75)
    fresh, stale = ("current", 1), ("stale", 0)
    assert outcome(run) == {"good": fresh, "bad": stale, "good_keyless": fresh, "bad_keyless": stale}
    with pytest.raises(TryAgainError, match=r"^Table 'bad', 'bad_keyless': "):
        gapless.verify(api.url, sqlite_copy.url, api_key=broken, together=False)

    api.source.execute("ALTER TABLE bad RENAME memo TO note", "ALTER TABLE bad_keyless RENAME memo TO note")

    assert gapless.mirror(api.url, sqlite_copy.url, api_key=broken).added == 2


@only_sqlite
def test_a_table_that_was_added_since_another_broke_is_not_held_back_by_it(api, broken, sqlite_site):
    """No instant has both."""
    api.source.execute("CREATE TABLE later (id integer PRIMARY KEY)", "INSERT INTO later VALUES (1)")
    api.serve('[tables.later]\n[tables.bad]\ncolumns = ["id", "note"]')

    run = sqlite_site.run("mirror", api.url, "other.db", "--no-together", "--json", key=broken, code=75)

    assert outcome(run) == {"later": ("created", 1), "bad": ("stale", 0)}


@only_sqlite
@pytest.mark.parametrize("behind", ["bad", "bad_keyless"])
def test_nothing_is_committed_while_one_table_is_behind(api, broken, sqlite_copy, behind):
    with pytest.raises(TryAgainError, match=f"'good', 'good_keyless': .* together with '{behind}'"):
        gapless.mirror(api.url, sqlite_copy.url, api_key=broken, tables=["good", "good_keyless", behind])
    with pytest.raises(TryAgainError, match="--no-together"):
        gapless.verify(api.url, sqlite_copy.url, api_key=broken)

    assert sqlite_copy.query("SELECT * FROM good UNION ALL SELECT * FROM good_keyless") == []


@only_sqlite
def test_a_table_that_is_gone_is_a_failure_only_if_it_was_named(api, sqlite_site, sqlite_copy):
    api.source.execute(*(f"CREATE TABLE {name} (id integer PRIMARY KEY)" for name in "ab"))
    key = api.serve("[tables.a.watermark]\n[tables.b.watermark]").key("reader", scopes=["a:read", "b:read"])
    gapless.mirror(api.url, sqlite_copy.url, api_key=key)
    api.update_key("reader", scopes=["b:read"])

    assert gapless.mirror(api.url, sqlite_copy.url, api_key=key).tables["a"].status == "gone"
    with pytest.raises(GaplessError, match="'a': The server no longer offers it") as failure:
        gapless.mirror(api.url, sqlite_copy.url, api_key=key, tables=["a", "b"])
    assert failure.value.exit_code == 3
    sqlite_site.run("mirror", api.url, "copy.db", "--table", "a", "--follow", key=key, code=3, timeout=30)
