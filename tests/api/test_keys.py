"""Keys that an application manages: over HTTP with an admin key, and from Python."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

import gapless
from support.site import eventually

SETTINGS = """
[webhooks]
allow_private = true
[tables.bills]
owner_column = "org"
[tables.bills.watermark]
writable = ["note"]
[tables.staff.position]
"""
ACME = {"name": "acme", "owners": {"org": 7}, "scopes": ["*:read"]}


class Dashboard:
    def __init__(self, api):
        api.source.execute(
            "CREATE TABLE bills (id integer PRIMARY KEY, org integer, note text)",
            "INSERT INTO bills VALUES (1, 7, ''), (2, 8, '')",
            "CREATE TABLE staff (id integer PRIMARY KEY)",
        )
        self.api = api.serve(SETTINGS)
        self.secret = api.key("dashboard", admin=True)

    def send(self, method, path="", body=None, status=200, **params):
        headers = {"X-API-Key": self.secret}
        response = self.api.http.request(method, f"/_gapless/keys{path}", json=body, params=params, headers=headers)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def create(self, **settings):
        return self.send("POST", body=ACME | settings, status=201)["secret"]


def becomes(api, secret, status):
    def check():
        assert api.get("/bills", secret).status_code == status

    eventually(check)


def test_a_dashboard_takes_a_key_from_creation_to_deletion(api):
    dashboard = Dashboard(api)
    made = dashboard.send("POST", body=ACME | {"expires": "2999-01-31"}, status=201)
    secret = made.pop("secret")
    assert made == {
        "name": "acme",
        "type": "transformed",
        "state": "active",
        "owners": {"org": "7"},
        "scopes": ["*:read"],
        "categories": [],
        "tables": [],
        "expires": "2999-01-31T00:00:00Z",
        "rate_limit": 2500,
        "webhook": None,
        "last_request": None,
    }
    assert [row["id"] for row in api.read("/bills", secret)["data"]] == [1]
    assert dashboard.send("GET", "/acme")["last_request"]
    assert dashboard.send("POST", body=ACME, status=409)["error"]["code"] == "already_exists"

    changed = dashboard.send("PATCH", "/acme", {"disabled": True, "expires": None, "rate_limit": None})
    assert (changed["state"], changed["expires"], changed["rate_limit"]) == ("disabled", None, None)
    becomes(api, secret, 401)
    dashboard.send("PATCH", "/acme", {"disabled": False})
    becomes(api, secret, 200)

    dashboard.send("DELETE", "/acme", status=204)
    becomes(api, secret, 401)
    dashboard.send("GET", "/acme", status=404)


def test_the_scope_for_all_feeds_keeps_to_its_owners_and_writes_nothing(sqlite_api):
    secret = Dashboard(sqlite_api).create()
    assert sqlite_api.get("/v1/me/staff/items", secret).status_code == 403
    assert sqlite_api.http.patch("/bills/1", json={"note": "x"}, headers={"X-API-Key": secret}).status_code == 403


def test_an_old_secret_works_until_its_grace_ends_and_shares_the_rate_and_checkpoints(api):
    dashboard = Dashboard(api)
    first = dashboard.create()
    run = api.read("/bills", first, updated_after=0)
    # The dashboard loses the answer, and tries again. The customer still holds the first secret.
    lost, new = (dashboard.send("POST", "/acme/rotate", {"grace": "10m"})["secret"] for _ in range(2))

    answers = [
        api.get("/bills", secret, updated_after=run["watermark"], checkpoint=run["checkpoint"])
        for secret in (first, lost, new)
    ]
    assert [(a.json()["data"], a.headers["X-RateLimit-Remaining"]) for a in answers] == [
        ([], "2498"),
        ([], "2497"),
        ([], "2496"),
    ]
    api.travel(seconds=601)
    becomes(api, first, 401)
    assert [api.get("/bills", secret).status_code for secret in (lost, new)] == [401, 200]


def test_a_rotation_with_no_grace_or_a_deletion_ends_every_earlier_secret(api):
    dashboard = Dashboard(api)
    first = dashboard.create()
    second = dashboard.send("POST", "/acme/rotate", {"grace": "30d"})["secret"]
    third = dashboard.send("POST", "/acme/rotate")["secret"]
    assert [api.get("/bills", secret).status_code for secret in (first, second, third)] == [401, 401, 200]

    dashboard.send("POST", "/acme/rotate", {"grace": "30d"})
    dashboard.send("DELETE", "/acme", status=204)
    dashboard.create(owners={"org": 8})
    becomes(api, third, 401)


def test_simultaneous_rotations_each_give_a_secret_that_works(api):
    dashboard = Dashboard(api)
    secrets = [dashboard.create()]
    with ThreadPoolExecutor(4) as threads:
        secrets += threads.map(lambda _: dashboard.send("POST", "/acme/rotate", {"grace": "1h"})["secret"], range(8))
    assert {api.get("/bills", secret).status_code for secret in secrets} == {200}


def test_an_admin_key_reads_no_rows_and_can_neither_make_nor_see_a_raw_or_admin_key(sqlite_api):
    api, dashboard = sqlite_api, Dashboard(sqlite_api)
    raw = api.key("operator", raw=True)
    for body in ({"type": "raw"}, {"type": "admin"}, {"raw": True}, {"admin": True}):
        dashboard.send("POST", body={"name": "mine", **body}, status=400)
    customer = dashboard.create()
    for body in ({"type": "raw"}, {"raw": True}, {"admin": True}, {"owners": {}}, {"id": "x"}, {"name": "x"}):
        dashboard.send("PATCH", "/acme", body, status=400)
    for name in ("operator", "dashboard"):
        for method, part, body in (
            ("GET", "", None),
            ("PATCH", "", {"rate_limit": 1}),
            ("DELETE", "", None),
            ("POST", "/rotate", None),
            ("PUT", "/webhook", {"url": api.url}),
            ("DELETE", "/webhook", None),
        ):
            dashboard.send(method, f"/{name}{part}", body, status=404)

    assert [key["name"] for key in dashboard.send("GET")["data"]] == ["acme"]
    assert [api.get("/_gapless/keys", key).status_code for key in (raw, customer, None)] == [403, 403, 401]
    paths = ("/bills", "/v1/me/staff/items", "/v1/raw/staff", "/_gapless/metrics", "/_gapless/status")
    assert {api.get(path, dashboard.secret).status_code for path in paths} == {403}


def test_keys_are_listed_by_owner_in_pages(api):
    dashboard = Dashboard(api)
    for n in range(7):
        dashboard.create(name=f"key {n}", owners={"org": [7, 9] if n == 1 else 7 + n % 2})

    first = dashboard.send("GET", owner="org=7", limit=3)
    rest = dashboard.send("GET", owner="org=7", limit=2, starting_after=first["next_cursor"])

    assert [key["name"] for key in first["data"] + rest["data"]] == ["key 0", "key 1", "key 2", "key 4", "key 6"]
    assert first["data"][1]["owners"] == {"org": ["7", "9"]}
    assert (first["has_more"], rest["has_more"], rest["next_cursor"]) == (True, False, None)


def test_any_name_can_be_put_in_a_path(sqlite_api):
    dashboard = Dashboard(sqlite_api)
    for name in ("a", "a/webhook", "webhook", "caf\xe9 100%?#"):
        dashboard.create(name=name)
    for name in ("a/webhook", "webhook", "caf\xe9 100%?#"):
        assert dashboard.send("POST", f"/{quote(name, safe='')}/rotate")["name"] == name
        dashboard.send("DELETE", f"/{quote(name, safe='')}", status=204)
    assert [key["name"] for key in dashboard.send("GET")["data"]] == ["a"]


def test_a_bad_field_is_named_and_makes_no_key(api):
    dashboard = Dashboard(api)
    bad = {
        "name": [None, "", " ", "x" * 201, "a\0", 7, ".."],
        "owners": [[], "org=7", {"org": None}, {"org": ""}, {"org": []}, {"org": True}, {"org": 1.5}, {"": 1}],
        "scopes": ["bills:read", ["bills"], [1], None],
        "tables": [["bill"]],
        "expires": ["soon", 7, "2030-13-01"],
        "rate_limit": [0, -1, "9", True, 10**20],
        "scope": [[]],
    }
    for field, values in bad.items():
        for value in values:
            assert dashboard.send("POST", body=ACME | {field: value}, status=400)["error"]["param"] == field, value
    for content in (b"[]", b"{", b"\xff", b'{"owners":' + b"[" * 100_000):
        assert (
            api.http.post("/_gapless/keys", content=content, headers={"X-API-Key": dashboard.secret}).status_code == 400
        )
    dashboard.send("GET", "/a%00", status=404)
    dashboard.send("GET", "/a/rotate", status=405)
    assert dashboard.send("GET")["data"] == []


def test_each_change_is_logged_with_who_made_it_and_no_secret(sqlite_api, caplog):
    dashboard = Dashboard(sqlite_api)
    caplog.set_level(logging.INFO, "gapless")
    secrets = [dashboard.secret, dashboard.create(), dashboard.send("POST", "/acme/rotate")["secret"], "t0ken"]
    secrets.append(dashboard.send("PUT", "/acme/webhook", {"url": f"{sqlite_api.url}/t0ken"})["secret"])
    dashboard.send("DELETE", "/acme/webhook", status=204)
    dashboard.send("PATCH", "/acme", {"disabled": True})
    dashboard.send("DELETE", "/acme", status=204)

    lines = [line for line in caplog.messages if line.startswith("Key 'acme' was")]
    assert len(lines) == 6 and all("by the admin key 'dashboard' in req_" in line for line in lines)
    assert not [secret for secret in secrets if secret in caplog.text]


def test_python_manages_keys_of_every_type(api):
    Dashboard(api)
    keys = gapless.Keys(api.file)
    keys.create("operator", type="raw", rate_limit=None)
    old = keys.create("acme", owners={"org": 7}, scopes=["bills:read"], expires=timedelta(days=9))
    new = keys.rotate("acme", grace=timedelta(hours=1))
    assert [api.get("/bills", secret).status_code for secret in (old, new)] == [200, 200]

    keys.update("acme", expires=datetime(2020, 1, 1, tzinfo=UTC))
    [acme] = keys.list(owners={"org": 7})
    assert acme == keys.get("acme") and isinstance(acme, gapless.KeyInfo)
    assert (acme.state, acme.expires.year) == ("expired", 2020)
    assert [key.type for key in keys.list()] == ["transformed", "admin", "raw"]

    keys.delete("acme")
    with pytest.raises(gapless.ConfigError, match="no key named 'acme'"):
        keys.enable("acme")
    with pytest.raises(gapless.ConfigError, match="name: Must be text"):
        keys.get(7)
    with pytest.raises(gapless.ConfigError, match="An admin key reads no rows"):
        keys.update("dashboard", scopes=["*:read"])
