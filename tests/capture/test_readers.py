"""What each engine says of a row's readers, for owners of any type and rules of each form."""

import pytest

UUID = "0b5e3a52-6f0c-4c5e-9d0e-3f1a2b3c4d5e"


@pytest.fixture(params=["sqlite", "postgres", "mariadb", "mysql"])
def source(request, make_database):
    return make_database(request.param)


def test_every_reader_is_spelled_as_a_lone_owner_would_be(source, rig):
    uuid = "uuid" if source.engine in ("postgres", "mariadb") else "char(36)"
    source.execute(
        f"CREATE TABLE birds (id integer PRIMARY KEY, n integer, name varchar(20), tag {uuid}, rare integer)",
        f"INSERT INTO birds VALUES (1, -7, 'é,-=*', '{UUID}', 0), (2, NULL, '-', NULL, 1), (3, 7, '', NULL, NULL)",
        "CREATE TABLE sightings (n integer, rare integer)",
        "INSERT INTO sightings VALUES (7, 0), (7, 0), (7, 1)",
    )
    tables = {
        "all": '{ owner_column = "n" }, { owner_column = "name" }, { owner_column = "tag" }',
        "one": '{ owner_column = "name", when = "rare = 0" }',
        "public": '{ everyone = true, when = "rare = 0" }, { everyone = true, when = "n = 7" }',
    }
    rig.follow(
        "".join(f'[tables.{t}]\nfrom = "birds"\ncolumns = ["id"]\nvisible_to = [{r}]\n' for t, r in tables.items())
        + '[tables.sightings]\nvisible_to = [{ owner_column = "n" }, { everyone = true, when = "rare = 0" }]'
    )

    def held(table):
        with rig.sequencer.site.store.read(table) as view:
            owners = view.owners_changed(0)
        return {owner.decode(): [row[0] for row in rig.rows(table, owner=owner)] for owner in owners}

    assert held("all") == {"n=-7": [1], "name=é,-=*": [1], f"tag={UUID}": [1], "name=-": [2], "n=7": [3], "name=": [3]}
    assert held("one") == {"é,-=*": [1]}
    assert held("public") == {"*": [1, 3]}
    assert held("sightings") == {"*": [7, 7], "n=7": [7]}
    assert [rig.rows(table) for table in tables] == [[(1,), (2,), (3,)]] * 3


@pytest.mark.parametrize("source", ["sqlite"], indirect=True)
def test_new_settings_leave_every_readers_version_whole(source, rig):
    """A field that means something else may still have the same value. Then its row is not written again."""
    source.execute(
        "CREATE TABLE birds (id integer PRIMARY KEY, a integer, b integer)", "INSERT INTO birds VALUES (1, 7, 7)"
    )
    rules = '[tables.birds]\nvisible_to = [{ owner_column = "a" }, { owner_column = "b" }]\n'
    rig.follow(rules + 'fields.n = { sql = "a" }')
    rig.follow(rules + 'fields.n = { sql = "b" }\nfilters = ["a"]')
    assert [rig.rows(owner=owner) for owner in (b"a=7", b"b=7")] == [[(1, 7, 7, 7)]] * 2
