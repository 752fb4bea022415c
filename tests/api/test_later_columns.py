from pathlib import Path

import pytest

from gapless.commands.check import check
from gapless.status.collecting import collect
from support.site import eventually

OWNED = '[tables.orders]\nowner_column = "org"\nwatermark = {}\n'
SHARED = "[tables.orders]\nshared = true\nwatermark = {}\n"
ADD_TOKEN = "ALTER TABLE orders ADD COLUMN token varchar(9) DEFAULT 'SECRET'"


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def api(request, make_api):
    return make_api(request.param)


def shop(api, settings=OWNED):
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, org integer, note text, margin integer)",
        "INSERT INTO orders VALUES (1, 7, 'a', 5)",
    )
    return api.serve(settings).key(owners={"org": "7"}, scopes=["orders:read", "orders:write"])


def columns(api, key):
    """Once the table is up to date."""

    def read():
        response = api.get("/orders/1", key)
        assert response.status_code == 200 and "Gapless-Stale-Since" not in response.headers
        return response.json().keys() - {"id", "org", "deleted", "updated_at"}

    return eventually(read)


def status(api):
    return collect(api.site)


def test_a_later_column_stays_private_and_sends_nothing_and_status_names_it(api):
    key = shop(api, OWNED + 'hidden = ["margin"]')
    page = api.read("/orders", key, updated_after=0)
    api.source.execute(ADD_TOKEN, "ALTER TABLE orders ADD COLUMN deleted integer")  # which would clash with the feed's

    assert columns(api, key) == {"note"}
    assert api.read("/orders", key, updated_after=page["watermark"], checkpoint=page["checkpoint"])["data"] == []
    assert not any("token" in api.get(path, key).text for path in ("/openapi.json", "/_gapless/feeds"))
    report = status(api)
    assert report.ok and report.tables[0].private_columns == ["token", "deleted"]
    assert any("'token', 'deleted'" in warning for warning in report.warnings)


def test_restarts_and_other_settings_leave_it_private_until_it_is_asked_for(sqlite_api):
    api = sqlite_api
    key = shop(api, OWNED + 'hidden = ["margin"]')
    api.close()
    api.source.execute(ADD_TOKEN)
    for settings, expected in [
        (OWNED + 'hidden = ["margin"]', {"note"}),
        (OWNED + 'hidden = ["margin"]\nfilters = ["note"]', {"note"}),
        (SHARED + 'hidden = ["margin"]', {"note"}),
        (OWNED, {"note", "margin"}),
        (OWNED + 'columns = "all"\nhidden = ["note"]', {"margin", "token"}),
        (OWNED, {"note", "margin", "token"}),
    ]:
        assert columns(api.serve(settings), key) == expected, settings


@pytest.mark.parametrize(
    "settings",
    [OWNED + 'filters = ["token"]', OWNED + 'strings = ["token"]', OWNED.replace("{}", '{ writable = ["token"] }')],
)
def test_a_setting_that_needs_a_later_column_publishes_it(sqlite_api, settings):
    key = shop(sqlite_api)
    sqlite_api.source.execute(ADD_TOKEN, "ALTER TABLE orders ADD COLUMN other text")
    assert columns(sqlite_api.serve(settings), key) == {"note", "margin", "token"}


def test_hiding_it_ends_the_warning(sqlite_api):
    key = shop(sqlite_api)
    sqlite_api.source.execute(ADD_TOKEN)
    assert columns(sqlite_api.serve(OWNED + 'hidden = ["token"]'), key) == {"note", "margin"}
    assert not status(sqlite_api).warnings


def test_a_renamed_column_is_a_later_one_and_a_replaced_one_is_not(api):
    key = shop(api, SHARED)
    api.source.execute("ALTER TABLE orders RENAME COLUMN note TO remark")
    assert columns(api, key) == {"margin"}
    api.source.execute("ALTER TABLE orders ADD COLUMN note text")
    assert columns(api, key) == {"margin", "note"}


def test_a_renamed_key_stops_the_table_and_names_the_way_on(sqlite_api):
    api = sqlite_api
    key = shop(api)
    api.source.execute("ALTER TABLE orders RENAME COLUMN id TO number")
    assert "pk =" in status(api).problems[0]
    assert columns(api.serve(OWNED + 'pk = ["number"]'), key) == {"number", "note", "margin"}


@pytest.mark.parametrize("settings", ["[tables.orders.watermark]", OWNED + 'columns = "all"'])
def test_later_columns_are_published_if_no_customer_reads_the_table_or_that_is_asked_for(sqlite_api, settings):
    shop(sqlite_api, settings)
    sqlite_api.source.execute(ADD_TOKEN)
    assert "token" in columns(sqlite_api, sqlite_api.key(raw=True))


@pytest.mark.parametrize("poll", ["", 'poll = "1s"\n'])
def test_no_style_and_no_answer_to_a_patch_has_a_later_column(api, poll):
    feeds = 'category = "shop"\nposition = {}\nwatermark = { writable = ["note"] }'
    shop(api, OWNED.replace("watermark = {}", poll + feeds))
    key = api.key(owners={"org": "7"}, scopes=["orders:read", "orders:write"], categories=["shop"])
    api.source.execute(ADD_TOKEN)

    answers = [
        api.http.patch("/orders/1", headers={"X-API-Key": key}, json={"note": "patched"}),
        api.http.post("/_gapless/sync", headers={"X-API-Key": key}, json={"tables": {"orders": {}}}),
        api.get("/_gapless/shape", key, table="orders", offset=-1),
        api.get("/v1/me/orders/items", key),
        api.get("/v1/shop/orders", key),
    ]
    for answer in answers:
        assert "patched" in answer.text and "token" not in f"{answer.headers} {answer.text}"
    found = check(api.config, api.site.source)
    assert found.misfits == found.warnings == []


def test_a_table_whose_file_in_the_store_is_lost_keeps_its_columns(sqlite_api):
    api = sqlite_api
    key = shop(api)
    api.close()
    api.source.execute(ADD_TOKEN)
    for file in Path(api.config.store).glob("table-orders-*"):
        file.unlink()
    assert columns(api.serve(OWNED), key) == {"note", "margin"}
