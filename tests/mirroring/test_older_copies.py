"""What release 0.2 left in a destination goes on, with no row sent again."""

import pytest

import gapless
from support.vendor import Answer


@pytest.fixture
def old_mirror(sqlite_site, second_release, vendor):
    def run(style, code=0):
        given = vendor.arguments(style)
        listing = ["--list-url", given["list_url"]] if style == "position" else []
        options = ["--style", style, "--table", "items", *listing]
        sqlite_site.run("mirror", given["url"], "copy.db", *options, key="first-secret", code=code)

    sqlite_site.command = second_release
    vendor.page_size = 2
    vendor.put(*({"id": number} for number in range(4)), at=vendor.now - 1000)
    return run


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_a_checkpoint_of_each_style(vendor, sqlite_copy, old_mirror, style):
    old_mirror(style)

    result = gapless.mirror(dest=sqlite_copy.url, api_key="first-secret", history=True, **vendor.arguments(style))

    assert (result.tables["items"].status, result.tables["items"].columns) == ("current", ())
    assert sqlite_copy.query("SELECT count(*) FROM items_history") == [(4,)]


@pytest.mark.parametrize(("style", "requests"), [("watermark", 1), ("position", 1), ("tables", 4)])
def test_an_interrupted_first_copy(vendor, sqlite_copy, sync, old_mirror, style, requests):
    vendor.script += [*[None] * requests, Answer({}, 429, {"Retry-After": 3600})]
    old_mirror(style, code=75)
    vendor.asked.clear()

    assert sync(sqlite_copy, style) == (4, 0, 0)

    first_list = next(asked for asked in vendor.asked if "limit" in asked.params)
    assert "2" in (first_list.params.get("cursor"), first_list.params.get("starting_after"))


@pytest.mark.parametrize("source", ["sqlite"], indirect=True)
def test_booleans_that_were_stored_as_text_become_numbers(api, sqlite_site, sqlite_copy, second_release):
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, status boolean)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    key = api.serve("[tables.t]").key(raw=True)
    sqlite_site.command = second_release
    sqlite_site.run("mirror", api.url, "copy.db", key=key)

    gapless.mirror(api.url, sqlite_copy.url, api_key=key)

    assert sqlite_copy.query("SELECT status FROM t ORDER BY id") == [(1,), (2,)]
