"""Going on from another API's watermarks and times, with `complete_since`; and the example that does so."""

import hashlib
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import gapless
from gapless.clock import SECOND
from support.hosted import Host
from support.site import eventually

EXAMPLE = Path(__file__).parents[2] / "examples/takeover"
SECRET = "acme_live_0123456789abcdef"


def example_settings():
    return (EXAMPLE / "gapless.toml").read_text().replace('source = "acme.db"', "")


def old_feed(database):
    """The feed that a team writes for itself."""

    def transactions(request):
        assert request.headers["X-API-Key"] == SECRET
        since, after = int(request.query_params["updated_after"]), int(request.query_params.get("starting_after", 0))
        names = ("id", "company_id", "booked_on", "cents", "status", "memo", "updated_at", "deleted")
        found = database.query(
            f"SELECT {', '.join(names[:-1])}, deleted_at IS NOT NULL FROM transactions"
            f" WHERE company_id = 7 AND updated_at >= {since} AND id > {after} ORDER BY id LIMIT 3"
        )
        rows = [dict(zip(names, row, strict=True), id=f"txn_{row[0]}", deleted=bool(row[-1])) for row in found[:2]]
        more, [(newest,)] = len(found) > 2, database.query("SELECT max(updated_at) FROM transactions")
        cursor = str(found[1][0]) if more else None
        return JSONResponse({"data": rows, "has_more": more, "next_cursor": cursor, "watermark": newest})

    return Starlette(routes=[Route("/transactions", transactions), Route("/up", lambda _: JSONResponse({}))])


class Customer:
    """It was written for the old feed, and has never heard of an expiry."""

    def __init__(self):
        self.watermark, self.copy = 0, {}

    def sync(self, http):
        """Returns how many rows came."""
        query, received = {"updated_after": self.watermark, "limit": 2}, 0
        while True:
            page = http.get("/transactions", params=query, headers={"X-API-Key": SECRET}).raise_for_status().json()
            for row in page["data"]:
                received += 1
                self.copy[row["id"]] = row["cents"], row["memo"]
                if row["deleted"]:
                    del self.copy[row["id"]]
            if not page["has_more"]:
                self.watermark = page["watermark"]
                return received
            query["starting_after"] = page["next_cursor"]


def test_an_unchanged_client_of_a_hand_written_feed_goes_on_and_ends_exact(sqlite_api):
    api, customer, yesterday = sqlite_api, Customer(), sqlite_api.now() // SECOND - 86400
    api.source.execute((EXAMPLE / "schema.sql").read_text().replace("PRAGMA journal_mode = WAL;", ""))
    add = "INSERT INTO transactions VALUES ({}, 7, '2025-06-01', 100, 'booked', NULL, {}, NULL)".format
    api.source.execute(*(add(n, yesterday) for n in range(5, 9)))

    def truth():
        live = api.source.query("SELECT id, cents, memo FROM transactions WHERE company_id = 7 AND deleted_at IS NULL")
        return {f"txn_{n}": (cents, memo) for n, cents, memo in live}

    with closing(Host(old_feed(api.source))) as old:
        old.wait_for("/up")
        customer.sync(old.http)
    assert (customer.copy, customer.watermark) == (truth(), yesterday)

    api.source.execute(
        add(9, yesterday + 5),
        f"UPDATE transactions SET deleted_at = {yesterday + 5}, updated_at = {yesterday + 5} WHERE id = 5",
        "UPDATE transactions SET cents = 101 WHERE id = 6",  # which the old feed would have missed
    )
    api.serve(example_settings())
    hashed = hashlib.sha256(SECRET.encode()).hexdigest()
    gapless.Keys(api.file).create("globex", sha256=hashed, owners={"company_id": 7}, scopes=["transactions:read"])
    api.source.execute("UPDATE transactions SET deleted_at = 1 WHERE id = 7")
    api.get("/_gapless/feeds", SECRET)
    api.travel(seconds=5)

    assert customer.sync(api.http) == 7
    assert customer.copy == truth() and {"txn_5", "txn_7"}.isdisjoint(customer.copy)
    api.source.execute("UPDATE transactions SET memo = 'Paid' WHERE id = 1")
    assert (customer.sync(api.http), customer.copy) == (1, truth())


def test_the_example_has_each_apis_paths_names_tombstones_and_error_codes(sqlite_api):
    api = sqlite_api
    api.source.execute((EXAMPLE / "schema.sql").read_text().replace("PRAGMA journal_mode = WAL;", ""))
    api.serve(example_settings())
    company = api.key(owners={"company_id": "7"}, scopes=["transactions:read", "transactions:write", "mail:read"])
    user, raw = api.key(owners={"user_id": "1"}, scopes=["mail:read"]), api.key(raw=True)

    def code(path, key, **params):
        return api.get(path, key, **params).json()["error"]["code"]

    [tombstone] = api.read("/transactions", company, updated_after=1750000000, status="pending")["data"]
    assert list(tombstone) == ["id", "company_id", "booked_on", "cents", "status", "memo", "deleted", "updated_at"]
    assert (tombstone["id"], tombstone["memo"], tombstone["deleted"]) == ("txn_2", "A duplicate", True)
    assert [row["id"] for row in api.read("/transactions", company, end_date="2025-05-31")["data"]] == ["txn_1"]
    patched = api.http.patch("/transactions/txn_1", json={"memo": "Rent"}, headers={"X-API-Key": company})
    assert patched.json()["memo"] == "Rent"
    assert [code(f"/transactions/txn_{n}", company) for n in (2, 3)] == ["resource_missing"] * 2
    assert code("/transactions", company, updated_after=1700000000) == "sync_window_expired"
    assert code("/transactions", user) == "insufficient_scope"

    changes = api.read("/v1/me/mail/changes", user, since=api.ago(days=1))["data"]
    message = {"object": "mail_message", "id": 31, "folder": "archive", "is_read": True}
    assert (changes["object"], changes["updated"], changes["deleted"]) == ("mail_changes", [message], [12])
    assert api.read("/v1/me/mail/messages", user)["data"] == [message]
    assert code("/v1/me/mail/messages", company) == "mailbox_not_permitted"

    urls = {table["endpoint_url"] for table in api.read("/v1/changes", raw, since=api.ago(days=1))}
    assert {"/v1/property/buildings", "/v1/raw/erp__ledger"} <= urls
    assert api.read("/v1/property/buildings", api.key(categories=["property"]), city="Ghent")["total"] == 1


def bills(api, more="", top=""):
    """Of org 7, bill 1 is live and 2 is deleted. Returns the settings, which vouch for the last 30 days."""
    api.source.execute(
        "CREATE TABLE bills (id integer PRIMARY KEY, org integer, cents integer, gone integer)",
        "INSERT INTO bills VALUES (1, 7, 10, 0), (2, 7, 20, 1), (3, 8, 30, 1), (4, NULL, 40, 1)",
        "CREATE TABLE staff (org integer, person integer, PRIMARY KEY (org, person))",
        "INSERT INTO staff VALUES (7, 1)",
    )
    return f"""{top}
        [tables.bills]
        owner_column = "org"
        deleted_when = "gone = 1"
        watermark = {{}}
        position = {{}}
        {more}
        complete_since = "{api.ago(days=30)}"
    """


def org(api, value="7"):
    return api.key(owners={"org": value}, scopes=["bills:read"])


def follow(api, key, days=1):
    """What a watermark, and a time, of so many days ago bring: the live and the deleted ids, or an error's code."""
    by_watermark = api.get("/bills", key, updated_after=api.now() // SECOND - days * 86400).json()
    by_time = api.get("/v1/me/bills/changes", key, since=api.ago(days=days)).json()
    if "error" in by_watermark:
        assert by_time["error"]["code"] == by_watermark["error"]["code"]
        return by_time["error"]["code"]
    ids = [sorted(row["id"] for row in by_watermark["data"] if row["deleted"] is gone) for gone in (False, True)]
    assert ids == [sorted(row["id"] for row in by_time["data"]["updated"]), sorted(by_time["data"]["deleted"])]
    return ids


@pytest.mark.parametrize(
    ("api", "capture"),
    [*product(["sqlite", "postgres", "mariadb"], ["", 'poll = "0.1s"']), ("postgres", 'capture = "log"')],
    indirect=["api"],
)
def test_each_owner_gets_its_own_deletions_even_of_rows_that_no_pass_saw_live(api, capture):
    key = org(api.serve(bills(api, top=capture)))

    assert follow(api, key) == [[1], [2]]
    assert follow(api, org(api, "8")) == [[], [3]]
    assert follow(api, api.key(raw=True)) == [[1], [2, 3, 4]]
    assert follow(api, key, days=31) == "sync_window_expired"
    assert all("cents" not in row for row in api.read("/bills", key, updated_after=0)["data"] if row["deleted"])

    # The old API may still be serving, and may have sent bill 5 in between.
    api.source.execute("INSERT INTO bills VALUES (5, 7, 50, 1)", "UPDATE bills SET gone = 0 WHERE id = 2")

    def has_both():
        assert follow(api, key) == [[1, 2], [5]]

    eventually(has_both)
    assert api.read("/v1/raw/bills", api.key(raw=True))["total"] == 2


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_a_deleted_row_that_cannot_be_rendered_gets_a_bare_tombstone_and_is_no_fault(api):
    key = org(api.serve(bills(api, 'tombstones = "row"\nfields.share = { sql = "100 / (cents - 20)" }')))

    assert follow(api, key) == [[1], [2]]
    answer = api.get("/bills", api.key(raw=True), updated_after=0)
    assert {row["id"]: row.get("share") for row in answer.json()["data"]} == {1: -10, 2: None, 3: 10, 4: 5}
    assert "Gapless-Stale-Since" not in answer.headers


@pytest.mark.parametrize("deletion", ['deleted_with = "bill"', 'deleted_when = "bill.gone = 1"'])
def test_rows_that_went_with_their_parent_get_tombstones_too(sqlite_api, deletion):
    api, settings = sqlite_api, bills(sqlite_api)
    api.source.execute(
        "CREATE TABLE lines (id integer PRIMARY KEY, bill integer REFERENCES bills)",
        "INSERT INTO lines VALUES (10, 1), (20, 2), (30, 3)",
    )
    lines = f'owner_column = "bill.org"\n{deletion}\ncomplete_since = "{api.ago(days=30)}"\nwatermark = {{}}'
    key = api.serve(f"{settings}\n[tables.lines]\n{lines}").key(owners={"org": "7"}, scopes=["lines:read"])

    rows = api.read("/lines", key, updated_after=api.now() // SECOND - 86400)["data"]
    assert [(row["id"], row["deleted"]) for row in rows] == [(10, False), (20, True)]


def test_it_can_be_set_late_and_removed_and_no_checkpoint_expires(sqlite_api):
    api, settings = sqlite_api, bills(sqlite_api)
    without = settings.partition("complete_since")[0]
    key = org(api.serve(without))
    mark = api.read("/bills", key, updated_after=0)
    assert api.get("/bills", key, updated_after=mark["watermark"] - 86400).status_code == 400

    assert follow(api.serve(settings), key) == [[1], [2]]

    api.serve(without)
    assert api.get("/bills", key, updated_after=mark["watermark"] - 86400).status_code == 400
    page = api.read("/bills", key, updated_after=mark["watermark"], checkpoint=mark["checkpoint"])
    assert [(row["id"], row["deleted"]) for row in page["data"]] == [(2, True)]


@pytest.mark.parametrize("end", ["retention", "expire"])
def test_it_ends_when_deletions_may_be_forgotten(sqlite_api, end):
    api = sqlite_api
    key, watermark = org(api.serve(bills(api, 'retention = "10d"'))), api.now() // SECOND - 86400
    api.travel(days=9)
    assert len(api.read("/bills", key, updated_after=watermark)["data"]) == 2

    if end == "retention":
        api.travel(days=2)
    else:
        api.expire("bills")
    assert api.get("/bills", key, updated_after=watermark).json()["error"]["code"] == "sync_window_expired"


@pytest.mark.parametrize("late", [False, True])
def test_a_member_starts_again_and_hears_of_no_row_deleted_before_it_joined(sqlite_api, late):
    api = sqlite_api
    members = '[[members]]\ntable = "staff"\nowner_column = "org"\nmember_column = "person"'
    settings = bills(api, 'tombstones = "row"', members)
    member = api.serve(settings.partition("complete_since")[0] if late else settings).key(
        owners={"person": "1"}, scopes=["bills:read"]
    )
    if late:
        api.read("/bills", member, updated_after=0)
        api.serve(settings)

    assert follow(api, member) == "sync_window_expired"
    assert [row["id"] for row in api.read("/bills", member, updated_after=0)["data"]] == [1]
    assert follow(api, org(api)) == ("sync_window_expired" if late else [[1], [2]])


def test_under_rules_only_those_who_could_see_the_row_are_told(sqlite_api):
    api = sqlite_api
    rules = 'visible_to = [{ owner_column = "org", when = "cents < 30" }, { owner_column = "cents" }]'
    api.serve(bills(api).replace('owner_column = "org"', rules))

    assert follow(api, org(api)) == [[1], [2]]
    assert follow(api, org(api, "8")) == [[], []]
    assert follow(api, api.key(owners={"org": "7", "cents": ["20", "30"]}, scopes=["bills:read"])) == [[1], [2, 3]]
    assert follow(api, api.key(raw=True)) == [[1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("ours", "others"),
    [
        ('from = "issue"\ndeleted_when = "NOT is_pull"', ""),
        ('from = "issue"\ndeleted_when = "NOT is_pull"', "[tables.issue]"),
        ('deleted_when = "is_pull"', '[tables.pulls]\nfrom = "main.ours"\ndeleted_when = "NOT is_pull"'),
        ('deleted_when = "is_draft"', '[tables.for_staff]\nfrom = "ours"'),
        ('deleted_with = "issue_id"', '[tables.pulls]\nfrom = "issue"\ndeleted_when = "NOT is_pull"'),
    ],
)
def test_it_is_refused_where_rows_may_only_belong_to_another_variant(tmp_path, ours, others):
    (file := tmp_path / "gapless.toml").write_text(
        f'source = "a.db"\n{others}\n[tables.ours]\nwatermark = {{}}\ncomplete_since = 2020-01-01T00:00:00Z\n{ours}'
    )
    with pytest.raises(gapless.ConfigError, match="Table 'ours' cannot have `complete_since`"):
        gapless.create_app(file)


def test_a_shape_whose_rules_choose_its_rows_tells_only_of_those(sqlite_api):
    api = sqlite_api
    settings = bills(api).replace(
        'owner_column = "org"', 'visible_to = [{ owner_column = "org", when = "cents < 20" }]'
    )
    large = settings.replace("[tables.bills]", '[tables.large]\nfrom = "bills"').replace("<", ">=")
    key = api.serve(settings + large).key(owners={"org": "7"}, scopes=["bills:read", "large:read"])

    assert follow(api, key) == [[1], []]
    rows = api.read("/large", key, updated_after=api.now() // SECOND - 86400)["data"]
    assert [(row["id"], row["deleted"]) for row in rows] == [(2, True)]
