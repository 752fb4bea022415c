"""Truncating, rebuilding or migrating a joined table costs its size, and the objects that really differ."""

import pytest
from msgspec.structs import replace

import gapless
from gapless.sequencer.passes import linking
from support.rig import ids, only
from support.sweeps import sweep, unnoticed

CAGES = "(id integer PRIMARY KEY, zoo integer, name varchar(20), note varchar(20))"
SETTINGS = """
    references = { "birds.cage" = "cages.id", "songs.bird" = "birds.id" }
    [tables.birds]
    owner_column = "cage.zoo"
    fields.place = "cage.name"
    fields.songs = { children = "songs.bird", value = "title" }
    watermark = {}
"""
MARKED = b'{"id":1,"cage":1,"place":"marked","songs":[]}'


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(linking, "LEAST_ROWS", 1)


@pytest.fixture
def zoo(source, rig, request, make_database):
    """Thirty birds in three cages. The stored bird 1 has a mark, which reading it again would wipe out."""
    if getattr(request, "param", None):
        rig.site.store = make_database(request.param).url
    source.execute(
        f"CREATE TABLE cages {CAGES}",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage integer)",
        "CREATE TABLE songs (bird integer, title varchar(20))",
        "INSERT INTO cages VALUES (1, 7, 'north', ''), (2, 7, 'south', ''), (3, 8, 'east', '')",
        f"INSERT INTO birds VALUES {', '.join(f'({n}, {n % 3 or 3})' for n in range(1, 31))}",
        "INSERT INTO songs VALUES (2, 'la'), (2, 'la'), (3, 'do'), (NULL, 'stray')",
    )
    rig.follow(SETTINGS)
    mark(rig)
    return rig


def mark(rig):
    with rig.sequencer.site.store.write("birds", wait=1) as writer:
        [version] = [v for v in writer.fetch(writer.live_stamps(0, 2**62, 100)) if v.body.startswith(b'{"id":1,')]
        writer.rewrite([(version.stamp, MARKED)])
    rig._clients.clear()  # their copies lack the mark
    rig.fetch()


def sent(rig):
    """The birds that a pass sends, which must be all that a rescan would have found."""
    changes = rig.sync()
    assert not changes.rescanned
    assert rig.listing().startswith(MARKED)
    rig.sequencer.passes["birds"].run(wait=1, forced="a test asked for it")
    assert ids(rig.fetch().put) == [1]
    mark(rig)
    return ids(changes.put)


def in_cage(number):
    return list(range(number, 31, 3))


def emptying(source, table):
    return f"DELETE FROM {table}" if source.engine == "sqlite" else f"TRUNCATE {table}"


def links(rig, tap=1):
    with rig.sequencer.site.store.write("birds", wait=1) as writer:
        return writer.links.keys(tap, b"", 100)


@pytest.mark.parametrize("zoo", [None, "postgres"], indirect=True)
def test_a_parent_that_is_emptied_and_filled_again_sends_only_what_differs(source, zoo):
    source.execute("UPDATE cages SET name = 'west' WHERE id = 3")
    assert sent(zoo) == in_cage(3)

    source.execute(emptying(source, "cages"), "INSERT INTO cages VALUES (1, 7, 'north', 'new'), (3, 8, 'west', '')")
    assert sent(zoo) == in_cage(2)
    assert (len(links(zoo)), len(zoo.rows(owner=b"7"))) == (2, 10)


def test_children_with_no_key_count_as_often_as_they_occur(source, zoo):
    source.execute(emptying(source, "songs"), "INSERT INTO songs VALUES (2, 'la'), (3, 'do'), (5, 'mi')")
    assert sent(zoo) == [2, 5]

    source.execute(emptying(source, "songs"))
    assert sent(zoo) == [2, 3, 5]


def test_a_parent_is_rebuilt_while_the_table_is_written(source, zoo):
    source.execute(
        "UPDATE birds SET cage = 1 WHERE id = 5",
        f"CREATE TABLE new_cages {CAGES.replace('note', 'other')}",
        "INSERT INTO new_cages SELECT * FROM cages",
        "DROP TABLE cages",
        "ALTER TABLE new_cages RENAME TO cages",
        "UPDATE cages SET zoo = 9 WHERE id = 3",
        "INSERT INTO birds VALUES (31, 1)",
    )
    assert sent(zoo) == sorted([5, 31, *in_cage(3)])

    source.execute("UPDATE cages SET name = 'west' WHERE id = 3")
    assert sent(zoo) == in_cage(3)


def test_a_parent_is_altered(source, zoo):
    source.execute("ALTER TABLE cages ADD COLUMN added integer")
    if source.engine == "postgres":
        source.execute("ALTER TABLE cages ALTER name TYPE text USING replace(name, 'south', 'deep')")
    elif source.engine == "mysql":
        source.execute("ALTER TABLE cages MODIFY name text", "UPDATE cages SET name = 'deep' WHERE id = 2")
    else:
        source.execute("UPDATE cages SET name = 'deep' WHERE id = 2")
    assert sent(zoo) == in_cage(2)


@only("postgres")
def test_a_foreign_key_comes_and_goes(source, zoo):
    source.execute("ALTER TABLE birds ADD FOREIGN KEY (cage) REFERENCES cages")
    assert sent(zoo) == []


def test_the_table_itself_is_still_rescanned(source, zoo):
    source.execute(emptying(source, "cages"), "ALTER TABLE birds RENAME TO old")
    source.execute("CREATE TABLE birds (id integer PRIMARY KEY, cage integer)", "INSERT INTO birds SELECT * FROM old")

    assert zoo.sync().rescanned
    assert not zoo.listing().startswith(MARKED)


def test_a_joined_table_of_about_the_same_size_has_no_links(source, zoo):
    source.execute("INSERT INTO songs SELECT id, 'fa' FROM birds")
    zoo.sequencer.passes["birds"].run(wait=1, forced="a test asked for it")
    assert (zoo.state().linked.taps, links(zoo, tap=2)) == ([1], [])

    source.execute(emptying(source, "songs"))
    zoo.sync()
    assert all(songs == [] for *_, songs in zoo.rows())


def test_a_store_with_no_links_gains_them_and_sends_nothing_again(source, zoo):
    with zoo.sequencer.site.store.write("birds", wait=1) as writer:
        writer.links.clear()
        writer.save(replace(writer.state, linked=None))
    source.execute("UPDATE birds SET cage = 1 WHERE id = 5")

    assert ids(zoo.sync().put) == [5]
    assert len(links(zoo)) == 3


def test_links_are_made_again_after_a_sweep_has_found_what_capture_missed(source, zoo):
    unnoticed(zoo, "UPDATE cages SET name = 'west' WHERE id = 3")
    sweep(zoo)
    mark(zoo)

    source.execute("UPDATE cages SET name = 'east' WHERE id = 3")
    assert sent(zoo) == in_cage(3)


@only("sqlite")
def test_erasing_leaves_no_link_to_what_is_gone(source, zoo):
    unnoticed(zoo, "DELETE FROM songs WHERE bird = 3")
    gapless.erase("birds", config=zoo.site.config)
    assert links(zoo, tap=2) == []

    source.execute("INSERT INTO birds VALUES (31, 1)")
    zoo.sync()
    assert len(links(zoo, tap=2)) == 1


@only("sqlite")
@pytest.mark.parametrize("ddl", [[], ["ALTER TABLE cages ADD COLUMN added integer"]])
def test_a_joining_value_that_cannot_be_looked_up_ends_its_links_and_loses_nothing(source, rig, ddl):
    odd = "CAST(x'61ff' AS TEXT)"
    source.execute(
        "CREATE TABLE cages (id text PRIMARY KEY, name text)",
        "CREATE TABLE birds (id integer PRIMARY KEY, cage text REFERENCES cages)",
        f"INSERT INTO cages VALUES ({odd}, 'north')",
        f"INSERT INTO birds VALUES (1, {odd}), (2, NULL), (3, NULL)",
    )
    rig.follow('[tables.birds]\nfields.place = "cage.name"\nwatermark = {}')
    source.execute("UPDATE cages SET name = 'south'", "UPDATE birds SET id = 4 WHERE id = 3", *ddl)

    changes = rig.sync()
    assert (ids(changes.put), ids(changes.deleted)) == ([1, 4], [3])
