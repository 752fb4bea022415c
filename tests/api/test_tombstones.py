import pytest

from gapless.commands.erase import erase_from

SETTINGS = """
[[members]]
table = "seats"
owner_column = "team"
member_column = "person"

[tables.notes]
owner_column = "team"
filters = ["body"]
watermark = { date_column = "made" }
"""
WHOLE = SETTINGS + 'tombstones = "row"'
LOOKS_DELETED = {"a": 1, "deleted": True, "z": 1}


def notes(api, settings):
    """Deletes note 1. Returns the keys of an owner, a member and a reader of all."""
    api.source.execute(
        "CREATE TABLE seats (team integer, person integer, PRIMARY KEY (team, person))",
        "INSERT INTO seats VALUES (7, 5), (8, 5)",
        "CREATE TABLE notes (id integer PRIMARY KEY, team integer, body text, made date)",
        "INSERT INTO notes VALUES (1, 7, 'hunter2', '2026-03-01'), (2, 7, 'fine', '2026-03-02')",
    )
    api.serve(settings)
    keys = [api.key(owners=owners, scopes=["notes:read"]) for owners in ({"team": "7"}, {"person": "5"})]
    api.read("/notes", keys[1])
    api.source.execute("DELETE FROM notes WHERE id = 1")
    api.read("/notes", keys[1])
    return [*keys, api.key(raw=True)]


def tombstones(api, key, **filters):
    rows = api.read("/notes", key, updated_after=0, **filters)["data"]
    return [{name: row[name] for name in row.keys() - {"deleted", "updated_at"}} for row in rows if row["deleted"]]


def assert_only_keys(api, keys):
    for key in keys:
        for guess in (
            {},
            {"body": "hunter2"},
            {"body": "wrong"},
            {"end_date": "2026-03-01"},
            {"end_date": "1999-01-01"},
        ):
            assert tombstones(api, key, **guess) == [{"id": 1}], guess


def test_a_tombstone_has_only_its_key_and_no_setting_brings_the_rest_back(api):
    keys = notes(api, SETTINGS)
    assert_only_keys(api, keys)
    assert_only_keys(api.serve(WHOLE), keys)


def test_content_from_before_is_withheld_until_it_is_asked_for_again(api):
    keys = notes(api, WHOLE)
    before = [api.read("/notes", key, updated_after=0) for key in keys]

    assert_only_keys(api.serve(SETTINGS), keys)
    for key, page in zip(keys, before, strict=True):
        assert api.read("/notes", key, updated_after=page["watermark"], checkpoint=page["checkpoint"])["data"] == []

    assert_only_keys(api.serve(SETTINGS + 'hidden = ["team"]'), keys)
    api.serve(WHOLE)
    for key in keys:
        assert tombstones(api, key, body="hunter2") == [{"id": 1, "body": "hunter2", "made": "2026-03-01"}]
        assert tombstones(api, key, body="wrong") == []


@pytest.mark.parametrize("how", ["erase", "the setting"])
def test_withheld_content_can_be_removed_for_good(api, how):
    keys = notes(api, WHOLE)
    api.serve(SETTINGS).read("/notes", keys[0])
    if how == "erase":
        erase_from(api.config, "notes", ["1"], None, guest=False)
    else:
        api.serve(SETTINGS + 'tombstones = "key"').read("/notes", keys[0])
    assert_only_keys(api.serve(WHOLE), keys)


def test_a_live_row_that_looks_like_a_tombstone_stays_whole(sqlite_api):
    field = """\nfields.data = { sql = ''' '{"a":1,"deleted":true,"z":1}' ''', type = "json" }"""
    key, *_ = notes(sqlite_api, WHOLE + field)
    live, deleted = sqlite_api.serve(SETTINGS + field).read("/notes", key, updated_after=0)["data"]
    assert live["data"] == LOOKS_DELETED and "data" not in deleted


def test_content_is_withheld_even_before_the_store_has_the_new_settings(sqlite_api):
    api = sqlite_api
    key, *_ = notes(api, WHOLE)
    api.source.execute("ALTER TABLE notes RENAME TO elsewhere")  # so no pass can succeed
    api.serve(SETTINGS)
    assert tombstones(api, key) == [{"id": 1}]
    assert api.get("/notes", key, updated_after=0, body="hunter2").status_code == 503
