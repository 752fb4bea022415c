"""An object is the same for all its readers, so its fields show only the rows that every one of them may see."""

import json

import pytest

from gapless.errors import ConfigError
from support.rig import only

ISSUES = """[tables.issues]
columns = ["id"]
visible_to = [{ owner_column = "repo" }, { owner_column = "author" }, { everyone = true, when = "is_open = 1" }]
"""
NOTES = """[tables.notes]
columns = ["id"]
visible_to = [
  { owner_column = "issue.repo" },
  { owner_column = "issue.author", when = "internal = 0" },
  { everyone = true, when = "issue.is_open = 1 AND internal = 0 AND shy = 0" },
]
"""
LIST = 'fields.notes = { children = "notes.issue", value = "id" }\n'


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "mysql"])
def source(request, make_database):
    return make_database(request.param)


@pytest.fixture
def forge(source, rig):
    source.execute(
        "CREATE TABLE issues (id integer PRIMARY KEY, repo integer, author integer, is_open integer)",
        "CREATE TABLE notes (id integer PRIMARY KEY, issue integer REFERENCES issues (id), repo integer,"
        " internal integer, shy integer)",
        "INSERT INTO issues VALUES (1, 7, NULL, 0)",
        "INSERT INTO notes VALUES (1, 1, 7, 0, 0), (2, 1, 7, 0, 1), (3, 1, 8, 1, 0)",
    )
    return rig


def after(rig, table, field, *writes):
    rig.site.source.execute(*writes)
    assert not rig.sync(table).rescanned
    return [row[field] for row in json.loads(b"[%s]" % rig.listing(table))]


def test_a_list_shrinks_as_its_object_gains_readers(forge):
    forge.follow(NOTES + ISSUES + LIST)
    assert after(forge, "issues", "notes") == [[1, 2, 3]]
    assert after(forge, "issues", "notes", "UPDATE issues SET author = 5") == [[1, 2]]
    assert after(forge, "issues", "notes", "UPDATE issues SET is_open = 1") == [[1]]
    assert after(forge, "issues", "notes", "UPDATE notes SET shy = 1 - shy") == [[2]]


@only("sqlite")
def test_one_owner_sees_the_children_and_the_parent_that_the_rules_show_it(forge):
    rules = '[{ owner_column = "repo", when = "shy = 0" }, { owner_column = "issue.author" }]'
    forge.follow(f'[tables.notes]\nvisible_to = {rules}\n[tables.issues]\nowner_column = "repo"\n{LIST}')
    assert after(forge, "issues", "notes") == [[1]]

    forge.follow(ISSUES + '[tables.notes]\nowner_column = "repo"\nfields.of = "issue.id"')
    assert after(forge, "notes", "of") == [1, 1, None]
    assert after(forge, "notes", "of", "UPDATE issues SET is_open = 1") == [1, 1, 1]


@pytest.mark.parametrize(
    "rules",
    [
        '{ everyone = true, when = "is_open = 1" }',
        '{ owner_column = "repo" }, { everyone = true, when = "is_open = 1" }',
        '{ owner_column = "repo", when = "is_open = 1" }',
    ],
)
@only("sqlite")
def test_a_condition_hides_a_parent_from_another_kind_of_owner(forge, rules):
    forge.follow(
        f'[tables.issues]\nvisible_to = [{rules}]\n[tables.notes]\nowner_column = "shy"\nfields.of = "issue.id"'
    )
    assert after(forge, "notes", "of") == [None] * 3
    assert after(forge, "notes", "of", "UPDATE issues SET is_open = 1") == [1] * 3


@only("sqlite")
def test_any_owner_may_list_children_that_are_only_for_everyone(forge):
    notes = '[tables.notes]\nvisible_to = [{ everyone = true, when = "shy = 0" }]\n'
    forge.follow(f'{notes}[tables.issues]\nowner_column = "repo"\n{LIST}')
    assert after(forge, "issues", "notes") == [[1, 3]]


@only("sqlite")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (NOTES.replace("{ everyone", "# ") + ISSUES, "visible to everyone, and those of 'notes' have no such rule"),
        ('[tables.notes]\nowner_column = "repo"\n' + ISSUES, "visible to the owner 'author'"),
        (
            NOTES + "[tables.issues]\nshared = true\n",
            "rows of 'notes' have the owner 'author' or 'repo', and this table's do not",
        ),
        (NOTES + '[tables.issues]\nowner_column = "id"\n', "have the owner 'author' or 'repo'"),
    ],
)
def test_children_with_another_kind_of_reader_are_refused(forge, settings, said):
    with pytest.raises(ConfigError, match=f"(?s){said}.*all_rows"):
        forge.start(settings + LIST)
