"""A PATCH cannot make a reference of several columns, or one with a condition, lead to another owner's row."""

import pytest

from gapless.access.rules.references import check_references
from gapless.commands.check import check
from gapless.errors import ConfigError

SETTINGS = """
[references]
"notes.post" = { columns = ["about"], to = "posts", when = "kind = 'Post'" }
"notes.photo" = { columns = ["about"], to = "photos", when = "kind = 'Photo'" }

[tables.posts]
owner_column = "shop"
[tables.photos]
owner_column = "shop"
[tables.shelves]
owner_column = "shop"

[tables.notes]
owner_column = "shop"
hidden = ["room"]
watermark = { writable = ["about", "kind", "shelf"] }
"""


def shops(api):
    """Shop 7 has post 1, photo 2, and the shelf 1 of room 1."""
    api.source.execute(
        "CREATE TABLE posts (id integer PRIMARY KEY, shop integer)",
        "CREATE TABLE photos (id integer PRIMARY KEY, shop integer)",
        "CREATE TABLE shelves (room integer, id integer, shop integer, PRIMARY KEY (room, id))",
        "CREATE TABLE notes (id integer PRIMARY KEY, shop integer, about integer, kind varchar(9), room integer,"
        " shelf integer, FOREIGN KEY (room, shelf) REFERENCES shelves (room, id))",
        "INSERT INTO posts VALUES (1, 7), (2, 8), (3, 7)",
        "INSERT INTO photos VALUES (1, 8), (2, 7)",
        "INSERT INTO shelves VALUES (1, 1, 7), (1, 2, 8), (2, 2, 7)",
        "INSERT INTO notes VALUES (1, 7, 1, 'Post', 1, NULL)",
    )
    return api


@pytest.mark.parametrize("engine", ["sqlite", "postgres", "mariadb"])
def test_the_row_is_checked_as_it_would_be_after_the_write(make_api, engine):
    api = shops(make_api(engine)).serve(SETTINGS)
    key, row = api.key(owners={"shop": "7"}, scopes=["notes:write"]), {"about": 1, "kind": "Post", "shelf": None}
    for body, is_allowed in [
        ({"shelf": 2}, False),
        ({"shelf": 1}, True),
        ({"about": 2}, False),
        ({"about": 9}, False),
        ({"kind": "Photo"}, False),
        ({"about": 3}, True),
        ({"kind": "Photo", "about": 2}, True),
        ({"kind": "Post"}, False),
        ({"kind": "Other", "about": 9}, True),
        ({"kind": "Post", "about": None}, True),
    ]:
        status = api.http.patch("/notes/1", json=body, headers={"X-API-Key": key}).status_code
        row |= body if is_allowed else {}
        assert status == (200 if is_allowed else 400), body
        assert api.source.query("SELECT about, kind, shelf FROM notes") == [tuple(row.values())]


def test_check_names_a_reference_that_only_a_patch_would_follow(sqlite_api):
    api = shops(sqlite_api).serve(SETTINGS.replace('to = "photos"', 'to = "fotos"'))
    [misfit] = check(api.config, api.site.source).misfits
    assert "no row of 'fotos'" in misfit
    key = api.key(owners={"shop": "7"}, scopes=["notes:write"])
    assert not api.http.patch("/notes/1", json={"kind": "Photo"}, headers={"X-API-Key": key}).is_success


def test_the_rest_of_a_reference_is_written_as_it_was_checked(sqlite_api):
    api = shops(sqlite_api).serve(SETTINGS)
    more = check_references(api.config, api.site.source, "notes", [1], {"about": 3}, lambda _: [b"7"])
    assert more == {"kind": "Post"}


@pytest.mark.parametrize(("path", "column"), [("post.shop", "kind"), ("room.shop", "shelf")])
def test_no_column_that_leads_to_the_owner_is_writable(sqlite_api, path, column):
    notes = f'[tables.notes]\nowner_column = "{path}"\nwatermark = {{ writable = ["{column}"] }}'
    with pytest.raises(ConfigError, match=f"'{column}' of table 'notes' leads to its owner"):
        shops(sqlite_api).serve(SETTINGS.partition("[tables.notes]")[0] + notes)
