import shutil

from gapless.loading.announcing import note_load

SETTINGS = """
[tables.units]
category = "property"
filters = ["floor"]
[tables.leases]
category = "contracts"
[tables.later]
category = "contracts"
"""


def estate(api, settings=SETTINGS):
    api.source.execute(
        "CREATE TABLE units (id integer PRIMARY KEY, floor integer)",
        "INSERT INTO units VALUES (1, 0), (2, 1), (3, 1), (4, 1), (5, 2)",
        "CREATE TABLE leases (unit integer)",
    )
    return api.serve(settings).key(raw=True)


def listed(api, key, since):
    return {table["table_name"]: table["last_sync_at"] + "Z" for table in api.read("/v1/changes", key, since=since)}


def newest(api, key):
    return max(listed(api, key, api.ago(days=119)).values())


def test_a_table_is_listed_when_it_really_changes_or_is_loaded(api):
    key = estate(api)
    assert sorted(listed(api, key, api.ago(days=1))) == ["leases", "units"]
    since = newest(api, key)
    api.source.execute("UPDATE units SET floor = floor")
    note_load(api.site, "later")
    assert listed(api, key, since) == {}

    api.source.execute("INSERT INTO leases VALUES (1)")
    assert list(listed(api, key, since)) == ["leases"]
    note_load(api.site, "units")
    assert list(listed(api, key, since)) == ["units", "leases"]


def test_a_grant_and_a_new_url_are_news(api):
    raw = estate(api)
    key = api.key("partner", categories=["property"])
    api.source.execute("INSERT INTO units VALUES (6, 0)")
    since, everyone = newest(api, key), newest(api, raw)

    api.update_key("partner", tables=["leases"])
    assert (list(listed(api, key, since)), listed(api, raw, everyone)) == (["leases"], {})

    since = newest(api, key)
    api.serve(SETTINGS.replace("filters", 'api_name = "flats"\nfilters'))
    assert [t["endpoint_url"] for t in api.read("/v1/changes", key, since=since)] == ["/v1/property/flats"]


def test_a_quiet_table_moves_after_60_days_so_that_its_client_stays_within_120(api):
    key = estate(api)
    since = newest(api, key)
    api.travel(days=59.9)
    assert listed(api, key, since) == {}
    api.travel(days=0.2)
    renewed = listed(api, key, since)
    assert sorted(renewed) == ["leases", "units"] and listed(api, key, max(renewed.values())) == {}

    api.travel(days=59.8)
    assert api.get("/v1/changes", key, since=since).status_code == 200
    api.travel(days=0.2)
    assert "120 days" in api.get("/v1/changes", key, since=since).json()["detail"]


def test_sync_times_rise_though_the_clock_falls(api):
    key = estate(api)
    since = newest(api, key)
    api.travel(days=-2)
    api.source.execute("INSERT INTO leases VALUES (1)")
    assert list(listed(api, key, since)) == ["leases"]


def test_no_change_is_hidden_when_the_clock_falls_back_into_a_downtime(api):
    key = estate(api)
    api.close()
    api.travel(days=2)
    since = newest(api.serve(SETTINGS), key)
    api.travel(days=-1)
    for unit in range(4):
        api.source.execute(f"INSERT INTO leases VALUES ({unit})")
        news = listed(api, key, since)
        assert "leases" in news
        since = news["leases"]


def test_total_counts_down_on_category_routes_and_stands_on_raw_ones(api):
    key = estate(api)
    for path, params, expected in [("/v1/property/units", {"floor": 1}, [3, 1]), ("/v1/raw/units", {}, [5, 5, 5])]:
        pages = [api.read(path, key, limit=2, **params)]
        while cursor := pages[-1]["next_cursor"]:
            pages.append(api.read(path, key, limit=2, cursor=cursor, **params))
        assert [page["total"] for page in pages] == expected
    assert api.get("/v1/raw/units", key).headers["X-Snapshot-At"] + "Z" == listed(api, key, api.ago(days=1))["units"]
    assert api.get("/v1/property/units", key, cursor=pages[0]["next_cursor"]).status_code == 400
    assert api.get("/v1/raw/units", key, floor=1).json()["detail"].startswith("query -> floor: ")


def test_a_snapshot_lasts_for_its_ttl_and_then_for_as_long_as_nothing_changes(api):
    key = estate(api)
    quiet = api.read("/v1/raw/units", key, limit=2)["next_cursor"]
    api.travel(days=3)
    assert api.read("/v1/raw/units", key, cursor=quiet)["count"] == 3

    recent = api.read("/v1/raw/units", key, limit=2)["next_cursor"]
    api.source.execute("DELETE FROM units")
    assert api.read("/v1/raw/units", key)["total"] == 0
    assert api.get("/v1/raw/units", key, cursor=quiet).status_code == 409
    api.travel(seconds=3000)
    api.prune("units")
    assert api.read("/v1/raw/units", key, cursor=recent)["count"] == 3
    api.travel(seconds=700)
    assert api.get("/v1/raw/units", key, cursor=recent).status_code == 409


def test_a_pending_table_is_in_the_catalog_but_not_ready(sqlite_api):
    api, key = sqlite_api, estate(sqlite_api)
    assert api.read("/v1/catalog", key)["categories"][0] == {"category": "contracts", "tables": ["later", "leases"]}
    pending = {"table_name": "later", "primary_key": None, "status": "pending", "row_count": 0, "last_sync_at": None}
    assert api.read("/v1/raw/tables", key)[0] == pending
    response = api.get("/v1/contracts/later", key)
    assert response.status_code == 400 and "not ready" in response.json()["detail"]


def test_a_weak_or_listed_etag_matches(sqlite_api):
    api, key, since = sqlite_api, estate(sqlite_api), sqlite_api.ago(days=1)
    etag = api.get("/v1/changes", key, since=since).headers["ETag"]
    response = api.get("/v1/changes", key, {"If-None-Match": f'"x", W/{etag}'}, since=since[:-1] + "+00:00")
    assert (response.status_code, response.content, response.headers["ETag"]) == (304, b"", etag)


def test_an_unreadable_store_is_a_503_until_it_is_back(sqlite_api, tmp_path):
    api, key, since = sqlite_api, estate(sqlite_api), sqlite_api.ago(days=1)
    store = tmp_path / "store"
    store.rename(tmp_path / "away")
    response = api.get("/v1/changes", key, since=since, category="property")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
    assert response.json()["detail"] == "Unable to validate category at this time. Please retry."
    assert api.get("/v1/raw/units", key).status_code == 503 and "away" not in response.text

    shutil.move(tmp_path / "away", store)
    assert api.read("/v1/raw/units", key)["total"] == 5
