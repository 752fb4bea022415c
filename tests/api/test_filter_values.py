"""A filter's value that no row can have is refused. An empty answer would pass for the truth."""

import json

import pytest

# For each column: its type, a value in SQL, and texts that no value of that type is spelled as.
COLUMNS = {
    "n": ("integer", "1", ["1,2", "", "1.5", "01", " 1", "null", "1e9999"]),
    "f": ("double precision", "1.5", ["1,5", "x"]),
    "d": ("numeric", "'NaN'", ["$1"]),
    "b": ("boolean", "true", ["yes", "2"]),
    "raw": ("bytea", "'ab'", ["YWI", "a b"]),
    "day": ("date", "'2030-01-31'", ["2030-02-31", "20300131", "today"]),
    "never": ("date", "'infinity'", []),
    "ancient": ("timestamp", "'0044-03-15 12:00 BC'", []),
    "hour": ("time", "'12:00:00.5'", ["noon"]),
    "moment": ("timestamptz", "'2030-01-31T12:00:00Z'", ["2030", "now"]),
    "parent": ("integer", "7", ["7", "par_", "par_7,par_8"]),
}


def test_each_type_takes_what_rows_show_and_refuses_the_rest(make_api):
    api = make_api("postgres")
    api.source.execute(
        f"CREATE TABLE t (id integer PRIMARY KEY, {', '.join(f'{name} {c[0]}' for name, c in COLUMNS.items())})",
        f"INSERT INTO t VALUES (1, {', '.join(column[1] for column in COLUMNS.values())})",
    )
    api.serve(f'[tables.t]\nfilters = {json.dumps([*COLUMNS])}\nprefixes = {{ parent = "par_" }}\nwatermark = {{}}')
    key = api.key(raw=True)
    [row] = api.read("/t", key)["data"]
    for name, (_, _, misfits) in COLUMNS.items():
        assert api.read("/t", key, **{name: str(row[name])})["data"] == [row]
        for text in misfits:
            response = api.get("/t", key, **{name: text})
            assert (response.status_code, response.json()["error"]["param"]) == (400, name), text


@pytest.mark.parametrize(("value", "status"), [("1,2", 400), ("1", 200)])
def test_every_style_refuses_it(sqlite_api, value, status):
    api = sqlite_api
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, n integer)")
    key = api.serve('[tables.t]\ncategory = "c"\nfilters = ["n"]\nwatermark = {}\nposition = {}').key(raw=True)
    responses = [
        api.get("/t", key, n=value),
        api.get("/t", key, n=value, updated_after=0),
        api.get("/v1/me/t/items", key, n=value),
        api.get("/v1/c/t", key, n=value),
        api.get("/_gapless/shape", key, n=value, table="t", offset="-1"),
        api.http.post("/_gapless/sync", json={"tables": {"t": {"filters": {"n": value}}}}, headers={"X-API-Key": key}),
    ]
    assert [response.status_code for response in responses] == [status] * 6


@pytest.mark.parametrize("engine", ["sqlite", "mariadb"])
def test_a_boolean_that_is_stored_as_an_integer_is_found_by_any_that_it_holds(make_api, engine):
    api = make_api(engine)
    api.source.execute("CREATE TABLE t (id integer PRIMARY KEY, state boolean)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    key = api.serve('[tables.t]\nfilters = ["state"]\nwatermark = {}').key(raw=True)
    assert [row["id"] for row in api.read("/t", key, state=2)["data"]] == [2]
    assert api.get("/t", key, state="1,2").status_code == 400
