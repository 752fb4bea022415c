"""`/_gapless/shape` on the wire. tests/clients runs the real clients against it."""

import json

import pytest

from gapless.api.styles import shape
from gapless.api.styles.sync_run import PageSize
from support.post_office import GRANTS, MAIL, MEMBERS, join, leave, post_office
from support.site import eventually

UP_TO_DATE = {"headers": {"control": "up-to-date"}}


class Stream:
    """A client as strict as any: it never takes an insert of a row that it has."""

    def __init__(self, api, key, table="mail", **filters):
        self.api, self.key, self.params = api, key, {"table": table, "offset": "-1", "log": "full", **filters}
        self.rows, self.refetches = {}, 0

    def get(self, **more):
        return self.api.get("/_gapless/shape", self.key, **{**self.params, **more})

    def page(self, **more):
        response = self.get(**more)
        headers = response.headers
        if response.status_code == 409:
            assert response.json() == [{"headers": {"control": "must-refetch"}}]
            assert headers["electric-handle"] != self.params["handle"]
            self.rows, self.refetches = {}, self.refetches + 1
            self.params |= {"offset": "-1", "handle": headers["electric-handle"]}
            return response
        assert response.status_code == 200, response.text
        assert headers["electric-offset"] != self.params["offset"] and headers["Cache-Control"] == "no-store"
        assert ("electric-up-to-date" in headers) == (UP_TO_DATE in response.json())
        if "live" not in more:
            self.types = {name: column["type"] for name, column in json.loads(headers["electric-schema"]).items()}
        self.params |= {"offset": headers["electric-offset"], "handle": headers["electric-handle"]}
        for message in response.json():
            if message["headers"].get("operation") == "insert":
                assert message["key"] not in self.rows
                self.rows[message["key"]] = message["value"]
            elif message != UP_TO_DATE:
                assert message["headers"] == {"operation": "delete"} and "id" in message["value"]
                self.rows.pop(message["key"], None)
        return response

    def sync(self):
        while "electric-up-to-date" not in self.page().headers:
            pass
        return sorted(self.rows.values(), key=lambda row: row["id"])

    def ids(self):
        return [int(row["id"]) for row in self.sync()]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(shape, "PAGE", PageSize(2))


def test_a_filtered_shape_follows_rows_and_memberships(api):
    stream = Stream(api, post_office(api), folder="in")
    assert stream.sync() == [{"id": "10", "box": "1", "folder": "in", "body": "a"}]
    api.source.execute(join(2), "UPDATE mail SET body = NULL WHERE id = 10")
    assert stream.ids() == [10, 20, 21, 22] and stream.sync()[0]["body"] is None
    api.source.execute("UPDATE mail SET folder = 'out' WHERE id = 20", "UPDATE mail SET box = 1 WHERE id = 21")
    assert stream.ids() == [10, 21, 22]
    api.source.execute(leave(2))
    assert (stream.ids(), stream.refetches) == ([10, 21], 0)


def test_a_live_request_is_held_and_then_says_only_that_it_is_up_to_date(sqlite_api, monkeypatch):
    monkeypatch.setattr(shape, "LIVE_SECONDS", 0.3)
    stream = Stream(sqlite_api, post_office(sqlite_api))
    stream.sync()
    sqlite_api.source.execute("DELETE FROM mail WHERE id = 30")  # another owner's
    first, second = stream.page(live="true"), stream.page(live="true", cursor="1", replica="full")
    assert first.json() == second.json() == [UP_TO_DATE] and first.elapsed.total_seconds() >= 0.3
    assert first.headers["electric-cursor"] != second.headers["electric-cursor"]


def test_an_expiry_new_columns_another_owner_or_another_filter_make_the_client_start_again(sqlite_api):
    api = sqlite_api
    stream = Stream(api, post_office(api, MEMBERS + MAIL.replace("filters", 'columns = "all"\nfilters')))
    stream.sync()
    api.expire("mail")
    assert (stream.ids(), stream.refetches) == ([10], 1)

    def has_the_new_column():
        assert stream.sync()[0].get("seen") == "f"

    api.source.execute("ALTER TABLE mail ADD COLUMN seen boolean DEFAULT false")
    eventually(has_the_new_column)
    assert (stream.types["seen"], stream.refetches) == ("bool", 2)
    stream.key = api.key(owners={"user_id": "6"}, **GRANTS)
    assert (stream.ids(), stream.refetches) == ([20, 21, 22], 3)
    stream.params["folder"] = "out"
    assert (stream.ids(), stream.refetches) == ([], 4)
    assert stream.get(offset="0_0").status_code == stream.get(handle="\n").status_code == 409


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_values_are_the_text_that_postgres_prints(api):
    values = {
        "int8": "9007199254740993",
        "numeric": "12.50",
        "float8": "-Infinity",
        "bool": "t",
        "text": 'a "Z" é',
        "bytea": r"\x00ff",
        "date": "0044-03-15 BC",
        "time": "10:00:00.5",
        "timestamp": "2026-01-01 10:00:00",
        "timestamptz": "2026-01-01 10:00:00.25+00",
        "jsonb": '{"value": [1]}',
    }
    columns = ", ".join(f'"{name} é" {name}' for name in values)
    row = ", ".join(f"'{value}'" for value in values.values())
    api.source.execute(
        f"CREATE TABLE things (id integer PRIMARY KEY, tags text[], {columns})",
        f"INSERT INTO things VALUES (1, '{{a}}', {row})",
    )
    stream = Stream(api, api.serve("[tables.things]").key(raw=True), "things")
    assert stream.sync() == [{"id": "1", "tags": '["a"]', **{f"{name} é": value for name, value in values.items()}}]
    assert stream.types == {"id": "int8", "tags": "jsonb", **{f"{name} é": name for name in values}}


@pytest.mark.parametrize("position", [1, 5], ids=["on the first page", "on a later page"])
def test_a_sqlite_column_that_holds_several_types_goes_as_jsonb(sqlite_api, position):
    sqlite_api.source.execute(
        "CREATE TABLE stock (id integer PRIMARY KEY, amount integer)",
        "INSERT INTO stock VALUES (1, 1), (2, 2), (3, 3), (4, 4), (5, 5)",
        f"UPDATE stock SET amount = 'many' WHERE id = {position}",
    )
    stream = Stream(sqlite_api, sqlite_api.serve("[tables.stock]").key(raw=True), "stock")
    amounts = [json.loads(row["amount"]) for row in stream.sync()]
    assert amounts == ["many" if n == position else n for n in range(1, 6)]
    assert stream.types == {"id": "int8", "amount": "jsonb"}


def test_what_is_not_offered_is_refused_by_name(sqlite_api):
    stream = Stream(sqlite_api, post_office(sqlite_api))
    refused = {"log": "changes_only", "offset": "now", "live": "1", "fodler": "in"}
    refused |= dict.fromkeys(["where", "params[1]", "columns", "subset__limit", "live_sse"], "true")
    for name, value in {**refused, "experimental_live_sse": "true"}.items():
        response = stream.get(**{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert stream.get(offset="abc").json()["error"]["param"] == "handle"
    assert sqlite_api.get("/_gapless/shape", stream.key, offset="-1").json()["error"]["param"] == "table"
    assert stream.get(table="shares").status_code == 403
    assert stream.get(handle="any", expired_handle="old", **{"cache-buster": "1"}).status_code == 200


def test_a_browser_on_another_origin_can_read_the_headers(sqlite_api):
    key = post_office(sqlite_api, f'cors_origins = ["https://app.example.com"]\n{MEMBERS}{MAIL}')
    origin = {"Origin": "https://app.example.com"}
    headers = sqlite_api.get("/_gapless/shape", key, origin, table="mail", offset="-1").headers
    sent = {name for name in headers if name.startswith("electric-")}
    assert len(sent) == 5 and sent <= set(headers["Access-Control-Expose-Headers"].split(", "))
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    assert sqlite_api.http.options("/_gapless/sync", headers=origin | asking).status_code == 200
