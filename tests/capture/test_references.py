"""A reference may have several columns, and conditions. It is used wherever a foreign key of one column is."""

import random
from contextlib import closing, suppress

import pytest

from gapless.errors import ConfigError
from support.rig import only

ALL_ENGINES = pytest.mark.parametrize("source", ["sqlite", "postgres", "mariadb", "mysql"], indirect=True)
NAMED = """
[references]
"parts.order" = { columns = ["tenant", "order_id"], to = "orders" }
"notes.part" = { columns = ["about"], to = "parts", when = "kind = 'Part'" }
"orders.colour" = { columns = ["tenant", "id"], to = "meta", matching = { name = "it's colour" } }
"""
SHOP = """
[tables.orders]
columns = ["tenant", "id"]
deleted_when = "n = 0"
watermark = {}
fields.parts = { children = "parts.order", value = "id" }
fields.colour = "colour.n"

[tables.parts]
columns = ["id"]
watermark = {}
fields.notes = { children = "notes.part", sql = "count(*)", all_rows = true }
fields.n = { parent = "order", value = "n" }

[tables.notes]
columns = ["id"]
owner_column = "part.order.n"
deleted_when = "part.order_id.colour.n = 0"
watermark = {}

[tables.live_parts]
from = "parts"
columns = ["id"]
deleted_with = "order"
watermark = {}
"""
JOINED = "o.tenant = p.tenant AND o.id = p.order_id"
COLOUR = "LEFT JOIN meta m ON m.tenant = o.tenant AND m.order_id = o.id AND m.name <> 'size'"
NOTES = f"notes x LEFT JOIN parts p ON p.id = x.about AND kind = 'Part' LEFT JOIN orders o ON {JOINED} {COLOUR}"


def shop(source, foreign_key=True):
    cascading = ", FOREIGN KEY (tenant, order_id) REFERENCES orders (tenant, id) ON UPDATE CASCADE ON DELETE SET NULL"
    source.execute(
        "CREATE TABLE orders (tenant varchar(9), id integer, n integer, PRIMARY KEY (tenant, id))",
        "CREATE TABLE parts (id integer PRIMARY KEY, tenant varchar(9), order_id integer, n integer UNIQUE"
        f"{cascading if foreign_key else ''})",
        "CREATE TABLE notes (id integer PRIMARY KEY, about integer, kind varchar(9))",
        "CREATE TABLE meta (tenant varchar(9), order_id integer, name varchar(20), n integer,"
        " PRIMARY KEY (tenant, order_id, name))",
        "INSERT INTO orders VALUES ('a', 1, 1), ('b', 1, 2), ('a', 2, 3)",
        "INSERT INTO parts VALUES (1, 'a', 1, 1), (2, 'b', 1, 2), (3, NULL, 1, 3)",
        "INSERT INTO notes VALUES (1, 1, 'Part'), (2, 1, 'Other'), (3, 2, 'Part')",
        "INSERT INTO meta VALUES ('a', 1, 'it''s colour', 5), ('a', 1, 'size', 0)",
    )


def random_write(choose, engine):
    small, tenants = ["1", "2", "3"], ["'a'", "'b'"]
    table, options = choose(
        [
            ("orders", {"tenant": tenants, "id": small, "n": ["0", *small]}),
            ("parts", {"id": small, "tenant": [*tenants, "NULL"], "order_id": [*small, "NULL"], "n": small}),
            ("notes", {"id": small, "about": [*small, "NULL"], "kind": ["'Part'", "'Part'", "'Other'", "NULL"]}),
            ("meta", {"tenant": tenants, "order_id": small, "name": ["'it''s colour'", "'size'"], "n": ["0", "5"]}),
        ]
    )
    values = {column: choose(some) for column, some in options.items()}
    changed, by = choose([*values]), choose([*values])
    insert = "INSERT INTO" if engine == "postgres" else choose(["INSERT INTO", "REPLACE INTO"])
    writes = [f"{insert} {table} VALUES ({', '.join(values.values())})"] * 3
    writes += [f"UPDATE {table} SET {changed} = {values[changed]} WHERE {by} = {choose(options[by])}"] * 4
    return choose([*writes, f"DELETE FROM {table} WHERE {by} = {values[by]}"])


def assert_as_plain_sql_says(rig):
    query = rig.site.source.query
    parts = query("SELECT tenant, order_id, id FROM parts ORDER BY id")
    assert rig.rows("orders") == [
        (tenant, id_, [part[2] for part in parts if part[:2] == (tenant, id_)], colour)
        for tenant, id_, colour in query(f"SELECT o.tenant, id, m.n FROM orders o {COLOUR} WHERE o.n > 0 ORDER BY 1, 2")
    ]
    assert rig.rows("parts") == query(
        "SELECT p.id, (SELECT count(*) FROM notes WHERE about = p.id AND kind = 'Part'), o.n"
        f" FROM parts p LEFT JOIN orders o ON {JOINED} AND o.n > 0 ORDER BY 1"
    )
    live = query(f"SELECT x.id, o.n FROM {NOTES} WHERE coalesce(m.n, 1) > 0 ORDER BY 1")
    assert rig.rows("notes") == [note[:1] for note in live]
    for owner in range(4):
        assert rig.rows("notes", owner=b"%d" % owner) == [note[:1] for note in live if note[1] == owner]
    assert rig.rows("live_parts") == query(
        f"SELECT p.id FROM parts p LEFT JOIN orders o ON {JOINED}"
        " WHERE o.n > 0 OR p.tenant IS NULL OR p.order_id IS NULL ORDER BY 1"
    )


def write_at_random(source, rig, settings, seed, rounds):
    choose = random.Random(seed).choice
    rig.follow(settings)
    with closing(source.connect()) as db:
        for _ in range(rounds):
            assert_as_plain_sql_says(rig)
            for _ in range(choose([1, 2, 4])):
                with suppress(Exception):  # it may well break a constraint
                    db.execute(random_write(choose, source.engine))
            rig.jump(2)  # so that a poll is due
            rescans = [rig.sync(table).rescanned for table in rig.sequencer.passes]
            assert not any(rescans) or source.engine == "mysql" or settings.startswith("poll")


@ALL_ENGINES
def test_every_use_of_a_whole_reference_follows_random_writes(source, rig):
    shop(source)
    write_at_random(source, rig, NAMED + SHOP, seed=1, rounds=40)


@only("postgres")
@pytest.mark.parametrize("capture", ['poll = "1s"', 'capture = "log"'])
def test_so_does_capture_without_triggers(source, rig, capture):
    shop(source)
    write_at_random(source, rig, capture + NAMED + SHOP, seed=2, rounds=20)


@pytest.mark.parametrize("source", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_a_refilled_parent_is_compared_by_all_its_joining_values(source, rig):
    shop(source, foreign_key=False)
    source.execute(f"INSERT INTO parts VALUES {', '.join(f'({n}, NULL, 2, {n})' for n in range(4, 1100))}")
    rig.follow(NAMED + '[tables.parts]\ncolumns = ["id"]\nwatermark = {}\nfields.n = "order.n"')
    source.execute(
        "DROP TABLE orders",
        "CREATE TABLE orders (tenant varchar(9), id integer, n integer, PRIMARY KEY (tenant, id))",
        "INSERT INTO orders VALUES ('a', 1, 1), ('b', 1, 9)",
    )
    changes = rig.sync("parts")
    assert changes.put == [{"id": 2, "n": 9}] and not changes.rescanned


def test_a_declared_key_goes_by_each_column_that_is_in_no_other(source, rig):
    source.execute(
        "CREATE TABLE tenants (id integer PRIMARY KEY, name text)",
        "CREATE TABLE orders (tenant integer, id integer, name text, PRIMARY KEY (tenant, id))",
        "CREATE TABLE birds (id integer PRIMARY KEY, tenant integer, order_id integer,"
        " FOREIGN KEY (tenant, order_id) REFERENCES orders (tenant, id), FOREIGN KEY (tenant) REFERENCES tenants (id))",
        "INSERT INTO tenants VALUES (7, 'Acme'), (8, 'Globex')",
        "INSERT INTO orders VALUES (7, 1, 'ours'), (8, 1, 'theirs')",
        "INSERT INTO birds VALUES (1, 7, 1)",
    )
    rig.follow('[tables.birds]\ncolumns = ["id"]\nfields = { of = "tenant.name", in = "order_id.name" }')
    assert rig.rows() == [(1, "Acme", "ours")]
    [warning] = [w for w in rig.sequencer.site.source.index_warnings(rig.state().spec) if "order_id" in w] or [None]
    assert source.engine == "mysql" or '("tenant", "order_id");' in warning


def test_a_member_and_a_when_may_lie_behind_whole_references(source, rig):
    shop(source, foreign_key=False)
    rig.follow(
        '[references]\n"parts.order" = { columns = ["tenant", "order_id"], to = "orders" }\n'
        '"notes.of" = "parts.id"\n"notes.about" = "parts.id"\n'
        '"notes.first" = { columns = ["id"], to = "parts", when = "about.order.n = 1" }\n'
        '[[members]]\ntable = "parts"\nowner_column = "id"\nowner = "about"\nmember_column = "order.n"\n'
        '[tables.notes]\nowner_column = "about"\ncolumns = ["id"]\nfields.n = "first.n"'
    )
    [members] = [name for name in rig.sequencer.passes if name != "notes"]
    assert (rig.rows("notes"), rig.rows(members, owner=b"2")) == ([(1, 1), (2, 2), (3, None)], [(2,)])
    source.execute("UPDATE orders SET n = 3 - n")
    assert not rig.sync("notes").rescanned and not rig.sync(members).rescanned
    assert (rig.rows("notes"), rig.rows(members, owner=b"2")) == ([(1, None), (2, None), (3, 3)], [(1,)])


@only("sqlite")
@pytest.mark.parametrize(
    ("reference", "said"),
    [
        ('columns = ["order_id"], to = "orders"', "as many `targets` as `columns`"),
        ('columns = ["order_id"], to = "orders", targets = ["id"]', "not known to be unique"),
        ('columns = ["tenant", "orderid"], to = "orders"', "Did you mean 'order_id'"),
        ('columns = ["tenant", "order_id"], to = "order"', "Did you mean 'orders'"),
        ('columns = ["tenant", "order_id"], to = "meta", matching = { nam = 1 }', "Did you mean 'name'"),
        ('columns = ["id"], to = "notes", targets = ["id", "about"]', "1 `columns` and 2 `targets`"),
        ('columns = ["id", "id"], to = "orders"', "names a column twice"),
        ('columns = ["id"], to = "notes", when = "date() > n"', "reads the clock"),
        ('columns = ["id"], to = "notes", when = "it.id = 1"', "goes through that very reference"),
        ('columns = ["id"], too = "notes"', "Did you mean 'to'"),
        ('columns = [], to = "notes"', "the reference 'parts.it'"),
    ],
)
def test_a_mistake_in_a_reference_is_named(source, rig, reference, said):
    shop(source)
    with pytest.raises(ConfigError) as refusal:
        rig.start(f'[references]\n"parts.it" = {{ {reference} }}\n[tables.parts]\nfields.x = "it.id"')
    assert said in str(refusal.value)
