import random
import re
import time
from email.utils import parsedate_to_datetime

import pytest

SETTINGS = """
[tables.files]
category = "docs"
owner_column = "folder_id.team"
hidden = ["checksum"]
tombstones = "row"
filters = ["size"]
[tables.files.watermark]
[tables.files.position]

[tables.folders]
owner_column = "team"
[tables.folders.watermark]

[tables.tags]
category = "docs"
shared = true
[tables.tags.position]

[tables.audit]
category = "docs"
[tables.audit.watermark]
"""
SCOPES = ["files:read", "tags:read", "audit:read"]


def drive(api):
    api.source.execute(
        "CREATE TABLE folders (id integer PRIMARY KEY, team text)",
        "INSERT INTO folders VALUES (1, 'red'), (2, 'blue'), (3, 'green'), (4, NULL)",
        "CREATE TABLE files (id integer PRIMARY KEY, folder_id int REFERENCES folders, size int, checksum text)",
        "INSERT INTO files VALUES " + ", ".join(f"({n}, {n % 4 + 1}, {n % 3}, 'PRIVATE')" for n in range(20)),
        "CREATE TABLE tags (id integer PRIMARY KEY)",
        "CREATE TABLE audit (id integer PRIMARY KEY)",
    )
    api.serve(SETTINGS)


def team(api, name):
    return api.key(owners={"team": name}, categories=["docs"], scopes=SCOPES)


def test_one_rule_decides_for_every_style(sqlite_api):
    api = sqlite_api
    drive(api)
    paths = {
        "files": ["/v1/docs/files", "/files", "/files/0", "/v1/me/files/items"],
        "tags": ["/v1/docs/tags", "/v1/me/tags/items"],
        "audit": ["/v1/docs/audit", "/audit"],
        "folders": ["/v1/raw/folders", "/folders"],
    }
    for key, allowed in [
        (api.key(raw=True), ["files", "folders", "tags", "audit"]),
        (team(api, "red"), ["files", "tags"]),
        (api.key(owners={"user": "red"}, categories=["docs"], scopes=SCOPES), ["tags"]),
        (api.key(tables=["files", "folders", "tags", "audit"], scopes=SCOPES), ["tags", "audit"]),
        (api.key(owners={"team": "red"}), []),
    ]:
        for table, routes in paths.items():
            assert {api.get(path, key).status_code for path in routes} == {200 if table in allowed else 403}
        assert [table["name"] for table in api.read("/_gapless/feeds", key)["tables"]] == allowed
        described = api.get("/openapi.json", key).text
        assert [table for table in paths if f"/{table}" in described] == [t for t in paths if t in allowed]
        assert "checksum" not in described


def test_a_row_with_no_owner_belongs_to_no_one(api):
    drive(api)
    assert [api.read("/files", team(api, name))["data"] for name in ("None", "null", "")] == [[], [], []]


def test_a_row_that_goes_round_the_owners_is_one_row_to_a_raw_key(api):
    drive(api)
    raw, red, blue = api.key(raw=True), team(api, "red"), team(api, "blue")

    def versions(key):
        return [
            (r["folder_id"], r["deleted"]) for r in api.read("/files", key, updated_after=0)["data"] if r["id"] == 0
        ]

    for statement, expected in [
        ("UPDATE files SET folder_id = 2 WHERE id = 0", ([(2, False)], [(1, True)], [(2, False)])),
        ("DELETE FROM files WHERE id = 0", ([(2, True)], [(1, True)], [(2, True)])),
        ("INSERT INTO files VALUES (0, 4, 0, '')", ([(4, False)], [(1, True)], [(2, True)])),
        ("UPDATE files SET folder_id = 1 WHERE id = 0", ([(1, False)], [(1, False)], [(2, True)])),
    ]:
        api.source.execute(statement)
        assert (versions(raw), versions(red), versions(blue)) == expected


def test_tombstones_do_not_cross_to_a_new_owner_column(api):
    drive(api)
    api.source.execute("DELETE FROM files WHERE id = 0")
    api.read("/files", team(api, "red"))
    api.serve(SETTINGS.replace("folder_id.team", "checksum"))
    assert api.read("/files", api.key(owners={"checksum": "red"}, scopes=SCOPES), updated_after=0)["data"] == []


def test_a_newly_hidden_column_is_withheld_until_it_can_be_removed(api):
    drive(api)
    key = team(api, "red")
    api.source.execute("ALTER TABLE files RENAME TO away")
    api.serve(SETTINGS.replace('["checksum"]', '["checksum", "size"]').replace('filters = ["size"]', ""))
    for path in ("/files", "/files/0", "/v1/docs/files", "/v1/me/files/items"):
        assert api.get(path, key).status_code == 503
    assert "size" not in api.get("/_gapless/feeds", key).text + api.get("/openapi.json", key).text


@pytest.mark.parametrize("seed", [1, 2])
def test_whatever_other_owners_write_nothing_that_one_owner_reads_changes(api, seed):
    drive(api)
    key, since, dice = team(api, "red"), api.ago(days=1), random.Random(seed)
    start = api.read("/files", key, updated_after=0, limit=2)
    cursor = api.read("/v1/docs/files", key, limit=2)["next_cursor"]
    requests = [
        ("/files", {}),
        ("/files", {"size": 1}),
        ("/files", {"updated_after": 0}),
        ("/files", {"updated_after": 0, "starting_after": start["next_cursor"]}),
        ("/files", {"updated_after": start["watermark"], "checkpoint": start["checkpoint"]}),
        ("/v1/docs/files", {"limit": 2}),
        ("/v1/docs/files", {"size": 1}),
        ("/v1/docs/files", {"cursor": cursor}),
        ("/v1/changes", {"since": since}),
        ("/v1/me/files/changes", {"since": since, "limit": 2}),
        ("/v1/me/files/items", {"limit": 2}),
        ("/_gapless/feeds", {}),
        *((f"/files/{n}", {}) for n in (0, 1, 21)),
        *(("/files", {"starting_after": n}) for n in (1, 21)),
    ]

    def everything():
        """With the time of day, and all of a token but its length, left out."""
        responses = [api.get(path, key, **params) for path, params in requests]
        texts = (re.sub(r'"watermark":\d+|req_\w+', "", response.text) for response in responses)
        masked = [re.sub(r"[\w-]{40,}", lambda token: str(len(token[0])), text) for text in texts]
        return masked, [(response.status_code, response.headers.get("ETag")) for response in responses]

    before = everything()
    for _ in range(8):
        row, folder = dice.choice([n for n in range(1, 30) if n % 4]), dice.choice([2, 3, 4])
        writes = [
            f"DELETE FROM files WHERE id = {row}",
            f"INSERT INTO files VALUES ({row}, {folder}, 1, 'x') ON CONFLICT (id) DO UPDATE SET folder_id = {folder}",
            f"UPDATE files SET size = size + 1 WHERE folder_id = {folder}",
            f"UPDATE folders SET team = '{dice.choice(['blue', 'green', 'RED'])}' WHERE id = {folder}",
            f"UPDATE files SET checksum = '{row}'",
        ]
        api.source.execute(*dice.sample(writes, 3))
        api.travel(seconds=dice.choice([0, 5000]))
        assert everything() == before
        api.prune("files")


def test_the_date_of_a_later_page_is_not_when_another_owner_wrote(sqlite_api):
    api = sqlite_api
    drive(api)
    red = team(api, "red")
    cursor = api.read("/v1/me/files/items", red, limit=1)["next_cursor"]
    api.travel(days=1)
    api.source.execute("UPDATE files SET size = 9 WHERE folder_id = 2")
    api.read("/files", team(api, "blue"))
    for page in (api.get("/files", red, starting_after=0), api.get("/v1/me/files/items", red, cursor=cursor)):
        assert abs(parsedate_to_datetime(page.headers["Date"]).timestamp() - time.time()) < 60


def test_the_scope_for_all_feeds_opens_a_table_with_no_owner_only_while_no_table_has_one(sqlite_api):
    api = sqlite_api
    drive(api)
    anything, by_name = api.key(scopes=["*:read"]), api.key(scopes=["*:read"], tables=["audit"])

    def listed(key):
        return sorted(feed["name"] for feed in api.read("/_gapless/feeds", key)["tables"])

    assert (listed(anything), listed(by_name)) == (["tags"], ["audit", "tags"])
    assert [api.get("/audit", key).status_code for key in (anything, by_name)] == [403, 200]
    assert api.serve("[tables.audit.watermark]").get("/audit", anything).status_code == 200


def test_a_refusal_names_the_owners_column_only_in_the_log(sqlite_api, caplog):
    api = sqlite_api
    drive(api)
    caplog.set_level("INFO", "gapless")
    key = api.key(categories=["docs"], scopes=SCOPES)
    for path in ("/v1/me/files/items", "/v1/me/files/changes", "/files", "/v1/docs/files"):
        response = api.get(path, key)
        assert response.status_code == 403 and "team" not in response.text
    assert "The key has no team" in caplog.text
