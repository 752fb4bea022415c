"""The position list, with filters and `list_order`."""

import random

import pytest

from gapless.config import read_config
from gapless.errors import ConfigError
from support.post_office import GRANTS, MAIL, MEMBERS, join, leave, post_office
from support.site import eventually

LIST = "/v1/me/mail/items"


def listed(api, key, path=LIST, **params):
    pages = [api.read(path, key, limit=3, **params)]
    while pages[-1]["has_more"]:
        pages.append(api.read(path, key, limit=3, cursor=pages[-1]["next_cursor"], **params))
    return [row["id"] for page in pages for row in page["data"]]


def test_every_caller_gets_what_the_source_would_select_and_order(api):
    settings = MEMBERS + MAIL.replace('["folder"]', '["folder", "body"]') + 'list_order = "-body"'
    member, chance = post_office(api, settings), random.Random(1)
    callers = {"(1, 2, 3)": api.key(raw=True), "(2)": api.key(owners={"box": "2"}, **GRANTS), "(1, 3)": member}
    api.source.execute(join(2), join(3), leave(2))
    for _ in range(3):
        for row in chance.sample(range(10, 50), 25):
            body, folder = chance.choice(["'a'", "'a'", "'ab'", "'b'", "''", "NULL"]), chance.choice(["in", "out"])
            again = [f"INSERT INTO mail VALUES ({row}, {chance.randint(1, 3)}, '{folder}', {body})"]
            api.source.execute(f"DELETE FROM mail WHERE id = {row}", *again * (chance.random() < 0.8))
        for boxes, key in callers.items():
            for filters in ({}, {"folder": "in"}, {"folder": "out", "body": "a"}):
                where = " AND ".join([f"box IN {boxes}", *(f"{name} = '{value}'" for name, value in filters.items())])
                rows = api.source.query(f"SELECT id FROM mail WHERE {where} ORDER BY body DESC NULLS LAST, id")
                assert listed(api, key, **filters) == [row for (row,) in rows]


MOMENTS = ["2026-01-01 10:00:00Z", "2026-01-01 10:00:00.5Z"]
# For each column: its type, and its values from the least to the greatest. The last two are a tie.
ASCENDING = {
    "price": ("numeric", ["-10.5", "-10", "-0.25", "0", "2", "2.01", "10.50", "10.5"]),
    "spelled": ("numeric", ["-10.5", "-10", "-0.25", "0", "2", "2.01", "10.00", "10"]),
    "weight": ("float8", ["-Infinity", "-1e300", "0", "5e-324", "1e-7", "1e300", "Infinity", "Infinity"]),
    "sent": ("timestamptz", ["-infinity", "0044-03-15 BC", "0014-01-01", *MOMENTS, "12026-01-01", *["infinity"] * 2]),
    "title": ("text", ["", "B", "a", "a b", "ab", "é", "ü" * 3000, "ü" * 3000]),
}


@pytest.mark.parametrize("api", ["postgres"], indirect=True)
def test_each_type_goes_by_value_in_both_directions_with_nulls_last_and_ties_by_key(api):
    ids, settings = [9, 3, 8, 1, 7, 2, 4, 6], ""
    for name, (type_, values) in ASCENDING.items():
        for table, order in ((f"{name}_up", "v"), (f"{name}_down", "-v")):
            rows = ", ".join(f"({row}, '{value}')" for row, value in zip(ids, values, strict=True))
            api.source.execute(
                f"CREATE TABLE {table} (id integer PRIMARY KEY, v {type_})",
                f"INSERT INTO {table} VALUES (5, NULL), {rows}",
            )
            spelling = 'prefixes = { v = "eur_" }' if name == "spelled" else ""
            settings += f'[tables.{table}]\n{spelling}\nposition = {{ list_order = "{order}" }}\n'
    key = api.serve(settings).key(raw=True)
    for name in ASCENDING:
        assert listed(api, key, f"/v1/me/{name}_up/items") == [*ids, 5], name
        assert listed(api, key, f"/v1/me/{name}_down/items") == [4, 6, 2, 7, 1, 8, 3, 9, 5], name


def test_a_new_order_applies_to_the_stored_rows_and_ends_old_cursors_but_no_position(api):
    post_office(api, MAIL)
    key = api.key(raw=True)
    api.source.execute("UPDATE mail SET folder = 'out' WHERE id = 21", "DELETE FROM mail WHERE id = 30")
    first = api.read(LIST, key, limit=1, folder="in")
    assert api.get(LIST, key, cursor=first["next_cursor"], folder="out").status_code == 400

    def lists(expected):
        assert listed(api, key, folder="in") == expected

    two_filters = MAIL.replace('["folder"]', '["body", "folder"]')
    for settings, expected in [
        (MAIL + 'list_order = "-body"', [22, 20, 10]),
        (MAIL + 'list_order = "-box"', [20, 22, 10]),
        (two_filters, [10, 20, 22]),
        (two_filters + 'list_order = "-id"', [22, 20, 10]),
    ]:
        api.serve(settings)
        eventually(lambda expected=expected: lists(expected))
    assert api.get(LIST, key, cursor=first["next_cursor"], folder="in").status_code == 400
    api.source.execute("UPDATE mail SET body = 'z' WHERE id = 21")
    changes = api.read("/v1/me/mail/changes", key, since=first["next_since"])["data"]
    assert [row["id"] for row in changes["updated"]] == [21]  # the whole feed's, though the list was filtered


def test_an_order_that_would_reveal_a_hidden_column_or_names_none_is_refused(sqlite_api):
    with pytest.raises(ConfigError, match="no column 'bdoy'"):
        post_office(sqlite_api, MAIL + 'list_order = "-bdoy"')
    sqlite_api.file.write_text('source = "a.db"\n[tables.mail]\nhidden = ["score"]\nposition.list_order = "-score"')
    with pytest.raises(ConfigError, match="'score' in `list_order`, but does not publish"):
        read_config(sqlite_api.file)
