"""An expression may follow foreign keys, and the tables on the way are watched."""

import json

import pytest

from gapless.errors import ConfigError
from support.rig import only

ISSUES = '[tables.issue]\ncolumns = ["id"]\nwatermark = {}\n'
OWNED = 'owner_column = "org"\n'


@pytest.fixture
def forge(source, rig):
    """Issue 1 is in a public repository, 2 in a private one, 3 in one with no maker, and 4 in none."""
    source.execute(
        "CREATE TABLE person (id integer PRIMARY KEY, org integer, banned integer, name text)",
        "CREATE TABLE repo (id integer PRIMARY KEY, org integer, private integer, stars integer, maker integer,"
        " FOREIGN KEY (maker) REFERENCES person (id))",
        "CREATE TABLE issue (id integer PRIMARY KEY, org integer, private integer, repo_id integer,"
        " FOREIGN KEY (repo_id) REFERENCES repo (id))",
        "INSERT INTO person VALUES (1, 7, 0, 'Ann'), (2, 7, 0, 'Bob')",
        "INSERT INTO repo VALUES (1, 7, 0, 10, 1), (2, 7, 1, 20, 2), (3, 7, 0, 30, NULL)",
        "INSERT INTO issue VALUES (1, 7, 0, 1), (2, 7, 0, 2), (3, 7, 0, 3), (4, 7, 0, NULL)",
    )
    return rig


def after(rig, *writes, table="issue"):
    """The rows, after writes that must reach them through the queue."""
    rig.site.source.execute(*writes)
    assert not rig.sync(table).rescanned
    return [row[-1] for row in rig.rows(table)]


@pytest.mark.parametrize("source", ["sqlite", "postgres", "mariadb", "mysql"], indirect=True)
def test_deleted_when_follows_paths_and_one_that_leads_nowhere_is_null(forge):
    forge.follow(ISSUES + 'deleted_when = "private = 1 OR Repo_Id.Private = 1 OR issue.repo_id.maker.banned = 1"')
    assert after(forge) == [1, 3, 4]
    assert after(forge, "UPDATE repo SET private = 1 - private WHERE id > 1") == [1, 2, 4]
    assert after(forge, "UPDATE person SET banned = 1 WHERE id = 2") == [1, 4]
    assert after(forge, "UPDATE repo SET maker = 3 - maker") == [2, 4]
    assert after(forge, "UPDATE issue SET repo_id = 1 WHERE id = 4") == [2]

    forge.follow(ISSUES + 'deleted_when = "repo_id.maker.id IS NULL"')
    assert after(forge, "UPDATE repo SET maker = NULL WHERE id = 2") == [1, 4]


def test_a_parents_paths_reach_the_rows_that_are_deleted_with_it(forge):
    forge.follow('[tables.repo]\ndeleted_when = "maker.banned = 1"\n' + ISSUES + 'deleted_with = "repo_id"')
    assert after(forge, "UPDATE person SET banned = 1 WHERE id = 1") == [2, 3, 4]


def test_fields_follow_paths(forge):
    forge.follow(
        '[tables.person]\ncolumns = ["id"]\n'
        """fields.repos = { children = "repo.maker", columns = [], fields = { a = { sql = "stars + maker.org" },"""
        """ b = { children = "issue.repo_id", sql = "max(id * repo_id.stars)" },"""
        """ c = { children = "issue.repo_id", value = "id", deleted_when = "repo_id.private = 1" } } }"""
    )
    assert after(forge, table="person") == [[{"a": 17, "b": 10, "c": [1]}], [{"a": 27, "b": 40, "c": []}]]
    assert after(forge, "UPDATE repo SET stars = 1, private = 0", table="person")[1] == [{"a": 8, "b": 2, "c": [2]}]


def test_sql_shows_nothing_of_a_parent_that_its_own_feed_hides(forge):
    others = f'[tables.person]\n{OWNED}deleted_when = "banned = 1"\n[tables.repo]\n{OWNED}'
    field = """fields.by = { sql = "coalesce(repo_id.maker.name, 'nobody')" }\n"""
    total = 'fields.maker_id = { children = "issue.repo_id", sql = "coalesce(max(repo_id.maker.id), 0)" }\n'
    forge.follow(others + total + ISSUES + OWNED + field)
    assert after(forge) == ["Ann", "Bob", "nobody", "nobody"]
    assert after(forge, "UPDATE person SET banned = 1 WHERE id = 1") == ["nobody", "Bob", "nobody", "nobody"]
    assert after(forge, table="repo") == [0, 2, 0]
    assert after(forge, "UPDATE person SET org = 8") == ["nobody", None, "nobody", "nobody"]
    assert after(forge, table="repo") == [0, 0, 0]

    forge.follow(others + ISSUES + OWNED + field.replace(" }", ", all_rows = true }"))
    assert after(forge) == ["Ann", "Bob", "nobody", "nobody"]


def test_a_membership_can_end_by_a_path(forge):
    forge.follow(
        '[references]\n"issue.org" = "person.id"\n'
        '[[members]]\ntable = "issue"\nowner_column = "repo_id"\nmember_column = "org"\n'
        'deleted_when = "org.banned = 1"\n[tables.repo]\nowner_column = "id"\nowner = "repo_id"'
    )
    [hidden] = [name for name in forge.sequencer.passes if name != "repo"]
    assert len(after(forge, table=hidden)) == 4
    assert not after(forge, "INSERT INTO person VALUES (7, 7, 1, 'Cy')", table=hidden)


@only("sqlite")
def test_a_path_keeps_its_columns_collation_and_text_is_no_path(source, rig):
    source.execute(
        'CREATE TABLE "the cage" (id integer PRIMARY KEY, "its name" text COLLATE NOCASE)',
        'CREATE TABLE birds (id integer PRIMARY KEY, "in" integer REFERENCES "the cage")',
        """INSERT INTO "the cage" VALUES (1, 'IN.ID'), (2, 'x')""",
        "INSERT INTO birds VALUES (1, 1), (2, 2)",
    )
    condition = json.dumps(""" "in"."its name" = 'in.id' AND 1.5 > 1 -- "in".nothing""")
    assert rig.follow(f"[tables.birds]\ndeleted_when = {condition}").rows() == [(2, 2)]


def test_a_subquerys_alias_is_no_path(forge):
    subquery = "EXISTS (SELECT 1 FROM repo org WHERE org.id = issue.repo_id AND org.private = 1)"
    forge.follow(ISSUES + f'poll = "1m"\ndeleted_when = "{subquery}"')
    assert forge.rows("issue") == [(1,), (3,), (4,)]


@pytest.mark.parametrize(
    ("condition", "said"),
    [
        ("repo.private = 1", "A path starts with a foreign key. Did you mean 'repo_id'"),
        ("repo_id.privte = 1", "repo' has no column 'privte'. Did you mean 'private'"),
        ("repo_id.makr.banned = 1", "no column 'makr'. Did you mean 'maker'"),
        ("org.banned = 1", "'org' of 'issue', which is no foreign key"),
        ("repo_id.private = privte", "Did you mean 'private'"),
    ],
)
def test_a_mistake_in_a_path_is_named(forge, condition, said):
    with pytest.raises(ConfigError) as refusal:
        forge.start(ISSUES + f'deleted_when = "{condition}"')
    assert "The deleted_when of table 'issue'" in str(refusal.value) and said in str(refusal.value)


@only("sqlite")
def test_more_paths_than_one_query_can_join_are_refused(forge):
    with pytest.raises(ConfigError, match=r"Field 'f40' .* more than 40 foreign keys"):
        forge.start(ISSUES + "".join(f'fields.f{n}.sql = "repo_id.stars"\n' for n in range(41)))
