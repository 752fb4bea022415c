import time
from email.utils import parsedate_to_datetime

import pytest

from support.site import eventually

SETTINGS = """
[tables.birds]
filters = ["habitat", "ringed", "weight"]
rename = { habitat = "home" }
retention = "30d"
[tables.birds.watermark]
date_column = "seen"
"""


def aviary(api, settings=SETTINGS):
    api.source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, habitat text, ringed boolean, weight numeric(5, 2), seen date)",
        "INSERT INTO birds VALUES (10, 'marsh', true, 1.50, '2026-03-01'), (-2, 'wood', false, 2, '2026-03-02'),"
        " (9, 'marsh', false, NULL, '2026-03-03'), (100, NULL, NULL, 20, NULL)",
    )
    return api.serve(settings).key(raw=True)


def ids(page):
    return [row["id"] for row in page["data"]]


def refusal(response):
    assert response.headers["Cache-Control"] == "no-store"
    error = response.json()["error"]
    return response.status_code, error["code"], error.get("param")


def resume(page):
    return {"updated_after": page["watermark"], "checkpoint": page["checkpoint"]}


def test_the_classic_list_orders_numbers_by_value_and_survives_the_deletion_of_its_cursor(api):
    key = aviary(api)
    first = api.read("/birds", key, limit=2)
    assert (ids(first), first["next_cursor"]) == ([-2, 9], "9")

    api.source.execute("DELETE FROM birds WHERE id = 9")
    assert refusal(api.get("/birds/9", key)) == (404, "resource_missing", None)
    rest = api.read("/birds", key, limit=2, starting_after="9")
    assert (ids(rest), rest["has_more"], rest["next_cursor"]) == ([10, 100], False, None)


def test_filters_match_values_as_people_write_them(api):
    key = aviary(api)
    for params, expected in [
        ({"home": "marsh"}, [9, 10]),
        ({"home": "marsh", "ringed": "false"}, [9]),
        ({"ringed": "True"}, [10]),
        ({"weight": "1.5"}, [10]),
        ({"weight": "2.00"}, [-2]),
        ({"weight": "20"}, [100]),
        ({"weight": "2e1"}, [100]),
        ({"home": ""}, []),
        ({"start_date": "2026-03-02"}, [-2, 9]),
        ({"end_date": "2026-03-02", "home": "marsh"}, [10]),
    ]:
        assert ids(api.read("/birds", key, **params)) == expected, params
        assert sorted(ids(api.read("/birds", key, updated_after=0, **params))) == expected, params


def test_a_filter_added_later_covers_old_rows_and_tombstones_and_sends_nothing(api):
    key = aviary(api, '[tables.birds]\ntombstones = "row"\nwatermark = {}')
    api.source.execute("DELETE FROM birds WHERE id = 9")
    before = api.read("/birds", key, updated_after=0)

    api.serve(SETTINGS.replace('rename = { habitat = "home" }', 'tombstones = "row"'))
    found = api.read("/birds", key, updated_after=0, habitat="marsh")["data"]
    assert [(row["id"], row["deleted"]) for row in found] == [(10, False), (9, True)]
    assert api.read("/birds", key, **resume(before))["data"] == []


def test_composite_keys_are_json_arrays(api):
    api.source.execute(
        'CREATE TABLE "nest site" (wood text, tree integer, PRIMARY KEY (wood, tree))',
        """INSERT INTO "nest site" VALUES ('a/b', 10), ('a/b', 9), ('a', 11), ('é', 1)""",
    )
    key = api.serve('[tables."nest site".watermark]').key(raw=True)
    page = api.read("/nest site", key, limit=2)
    assert page["next_cursor"] == '["a/b",9]'
    rest = api.read("/nest site", key, starting_after=page["next_cursor"])["data"]
    assert [(row["wood"], row["tree"]) for row in rest] == [("a/b", 10), ("é", 1)]
    assert api.read('/nest site/["a%2Fb", 10]', key)["tree"] == 10
    for unknown in ("a", '["a"]', '["a",null]', '["a",1e999999999]', "[" * 5000):
        assert api.get(f"/nest site/{unknown}", key).status_code == 404


def test_a_number_and_a_text_that_look_alike_are_each_listed_once(sqlite_api):
    api = sqlite_api
    api.source.execute("CREATE TABLE birds (id PRIMARY KEY)", "INSERT INTO birds VALUES (7), ('7'), (8), ('8')")
    key, seen, params = api.serve("[tables.birds.watermark]").key(raw=True), [], {}
    for _ in range(4):
        page = api.read("/birds", key, limit=1, **params)
        seen, params = seen + ids(page), {"starting_after": page["next_cursor"]}
    assert seen == [7, 8, "7", "8"]


def test_a_run_shows_one_instant_and_goes_on_once_that_is_pruned(api):
    key = aviary(api)
    first = api.read("/birds", key, updated_after=0, limit=1)
    later = {"updated_after": 0, "starting_after": first["next_cursor"]}
    unsent = sorted({10, -2, 9, 100} - set(ids(first)))
    api.source.execute(f"UPDATE birds SET habitat = 'moor' WHERE id = {unsent[0]}")
    api.read("/birds", key)
    rest = api.read("/birds", key, **later)
    assert sorted(ids(rest)) == unsent and "moor" not in str(rest) and rest["watermark"] == first["watermark"]

    api.travel(seconds=3700)
    api.prune("birds")
    rest = api.read("/birds", key, **later)
    assert sorted(ids(rest)) == unsent[1:]
    assert ids(api.read("/birds", key, **resume(rest))) == unsent[:1]


def test_a_watermark_older_than_retention_expires_but_zero_never_does(api):
    key = aviary(api)
    old = api.read("/birds", key, updated_after=0)
    api.source.execute("DELETE FROM birds WHERE id = 9")
    api.read("/birds", key)

    api.travel(days=29.9)
    api.prune("birds")
    recent = api.read("/birds", key, **resume(old))
    assert ids(recent) == [9]

    api.travel(days=0.2)
    for params in (resume(old), {"updated_after": old["watermark"]}):
        assert refusal(api.get("/birds", key, **params)) == (400, "sync_window_expired", None)
    api.prune("birds")
    assert sorted(ids(api.read("/birds", key, updated_after=0))) == [-2, 10, 100]
    assert ids(api.read("/birds", key, **resume(recent))) == []


def test_a_checkpoint_is_good_only_whole_and_for_its_own_query(sqlite_api):
    api, key = sqlite_api, aviary(sqlite_api)
    page = api.read("/birds", key, updated_after=0, home="marsh", limit=1)
    token = page["checkpoint"]
    for altered in (token[:-1], token[1:], token + "A", token.swapcase(), page["next_cursor"], "", "é"):
        response = api.get("/birds", key, updated_after=page["watermark"], checkpoint=altered, home="marsh")
        assert refusal(response)[:2] == (400, "sync_window_expired")
    assert refusal(api.get("/birds", key, **resume(page)))[:2] == (400, "sync_window_expired")
    other_filter = api.get("/birds", key, updated_after=0, home="wood", starting_after=page["next_cursor"])
    assert refusal(other_filter) == (404, "resource_missing", "starting_after")
    # Beside an older watermark, as in an overlapping run, it holds nothing back.
    assert ids(api.read("/birds", key, updated_after=0, checkpoint=token, home="marsh")) == [9, 10]


def test_bad_parameters_are_named(sqlite_api):
    api, key = sqlite_api, aviary(sqlite_api)
    for query, name in [
        ("limit=0", "limit"),
        ("limit=10001", "limit"),
        ("limit=" + "9" * 5000, "limit"),
        ("limit=1&limit=2", "limit"),
        ("wait=1", "wait"),
        ("checkpoint=x", "checkpoint"),
        ("updated_after=0&wait=61", "wait"),
        ("updated_after=٣", "updated_after"),
        ("start_date=20260301", "start_date"),
        ("end_date=2026-02-30", "end_date"),
        ("habitat=marsh", "habitat"),
    ]:
        assert refusal(api.get(f"/birds?{query}", key)) == (400, "invalid_request", name)
    assert "milliseconds" in api.get("/birds", key, updated_after=int(time.time() * 1000)).text
    assert "Did you mean 'home'" in api.get("/birds", key, hom="marsh").text


def test_a_table_that_does_not_exist_yet_is_unavailable_until_it_does(api):
    key = api.serve("[tables.birds.watermark]").key(raw=True)
    response = api.get("/birds", key, updated_after=0)
    assert refusal(response) == (503, "unavailable", None) and response.headers["Retry-After"]
    api.source.execute("CREATE TABLE birds (id integer PRIMARY KEY)", "INSERT INTO birds VALUES (1)")

    assert ids(eventually(lambda: api.read("/birds", key, updated_after=0))) == [1]


@pytest.mark.parametrize("api", ["sqlite"], indirect=True)
def test_a_list_that_is_behind_dates_itself_by_its_last_good_state(api):
    key = aviary(api)
    api.travel(seconds=1000)  # away from the machine's clock
    watermark = api.read("/birds", key, updated_after=0)["watermark"]
    api.source.execute("ALTER TABLE birds RENAME TO gone")
    broken = api.now() / 10**6
    api.travel(seconds=100)

    response = api.get("/birds", key)
    assert len(response.json()["data"]) == 4
    assert watermark <= parsedate_to_datetime(response.headers["Date"]).timestamp() <= broken + 1


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_a_timestamp_with_no_offset_is_utc_and_an_offset_is_converted(api):
    api.source.execute(
        "CREATE TABLE t (id integer PRIMARY KEY, zoned timestamptz, plain timestamp)",
        "INSERT INTO t VALUES (1, '2026-03-01 10:00Z', '2026-03-01 10:00'), (2, '2026-03-01 10:00:00.25Z', 'infinity')",
    )
    api.serve('[tables.t]\nfilters = ["zoned", "plain"]\n[tables.t.watermark]\nwritable = ["plain"]')
    key = api.key(scopes=["t:read", "t:write"])
    for text in ("2026-03-01T10:00:00Z", "2026-03-01 10:00", "2026-03-01T12:00:00.000+02:00"):
        assert ids(api.read("/t", key, zoned=text)) == ids(api.read("/t", key, plain=text)) == [1], text
    assert ids(api.read("/t", key, zoned="2026-03-01T10:00:00.250Z")) == [2]
    assert ids(api.read("/t", key, plain="infinity")) == [2]
    assert ids(api.read("/t", key, zoned="0001-01-01T00:00+05:00")) == []

    written = api.http.patch("/t/1", json={"plain": "2026-03-02T12:00:00+02:00"}, headers={"X-API-Key": key})
    assert written.json()["plain"] == "2026-03-02T10:00:00"


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_a_key_that_is_only_respelled_is_deleted_before_it_is_inserted(api):
    api.source.execute("CREATE TABLE birds (id numeric(5, 1) PRIMARY KEY)", "INSERT INTO birds VALUES (1), (2)")
    key = api.serve('[tables.birds]\nfilters = ["id"]\n[tables.birds.watermark]').key(raw=True)
    before = api.read("/birds", key, updated_after=0)
    api.source.execute("ALTER TABLE birds ALTER id TYPE numeric(5, 2)")
    rows = api.read("/birds", key, **resume(before))["data"]
    assert [row["deleted"] for row in rows] == [True, True, False, False]
    assert sorted(str(row["id"]) for row in rows) == ["1.0", "1.00", "2.0", "2.00"]
    assert [str(row["id"]) for row in api.read("/birds", key, id=2)["data"]] == ["2.00"]
