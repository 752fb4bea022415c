"""A load destroys nothing that it was not told to, and leaves the application able to go on."""

import json
import threading
from contextlib import closing

import pytest

import gapless
from support.site import eventually


def export(ids, tenant="a"):
    return "id,tenant,credit\n" + "".join(f"{n},{tenant},95000\n" for n in ids)


def load_all(load, **files):
    for name, content in files.items():
        (load.folder / f"{name}.csv").write_text(content)
    return gapless.load_all(config=load.config)


# Too many rows would go


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (export(range(51))[:-4], "49 of the 100 rows of 'units', and the last line of units.csv has no end"),
        (export(range(89))[:-1], "11 of the 100"),
        (export(range(500, 600)), "lacks the keys of 100 of the 100"),
        (export(range(51, 300)), "lacks the keys of 51 of the 100"),
    ],
    ids=["cut in a cell", "just over a tenth", "other ids", "just over half"],
)
def test_a_suspect_file_removes_nothing_unless_allowed(load, content, named):
    load(export(range(100)), pk="id")

    message = load.refusal(content)

    assert named in message and "--allow-shrink" in message
    assert load.column("credit") == [95000] * 100
    assert load(allow_shrink=True).removed > 10


@pytest.mark.parametrize(
    ("held", "content"),
    [(100, export(range(90))[:-1]), (100, export(range(50, 150))), (10, export(range(20, 30))[:-1])],
    ids=["a tenth", "half", "few rows"],
)
def test_a_file_within_the_bounds_is_loaded(load, held, content):
    load(export(range(held)), pk="id")

    assert load(content).removed >= 10


def test_a_small_loss_from_a_file_with_no_end_is_named(sqlite_load):
    sqlite_load(export(range(100)), pk="id")

    assert sqlite_load.warnings(export(range(100))[:-1]) == ""
    assert "has no end" in sqlite_load.warnings(export(range(99))[:-1])


def test_with_no_key_every_row_may_differ_but_a_cut_off_file_is_refused(load):
    load(export(range(100)))

    assert load(export(range(500, 600))).removed == 100
    assert "has no end" in load.refusal(export(range(500, 560))[:-4])


def test_a_json_document_needs_no_end_of_line_and_json_lines_do(sqlite_load):
    records = [{"id": n, "staged": n} for n in range(20)]
    sqlite_load(json.dumps(records), "units.json", pk="id")

    assert "has no end" in sqlite_load.refusal("\n".join(map(json.dumps, records[:15])), "units.jsonl")
    assert sqlite_load(json.dumps(records[:15]), "units.json").removed == 5


def test_each_partition_is_guarded_by_its_own_keys_and_files(load):
    load.configure('[tables.units.load]\nfile = "*.csv"\npk = "id"\npartition_by = "tenant"')
    load_all(load, a=export(range(20)), b=export(range(100, 300), "b"))

    for content, named in ((export(range(20, 40)), "lacks the keys"), (export(range(15))[:-2], "a.csv has no end")):
        with pytest.raises(gapless.GaplessError, match=f"{named}.*tenant = 'a'"):
            load_all(load, a=content)
    [result] = load_all(load, a=export(range(15)), b=export(range(100, 300), "b")[:-1])
    assert result.removed == 5


# Foreign keys would act on other rows


@pytest.fixture
def units(load):
    load(export(range(1, 5)), pk="id")
    return load


def test_a_chain_of_cascades_is_refused_with_each_tables_count(units):
    units.source.execute(
        "CREATE TABLE leases (id int PRIMARY KEY, unit bigint REFERENCES UNITS ON DELETE CASCADE)",
        """CREATE TABLE notes (
            id int PRIMARY KEY, lease int REFERENCES leases ON DELETE CASCADE,
            reply_to int REFERENCES notes ON DELETE CASCADE, unit bigint REFERENCES units ON DELETE SET NULL
        )""",
        "INSERT INTO leases VALUES (1, 4), (2, 4), (3, 1)",
        "INSERT INTO notes VALUES (1, 1, NULL, 4), (2, NULL, 1, NULL), (3, NULL, 2, 1), (4, 3, NULL, 4), (5, 3, 4, 1)",
        "UPDATE notes SET reply_to = 3 WHERE id = 1",
    )
    effects = ["delete 2 rows of 'leases'", "delete 3 rows and unlink 1 row of 'notes'"]

    message = units.refusal(export([1, 2, 3]))

    assert all(part in message for part in (*effects, "--cascade")), message
    assert (len(units.rows()), len(units.rows(table="notes"))) == (4, 5)
    assert units.warnings(export([1, 3, 4])) == ""  # nothing refers to 2
    units.configure("[tables.units.load]\ncascade = true")
    assert "--cascade" in units.refusal(export([1, 3]), cascade=False)
    warnings = units.warnings(export([1, 3]))
    assert all(part in warnings for part in effects), warnings
    assert units.rows("id, unit", "notes") == [(4, None), (5, 1)]


@pytest.mark.parametrize(
    ("rule", "code", "is_refused"),
    [
        ("ON DELETE SET DEFAULT", None, True),
        ("ON UPDATE SET NULL", "z", True),
        ("ON UPDATE CASCADE ON DELETE CASCADE", "z", False),
    ],
)
def test_a_row_does_not_lose_its_parent_unasked(load, rule, code, is_refused):
    load.source.execute(
        "CREATE TABLE units (id int PRIMARY KEY, site int, code text, UNIQUE (site, code))",
        f"CREATE TABLE leases (site int, code text, FOREIGN KEY (site, code) REFERENCES units (site, code) {rule})",
        "INSERT INTO units VALUES (1, 1, 'a'), (2, 1, 'b')",
        "INSERT INTO leases VALUES (1, 'a'), (1, 'b')",
    )
    content = "id,site,code\n1,1,a\n" + (f"2,1,{code}\n" if code else "")

    if is_refused:
        assert "unlink 1 row of 'leases'" in load.refusal(content)
    else:
        load(content)
    assert load.rows("code", "leases") == [("a",), ("b" if is_refused else code,)]


def test_only_the_rows_that_the_load_replaces_may_go_by_cascade(load):
    load.configure(
        '[tables.units.load]\nfile = "units.csv"\n[tables.leases.load]\nfile = "leases.csv"\npartition_by = "tenant"'
    )
    load.source.execute(
        "CREATE TABLE units (id int PRIMARY KEY)",
        "CREATE TABLE leases (id int PRIMARY KEY, tenant text, unit int REFERENCES units ON DELETE CASCADE)",
        "CREATE TABLE bills (lease int REFERENCES leases ON DELETE CASCADE)",
    )
    head = "id,tenant,unit\n1,a,1\n"
    load_all(load, units="id\n1\n2\n3\n4\n", leases=f"{head}2,a,2\n3,b,3\n")

    with pytest.raises(gapless.GaplessError, match="delete 1 row of 'leases'"):
        load_all(load, units="id\n1\n4\n", leases=head)
    load.source.execute("INSERT INTO bills VALUES (2)")
    with pytest.raises(gapless.GaplessError, match="delete 1 row of 'bills'"):
        load_all(load, units="id\n1\n3\n4\n")
    load.source.execute("DELETE FROM bills")
    load_all(load)
    assert load.rows("id", "leases") == [(1,), (3,)]


def test_a_parent_that_is_removed_and_added_again_does_not_unlink_loaded_rows(load):
    load.configure('[tables.units.load]\nfile = "units.csv"\n[tables.leases.load]\nfile = "leases.csv"')
    load.source.execute(
        "CREATE TABLE units (code text UNIQUE, rent int)",
        "CREATE TABLE leases (id int PRIMARY KEY, unit text REFERENCES units (code) ON DELETE SET NULL)",
    )
    load_all(load, units="code,rent\na,1\n", leases="id,unit\n1,a\n")

    with pytest.raises(gapless.GaplessError, match="would empty 'unit'"):
        load_all(load, units="code,rent\na,2\n")
    assert load.rows(table="leases") == [(1, "a")]


def test_a_row_that_stays_is_not_deleted_and_added_again_by_its_own_tables_cascade(load):
    load.source.execute(
        "CREATE TABLE units (id int PRIMARY KEY, code text UNIQUE,"
        " part_of text REFERENCES units (code) ON DELETE CASCADE)",
        "CREATE TABLE leases (unit int REFERENCES units ON DELETE CASCADE)",
        "INSERT INTO units VALUES (1, 'house', NULL), (2, 'flat', 'house')",
        "INSERT INTO leases VALUES (2)",
    )

    assert "foreign key" in load.refusal("id,code,part_of\n3,house,\n2,flat,house\n")
    assert load.rows(table="leases") == [(2,)]


def test_sqlite_finds_children_by_their_parents_collation(sqlite_load):
    sqlite_load.source.execute(
        "CREATE TABLE units (id text COLLATE NOCASE PRIMARY KEY) WITHOUT ROWID",
        "CREATE TABLE leases (unit text REFERENCES units ON DELETE CASCADE)",
        "INSERT INTO units VALUES ('a'), ('b')",
        "INSERT INTO leases VALUES ('B')",
    )

    assert "delete 1 row of 'leases'" in sqlite_load.refusal("id\na\n")


def test_postgres_follows_foreign_keys_between_partitioned_tables(postgres_load):
    postgres_load.source.execute(
        "CREATE TABLE units (id int PRIMARY KEY) PARTITION BY HASH (id)",
        "CREATE TABLE some_units PARTITION OF units FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
        "CREATE SCHEMA billing",
        "CREATE TABLE billing.bills (unit int REFERENCES units ON DELETE CASCADE) PARTITION BY HASH (unit)",
        "CREATE TABLE some_bills PARTITION OF billing.bills FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
        "INSERT INTO units VALUES (1), (2)",
        "INSERT INTO billing.bills VALUES (2)",
    )

    for table in ("units", "some_units"):
        assert "foreign keys delete 1 row of 'billing.bills'. " in postgres_load.refusal("id\n1\n", table=table)


def test_rows_that_the_role_cannot_read_are_not_deleted_unasked(postgres_load):
    postgres_load(export([1, 2]), pk="id")
    postgres_load.source.execute(
        "CREATE TABLE leases (unit bigint REFERENCES units ON DELETE CASCADE)",
        "ALTER TABLE leases ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    )

    assert postgres_load.warnings(export([1, 2, 3])) == ""
    assert "cannot be counted" in postgres_load.refusal(export([1, 2]))
    assert postgres_load(cascade=True).removed == 1


def test_a_child_that_is_committed_during_the_load_is_seen(postgres_load):
    source = postgres_load.source
    postgres_load(export([1, 2]), pk="id")
    source.execute("CREATE TABLE leases (unit bigint REFERENCES units ON DELETE CASCADE)")

    def is_waiting():
        assert source.query(
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )

    with closing(source.connect()) as application:
        application.execute("BEGIN; INSERT INTO leases VALUES (2)")
        committing = threading.Thread(target=lambda: (eventually(is_waiting), application.execute("COMMIT")))
        committing.start()
        assert "delete 1 row of 'leases'" in postgres_load.refusal(export([1]))
        committing.join()


# The application's next id


@pytest.mark.parametrize(
    ("declared", "next_id"),
    [
        ("serial", 8),
        ("bigint GENERATED ALWAYS AS IDENTITY", 8),
        ("int GENERATED BY DEFAULT AS IDENTITY (START 1000)", 1000),
        ("int GENERATED BY DEFAULT AS IDENTITY (START 7)", 8),
        ("int GENERATED BY DEFAULT AS IDENTITY (INCREMENT -1)", -4),
        ("numeric DEFAULT nextval('\"Shared ids\"')", 8),
    ],
)
def test_a_sequence_moves_past_the_loaded_ids_and_never_back(postgres_load, declared, next_id):
    source = postgres_load.source
    source.execute('CREATE SEQUENCE "Shared ids"', f"CREATE TABLE units (id {declared} PRIMARY KEY, v text)")

    postgres_load("id,v\n-3,a\n1,a\n7,a\n")
    postgres_load("id,v\n-3,a\n1,a\n")
    source.execute("INSERT INTO units (v) VALUES ('new')")

    assert source.query("SELECT id FROM units WHERE v = 'new'") == [(next_id,)]


def test_new_rows_are_refused_if_their_sequence_cannot_be_moved(postgres_load):
    postgres_load.source.execute("CREATE TABLE units (id serial PRIMARY KEY)", "REVOKE UPDATE ON units_id_seq FROM app")

    assert "GRANT SELECT, UPDATE ON SEQUENCE units_id_seq" in postgres_load.refusal("id\n1\n")
    assert postgres_load.rows() == []
