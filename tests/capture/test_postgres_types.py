"""PostgreSQL types that change with no write, or that compare in their own way."""

import pytest

from support.rig import ids, only
from support.site import eventually

pytestmark = only("postgres")


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("mood", "calm"),
        ("mood[]", "{calm}"),
        ("strict_mood", "calm"),
        ("strict_mood[]", "{calm}"),
        ("visit[]", '{"({calm})"}'),
        ("mood_multirange", "{[calm,calm]}"),
    ],
)
def test_a_renamed_enum_label_arrives_however_deep_it_lies(source, rig, column, value):
    source.execute(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN strict_mood AS mood NOT NULL",
        "CREATE TYPE visit AS (moods strict_mood[]); CREATE TYPE mood_range AS RANGE (subtype = mood)",
        f"CREATE TABLE birds (id int PRIMARY KEY, mood {column}); INSERT INTO birds VALUES (1, '{value}')",
    )
    assert rig.follow().with_work() == set()
    source.execute("ALTER TYPE mood RENAME VALUE 'calm' TO 'serene'")

    assert rig.with_work() == {"birds"}
    assert ids(rig.sync().put) == [1]
    assert b"serene" in rig.listing()


@pytest.mark.parametrize(
    "change",
    ["ALTER DOMAIN ring RENAME TO band", "ALTER DOMAIN ring SET SCHEMA other", "ALTER TYPE pair ADD ATTRIBUTE b int"],
)
def test_a_change_to_a_type_is_work_and_does_not_stop_the_queue(source, rig, change):
    source.execute(
        "CREATE SCHEMA other; CREATE DOMAIN ring AS int; CREATE TYPE pair AS (a int)",
        "CREATE TABLE birds (id ring PRIMARY KEY, pair pair)",
    )
    assert rig.follow().with_work() == set()
    source.execute(change)
    assert rig.with_work() == {"birds"}

    source.execute("INSERT INTO birds VALUES (1)")
    assert ids(rig.sync().put) == [1]


@pytest.mark.parametrize("kind", ["STORED", "VIRTUAL"])
def test_a_new_expression_for_a_generated_column_arrives(source, rig, kind):
    if int(source.query("SHOW server_version_num")[0][0]) < 180000:
        pytest.skip("virtual columns came with PostgreSQL 18")
    source.execute(
        f"CREATE TABLE birds (id int PRIMARY KEY, legs int GENERATED ALWAYS AS (id * 2) {kind})",
        "INSERT INTO birds VALUES (1)",
    )
    assert rig.follow().with_work() == set()
    source.execute("ALTER TABLE birds ALTER legs SET EXPRESSION AS (id * 3)")

    assert rig.with_work() == {"birds"}
    assert rig.sync().put == [{"id": 1, "legs": 3}]


@pytest.mark.parametrize(("type_", "parent", "child"), [("citext", "Aviary", "AVIARY"), ("ltree", "a.b", "a.b")])
def test_a_key_is_compared_by_its_extension_though_that_is_off_the_search_path(source, rig, type_, parent, child):
    source.execute(
        f"CREATE SCHEMA extensions; CREATE EXTENSION {type_} SCHEMA extensions",
        f"CREATE TABLE cages (id extensions.{type_} PRIMARY KEY, zoo text)",
        f"CREATE TABLE birds (id extensions.{type_} PRIMARY KEY, cage extensions.{type_} REFERENCES cages)",
        f"INSERT INTO cages VALUES ('{parent}', 'north'); INSERT INTO birds VALUES ('wren', '{child}')",
    )
    rig.follow('[tables.birds]\nowner_column = "cage.zoo"')
    assert rig.rows(owner=b"north") == [("wren", child)]

    source.execute("UPDATE cages SET zoo = 'south'", f"INSERT INTO birds VALUES ('rook', '{child}')")
    assert not rig.sync().rescanned
    assert rig.rows(owner=b"south") == [("rook", child), ("wren", child)]


@pytest.mark.parametrize("role", ["origin", "replica"])
def test_a_key_keeps_its_trailing_space_in_the_queue(source, rig, as_superuser, role):
    source.execute("CREATE TABLE birds (id bpchar PRIMARY KEY); INSERT INTO birds VALUES ('wren '), ('rook ')")
    rig.follow()
    as_superuser(
        f"SET session_replication_role = {role};"
        "DELETE FROM birds WHERE id = 'wren'; UPDATE birds SET id = 'rook' WHERE id = 'rook'"
    )
    changes = rig.sync()

    assert (ids(changes.put), ids(changes.deleted), changes.rescanned) == (["rook"], ["rook ", "wren "], False)


def test_an_array_of_a_domain_over_an_array_is_served(source, rig):
    source.execute(
        "CREATE DOMAIN moments AS timestamptz[]; CREATE TABLE birds (id int PRIMARY KEY, seen moments[])",
        "INSERT INTO birds VALUES (1, ARRAY['{2026-04-03 01:00+02}'::moments])",
    )

    assert rig.follow().rows() == [(1, [["2026-04-02T23:00:00Z"]])]


def test_a_queued_key_that_no_longer_fits_its_type_brings_a_rescan(source, rig):
    source.execute("CREATE DOMAIN ring AS int; CREATE TABLE birds (id ring PRIMARY KEY); INSERT INTO birds VALUES (-1)")
    rig.follow()
    source.execute("UPDATE birds SET id = 1", "ALTER DOMAIN ring ADD CHECK (VALUE > 0)")
    rig.sequencer.start()

    def converged():
        assert rig.rows() == [(1,)]

    eventually(converged)
