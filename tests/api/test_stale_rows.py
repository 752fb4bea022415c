"""A row that cannot be published makes stale only the answers of those who may see it."""

import pytest

from gapless.status.collecting import collect
from support.sync_client import SyncClient

SETTINGS = """
    members = [{ table = "seats", owner_column = "team", member_column = "person" }]
    [tables.mail]
    owner_column = "team"
    category = "operations"
    fields.size = { sql = "abs(bytes)" }
    watermark = {}
    [tables.pings]
    owner_column = "team"
    watermark = {}
"""
SPOIL = f"UPDATE mail SET bytes = {-(2**63)}"  # no engine can take abs() of that


@pytest.fixture
def office(api):
    api.source.execute(
        "CREATE TABLE seats (team integer, person integer, PRIMARY KEY (team, person))",
        "CREATE TABLE mail (id integer PRIMARY KEY, team integer, bytes bigint)",
        "CREATE TABLE pings (id integer PRIMARY KEY, team integer)",
        "INSERT INTO seats VALUES (1, 10), (2, 20)",
        "INSERT INTO mail VALUES (1, 1, 1), (2, 2, 2), (3, 2, 3)",
    )
    return api.serve(SETTINGS)


def key_for(api, **owners):
    return api.key(
        owners={name: str(value) for name, value in owners.items()}, scopes=["*:read"], categories=["operations"]
    )


def is_stale(api, key):
    """Every way of asking must agree, and the other table is never stale."""
    feeds = {table["name"]: table["stale_since"] for table in api.read("/_gapless/feeds", key)["tables"]}
    pages = SyncClient(api, key, limit=1, mail={}, pings={}).sync()
    headers = [api.get(path, key).headers.get("Gapless-Stale-Since") for path in ("/mail", "/mail/1", "/pings")]
    assert headers == [feeds["mail"], feeds["mail"], None]
    assert all(page["stale"] == (["mail"] if feeds["mail"] else []) for page in pages)
    return bool(feeds["mail"])


def test_its_old_owner_its_new_one_their_members_and_raw_keys_are_told(office):
    told = [key_for(office, team=2), key_for(office, team=3), key_for(office, person=20), office.key(raw=True)]
    others = [key_for(office, team=1), key_for(office, person=10)]
    office.source.execute(f"{SPOIL}, team = 3 WHERE id = 2", "UPDATE mail SET bytes = 5 WHERE id = 1")

    assert [is_stale(office, key) for key in told + others] == [True] * 4 + [False] * 2
    assert office.read("/mail/1", others[0])["size"] == 5

    office.source.execute("UPDATE mail SET bytes = 7 WHERE id = 2")
    assert not any(is_stale(office, key) for key in told)


def test_a_checkpoint_from_meanwhile_gets_the_row_once_it_is_mended(office):
    client = SyncClient(office, key_for(office, team=2), mail={})
    office.source.execute(f"{SPOIL} WHERE id = 2", "UPDATE mail SET bytes = 30 WHERE id = 3")
    client.sync()
    assert [row["size"] for row in client.rows["mail"].values()] == [2, 30]

    office.source.execute("UPDATE mail SET bytes = 20 WHERE id = 2")
    assert client.sync()[0]["changes"]["mail"]["rows"] == [{"id": 2, "team": 2, "bytes": 20, "size": 20}]


@pytest.mark.parametrize(("mending", "size"), [("bytes = 20", 20), ("bytes = 2", 2)])
def test_a_new_member_waits_for_it_and_never_gets_what_was_overwritten(office, mending, size):
    old, new = key_for(office, person=20), key_for(office, person=10)
    client = SyncClient(office, new, mail={}, pings={})
    client.sync()
    office.source.execute(f"{SPOIL} WHERE id = 2", "INSERT INTO pings VALUES (1, 2)")
    office.source.execute("INSERT INTO seats VALUES (2, 10)")

    assert client.sync()[0]["stale"] == ["mail"]
    assert [*client.rows["mail"]] == [1]
    assert office.read("/mail/2", old)["size"] == 2
    assert office.get("/mail/2", new).status_code == 404
    for path in ("/mail", "/mail?updated_after=0", "/v1/operations/mail"):
        answer = office.get(path, new)
        assert "Gapless-Stale-Since" in answer.headers
        assert [row["id"] for row in answer.json()["data"]] == [1]

    office.source.execute(f"UPDATE mail SET {mending} WHERE id = 2")
    assert client.sync()[0]["stale"] == []
    assert {id_: row["size"] for id_, row in client.rows["mail"].items()} == {1: 1, 2: size, 3: 3}
    assert [*client.rows["pings"]] == [1]


def test_status_names_it(office):
    office.source.execute(f"{SPOIL} WHERE team = 2")
    office.get("/mail", office.key(raw=True))

    report = collect(office.site)
    [mail] = [table for table in report.tables if table.name == "mail"]
    assert [(row.key, row.owners) for row in mail.bad_rows] == [("2", ["2"]), ("3", ["2"])]
    assert report.problems[0].startswith("The row 2 of table 'mail' cannot be read: ")
