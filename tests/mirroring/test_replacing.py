"""A wrong key, a wrong URL or a bad answer replaces no copy."""

from contextlib import closing

import pytest

import gapless
from gapless import GaplessError
from support.hosted import Api
from support.vendor import Answer, Vendor

EXPIRED = Answer({"error": {"code": "sync_window_expired"}}, 400)
only_sqlite = pytest.mark.parametrize("source", ["sqlite"], indirect=True)


def ids(copy, table="items"):
    return [id_ for (id_,) in copy.query(f"SELECT id FROM {table} ORDER BY id")]


def numbered(numbers, **fields):
    return [{"id": number, **fields} for number in numbers]


@pytest.fixture
def shop(api):
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, shop text)", "INSERT INTO orders VALUES (1, 'a'), (2, 'b')"
    )
    return api.serve('[tables.orders]\nowner_column = "shop"\n[tables.orders.watermark]')


def key_of(api, name, owner):
    return api.key(name, scopes=["orders:read"], owners={"shop": owner})


@only_sqlite
@pytest.mark.parametrize("path", ["", "/orders"], ids=["root", "watermark"])
def test_another_owners_key_is_refused_but_another_key_of_the_same_owner_goes_on(shop, sqlite_site, sqlite_copy, path):
    url = shop.url + path
    command = ("mirror", url, "copy.db", *(["--style", "watermark"] if path else []))
    sqlite_site.run(*command, key=key_of(shop, "first", "a"))
    assert sqlite_site.run(*command, key=key_of(shop, "second", "a")).stdout.endswith("0 removed\n")
    other = key_of(shop, "other", "b")

    assert "--replace" in sqlite_site.run(*command, key=other, code=3).stderr
    with pytest.raises(GaplessError):
        gapless.verify(url, sqlite_copy.url, api_key=other, repair=True)

    assert ids(sqlite_copy, "orders") == [1]
    sqlite_site.run(*command, "--replace", key=other)
    assert ids(sqlite_copy, "orders") == [2]


@only_sqlite
def test_another_gapless_server_is_refused(shop, sqlite_copy, make_database, tmp_path):
    gapless.mirror(shop.url, sqlite_copy.url, api_key=shop.key(raw=True))
    (tmp_path / "staging").mkdir()
    source = make_database("sqlite", "staging")
    source.execute("CREATE TABLE orders (id integer PRIMARY KEY)")

    with closing(Api(tmp_path / "staging", source, "store")) as staging:
        key = staging.serve("[tables.orders]").key(raw=True)
        with pytest.raises(GaplessError, match=r"another server.*--replace"):
            gapless.mirror(staging.url, sqlite_copy.url, api_key=key)

    assert ids(sqlite_copy, "orders") == [1, 2]


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_another_vendors_url_is_refused(vendor, sqlite_copy, sync, style):
    vendor.put({"id": 1})
    sync(sqlite_copy, style)

    with closing(Vendor()) as other:
        other.put({"id": 1}, {"id": 2})
        with pytest.raises(GaplessError, match=r"another URL.*--replace"):
            sync(sqlite_copy, **other.arguments(style))
        assert sync(sqlite_copy, replace=True, **other.arguments(style)) == (1, 0, 0)


def test_another_style_of_the_same_vendor_is_no_other_source(vendor, sqlite_copy, sync):
    vendor.put({"id": 1})
    sync(sqlite_copy, "watermark")

    assert sync(sqlite_copy, "position") == (0, 0, 0)


def test_a_whole_read_may_not_remove_over_half_of_more_than_ten_rows(vendor, copy, sync):
    vendor.put(*numbered(range(12)))
    sync(copy)
    vendor.changes = dict(list(vendor.changes.items())[:5])
    vendor.script.append(EXPIRED)

    with pytest.raises(GaplessError, match=r"remove 7 of the 12 .*--replace"):
        sync(copy)

    assert len(ids(copy)) == 12
    vendor.script.append(EXPIRED)
    assert sync(copy, replace=True) == (0, 0, 7)
    vendor.changes.clear()
    vendor.script.append(EXPIRED)
    assert sync(copy) == (0, 0, 5)


def test_deletions_that_the_server_names_and_a_new_filter_are_not_guarded(vendor, sqlite_copy, sync):
    vendor.put(*numbered(range(40)))
    sync(sqlite_copy)
    vendor.delete(*range(25))

    assert sync(sqlite_copy) == (0, 0, 25)
    assert sync(sqlite_copy, filters={"id": 30}) == (0, 0, 14)


def test_every_row_of_a_keyless_table_may_change_unless_the_secret_does_too(vendor, sqlite_copy, sync):
    for rate in (1, 2):
        vendor.put(*numbered(range(20), rate=rate))
        sync(sqlite_copy, "tables")
    vendor.put(*numbered(range(20), rate=3))

    with pytest.raises(GaplessError, match="remove 20 of the 20"):
        sync(sqlite_copy, "tables", api_key="second-secret")


@pytest.mark.parametrize("style", ["watermark", "position", "tables"])
def test_verify_with_another_secret_changes_nothing(vendor, sqlite_copy, sync, style):
    vendor.put(*numbered(range(3)))
    sync(sqlite_copy, style)
    del vendor.changes[0]

    with pytest.raises(GaplessError, match="another secret"):
        gapless.verify(vendor.arguments(style)["url"], sqlite_copy.url, api_key="second-secret", repair=True)

    assert ids(sqlite_copy) == [0, 1, 2]


@pytest.mark.parametrize(("style", "before"), [("watermark", 0), ("position", 0), ("tables", 3)])
@pytest.mark.parametrize("pages", [1, 2])
def test_a_list_that_ends_short_of_its_total_changes_nothing(vendor, sqlite_copy, sync, style, before, pages):
    vendor.put(*numbered(range(5)))
    sync(sqlite_copy, style)
    last = {"data": numbered([0, 1]), "total": 5, "has_more": False, "next_cursor": None, "watermark": 1}
    first = last | {"data": numbered([2, 3]), "has_more": True, "next_cursor": "c"}
    vendor.script += [*[None] * before, *[first, last][-pages:]]

    with pytest.raises(GaplessError, match=f"after {2 * pages} of the 5 rows"):
        sync(sqlite_copy, style, api_key="second-secret", replace=True)

    assert len(ids(sqlite_copy)) == 5


def test_a_reset_that_begins_on_the_second_page_changes_nothing(vendor, sqlite_copy):
    table = {"name": "items", "table_name": "items", "ready": True, "key": ["id"], "styles": {}}
    discovery = {"server": "s", "sync": {"path": "/sync", "max_limit": 2}, "tables": [table]}

    def page(numbers, reset, cursor=None):
        end = {"has_more": bool(cursor), "next_cursor": cursor, "checkpoints": {"items": "t"}}
        return {"changes": {"items": {"rows": numbered(numbers)}}, "reset": reset, "stale": [], **end}

    vendor.script += [discovery, page([1, 2, 3], ["items"]), discovery, page([1, 2], [], "c"), page([3], ["items"])]
    gapless.mirror(vendor.url, sqlite_copy.url)

    with pytest.raises(GaplessError, match="`reset` in the middle"):
        gapless.mirror(vendor.url, sqlite_copy.url)

    assert ids(sqlite_copy) == [1, 2, 3]
