"""A night's exports: settings, several files for a table, partitions, and all tables in one transaction."""

import gc
import json
import os
import re
import sqlite3
import threading
import time
import tracemalloc
from contextlib import closing

import pytest

import gapless
from support.site import eventually

TWO_TABLES = """
[tables.lines.load]
file = "in/lines*.csv"
pk = "id"
[tables.orders.load]
file = "in/orders*.csv"
pk = "id"
"""
TENANTS = '[tables.units.load]\nfile = "in/*.csv"\npartition_by = "tenant"\n'


def export(folder, **files):
    """These are all of the night's files."""
    (folder / "in").mkdir(exist_ok=True)
    for old in (folder / "in").iterdir():
        old.unlink()
    for name, text in files.items():
        (folder / "in" / f"{name}.csv").write_text(text)


def load_all(load, **files):
    export(load.folder, **files)
    return {each.table: (each.added, each.changed, each.removed) for each in gapless.load_all(config=load.config)}


def refusal(load, **files):
    with pytest.raises(gapless.GaplessError) as refused:
        load_all(load, **files)
    return str(refused.value)


def test_the_settings_read_an_accounting_export_and_a_flag_wins(load):
    load.configure("""
        [tables.units.load]
        header = ["id", "amount", "paid", "day"]
        encoding = "cp1252"
        decimal = ","
        types = { amount = "decimal" }
        nulls = ["00.00.0000", "-"]
        booleans = { true = "Ja", false = "Nein" }
    """)
    content = "1;1.301,50-;Ja;25.12.2026\n2;4,50 €;NEIN;00.00.0000\n3;-;-;-\n"

    assert load.warnings(content.encode("cp1252"), pk="id") == ""
    assert load.rows() == [(1, -1301.5, True, "2026-12-25"), (2, 4.5, False, None), (3, None, None, None)]
    assert load(content.replace("Ja", "Oui"), encoding="utf-8", booleans={"true": "Oui"}).changed == 0


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ('types = { a = "money" }', "no type 'money'"),
        ('booleans = { yes = "Ja" }', "not for 'yes'"),
        ('booleans = { true = "J", false = "j" }', "both"),
        ('quote = "double"', "--quote"),
        ('nuls = ["-"]', "Did you mean 'nulls'"),
    ],
)
def test_a_bad_setting_is_named_with_its_section(sqlite_load, setting, named):
    sqlite_load.configure(f"[tables.units.load]\n{setting}")

    message = sqlite_load.refusal("id\n1\n")

    assert named in message and "[tables.units.load]" in message


def test_several_files_are_one_table_whatever_the_order_of_their_columns(load):
    load.configure('[tables.units.load]\nfile = "in/*.csv"\npk = "id"')

    load_all(load, a="id,zip\n1,10115\n", b="ZIP;ID\n00601;2\n", c="id,zip\n")

    assert load.rows() == [(1, "10115"), (2, "00601")]
    assert "b.csv, line 3: the key id = '1' is also on a.csv, line 2" in refusal(
        load, a="id,zip\n1,a\n", b="id,zip\n2,b\n1,c\n"
    )
    assert "b.csv lacks the column 'zip'" in refusal(load, a="id,zip\n1,a\n", b="id\n2\n")


def test_a_setting_for_one_format_does_not_bar_a_file_of_another(sqlite_load):
    sqlite_load.configure('[tables.units.load]\ndelimiter = ";"')

    assert sqlite_load('{"id": 1}', "units.jsonl").added == 1
    assert "--delimiter does not apply" in sqlite_load.refusal(None, "units.jsonl", delimiter=";")


def test_the_last_of_several_files_is_not_taken_for_the_table(sqlite_site):
    site = sqlite_site.configure(TWO_TABLES)
    export(site.folder, a="id\n1\n", b="id\n2\n")

    assert "name the table" in site.run("load", "in/a.csv", "in/b.csv", code=2).stderr


@pytest.mark.parametrize("pk", ['["id"]', '["tenant", "id"]', "[]"])
def test_a_tenants_file_replaces_only_that_tenants_rows(load, pk):
    load.configure(f"{TENANTS}pk = {pk}")
    load_all(load, a="id,tenant\n1,a\n2,a\n", b="id,tenant\n3,A\n4,A\n5,A\n6,A\n7,A\n")

    assert load_all(load, a="id,tenant\n2,a\n8,a\n") == {"units": (1, 0, 1)}
    assert [number for number, _ in load.rows()] == [2, 3, 4, 5, 6, 7, 8]


def test_one_tenant_can_neither_shrink_unseen_nor_take_anothers_row(load):
    load.configure(f'{TENANTS}pk = "id"')
    large = "id,tenant\n" + "".join(f"{n},large\n" for n in range(10, 30))
    load_all(load, large=large, small="id,tenant\n1,small\n2,small\n3,small\n")

    assert re.search("3 rows to 1.*tenant = 'small'", refusal(load, large=large, small="id,tenant\n1,small\n"))
    assert "line 3: in 'units', this key belongs" in refusal(load, small="id,tenant\n1,small\n10,small\n")
    assert "line 2, column 'tenant'" in refusal(load, small="id,tenant\n1,\n")
    moved = load_all(load, large=large + "3,large\n", small="id,tenant\n1,small\n2,small\n")
    assert moved == {"units": (0, 1, 0)}


def test_the_settings_hold_under_another_name_of_the_table(load):
    load.configure(TENANTS)
    load("id,tenant\n1,a\n")

    load("id,tenant\n2,b\n", table={"sqlite": "UNITS", "postgres": "public.units"}[load.source.engine])

    assert load.rows() == [(1, "a"), (2, "b")]


def test_one_run_reports_the_problem_of_every_file_and_changes_nothing(load):
    tables = ("fine", "absent", "cut")
    load.configure(TWO_TABLES + "".join(f'[tables.{name}.load]\nfile = "in/{name}*.csv"\n' for name in tables))
    one = "id,n\n1,1\n"
    load_all(load, lines=one, orders=one, fine=one, absent=one, cut=one + "2,2\n3,3\n")

    problems = refusal(
        load,
        lines1="id,n\n1,many\n",
        lines2="id,n\n2,2,2\n",
        lines3="id,n\n3,few\n",
        orders1=one + "1,2\n",
        orders2="id,n\n2,1\n2,2\n",
        fine="id,n,new\n5,5,5\n",
        cut=one,
    ).splitlines()

    named = sorted(re.search(r"[\w*]+(?=\.csv)", problem)[0] for problem in problems)
    assert named == ["absent*", "cut", "lines1", "lines2", "lines3", "orders1", "orders2"]
    assert load.rows(table="fine") == [(1, 1)]


@pytest.mark.parametrize("action", ["NO ACTION", "RESTRICT", "CASCADE", "SET NULL"])
@pytest.mark.parametrize("order", [1, -1], ids=["child first", "parent first"])
def test_foreign_keys_need_hold_only_at_the_commit(load, action, order):
    load.configure("".join(f'[tables.{name}.load]\nfile = "in/{name}.csv"\n' for name in ("lines", "orders")[::order]))
    load.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, code text UNIQUE)",
        f"CREATE TABLE lines (id int PRIMARY KEY, of int REFERENCES orders ON DELETE {action})",
    )
    load_all(load, orders="id,code\n1,a\n", lines="id,of\n1,1\n2,1\n")

    changes = load_all(load, orders="id,code\n2,a\n", lines="id,of\n2,2\n3,2\n")

    assert changes == {"orders": (1, 0, 1), "lines": (1, 1, 1)}
    assert "foreign key" in refusal(load, orders="id,code\n3,a\n", lines="id,of\n2,2\n3,3\n")
    assert load.rows(table="lines") == [(2, 2), (3, 2)]


def test_two_postgres_tables_may_refer_to_each_other(postgres_load):
    postgres_load.configure(TWO_TABLES)
    postgres_load.source.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, first int NOT NULL)",
        "CREATE TABLE lines (id int PRIMARY KEY, of int NOT NULL REFERENCES orders)",
        "ALTER TABLE orders ADD FOREIGN KEY (first) REFERENCES lines",
    )
    load_all(postgres_load, orders="id,first\n1,1\n", lines="id,of\n1,1\n")

    changes = load_all(postgres_load, orders="id,first\n2,2\n", lines="id,of\n2,2\n")

    assert changes == {"orders": (1, 0, 1), "lines": (1, 0, 1)}


def test_a_writer_that_takes_the_tables_in_another_order_meets_no_deadlock(postgres_load, monkeypatch):
    monkeypatch.setattr("gapless.loading.targets.postgres.LOCK_WAIT", 60)
    load, source = postgres_load, postgres_load.source
    load.configure(TWO_TABLES)
    load_all(load, orders="id,n\n1,1\n", lines="id,n\n1,1\n")
    results = []
    loading = threading.Thread(target=lambda: results.append(load_all(load, orders="id,n\n1,3\n", lines="id,n\n1,3\n")))

    def the_load_waits():
        assert source.query("SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'orders'::regclass")

    with closing(source.connect()) as writer:
        writer.execute("BEGIN; UPDATE orders SET n = 2")
        loading.start()
        eventually(the_load_waits)
        writer.execute("UPDATE lines SET n = 2; COMMIT")
    loading.join()

    assert results == [{"orders": (0, 1, 0), "lines": (0, 1, 0)}]


def test_memory_does_not_grow_with_the_number_of_tables(sqlite_load):
    export(sqlite_load.folder, rows="id,price\n" + "".join(f"{n},{n}.5\n" for n in range(3000)))

    def peak(tables):
        sqlite_load.configure("".join(f'[tables.t{n}.load]\nfile = "in/rows.csv"\n' for n in range(tables)))
        gc.disable()  # the command collects garbage rarely
        tracemalloc.start()
        try:
            gapless.load_all(config=sqlite_load.config)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    peak(1)  # which imports what a load needs
    assert peak(6) < 1.5 * peak(1)


def test_a_databases_own_time_limits_do_not_end_a_load(postgres_load):
    load, source = postgres_load, postgres_load.source
    limits = source.query(
        "SELECT name FROM pg_settings WHERE name ~ '^(statement|transaction|idle_in_transaction_session)_timeout$'"
    )
    source.execute(
        "CREATE TABLE units (id int PRIMARY KEY)",
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.7); RETURN NULL; END'",
        "CREATE TRIGGER dawdle AFTER INSERT ON units EXECUTE FUNCTION dawdle()",
        *(f"ALTER DATABASE {source.url.rpartition('/')[2]} SET {name} = '500ms'" for (name,) in limits),
    )
    os.mkfifo(pipe := load.folder / "units.csv")

    def export_slowly():  # meanwhile the load's transaction is idle
        with pipe.open("w") as file:
            time.sleep(0.7)
            file.write("id\n1\n")

    threading.Thread(target=export_slowly, daemon=True).start()

    assert load().added == 1


def test_a_mirror_sees_one_night_or_the_next_and_never_a_mix(sqlite_site):
    site = sqlite_site.configure(TWO_TABLES)

    def night(number):
        rows = "id,night\n" + "".join(f"{n},{number}\n" for n in range(300))
        export(site.folder, orders=rows, lines=rows)
        gapless.load_all(config=site.folder / "gapless.toml")

    night(0)
    key = site.start().key("--type", "raw")
    nights = threading.Thread(target=lambda: [night(number) for number in range(1, 9)])
    nights.start()
    seen = []
    while seen != [(8,)]:
        was_last = not nights.is_alive()
        gapless.mirror(site.url, site.folder / "copy.db", api_key=key, together=True)
        with closing(sqlite3.connect(site.folder / "copy.db")) as copy:
            seen = copy.execute("SELECT night FROM orders UNION SELECT night FROM lines").fetchall()
        assert len(seen) == 1 and (seen == [(8,)] or not was_last)
    nights.join()


def test_status_and_the_metrics_show_the_last_load_and_the_last_refusal(sqlite_site):
    site = sqlite_site.configure(TWO_TABLES + 'expect_every = "26h"')
    assert "expects a load every 26h, and none is on record" in site.run("status", code=1).stdout
    export(site.folder, orders="id,n\n1,1\n", lines="id,n\n1,1\n")
    assert site.run("load", "--all").stdout.splitlines()[1] == "orders: 1 added, 0 changed, 0 removed; 1 in all"

    export(site.folder, orders="id,n\n1,1\n", lines1="id,n\n1,a secret\n", lines2="id,n\n2,\n2,\n")
    assert site.run("load", "--all", code=3).stderr.count("Error: lines") == 2

    report = json.loads(site.run("status", "--json").stdout)
    lines, orders = report["tables"]
    assert lines["last_load"] < lines["last_refusal"] and "together with 'lines'" in orders["refusal"]
    assert "lines1.csv, line 2, column 'n'" in report["warnings"][0] and "secret" not in json.dumps(report)
    metrics = site.start().get("/_gapless/metrics", site.key("--type", "raw")).text
    assert 'gapless_table_last_load_timestamp_seconds{table="lines"}' in metrics
    assert 'gapless_table_last_load_refusal_timestamp_seconds{table="lines"}' in metrics

    site.run("load", "orders")
    site.configure(TWO_TABLES + 'expect_every = "0.001s"')
    printed = site.run("status", code=1).stdout
    assert "the last one succeeded" in printed and "The load of 'orders'" not in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,email,rnet\n1,secret,1\n", "lacks these columns of 'units': 'rent'. It has these that the table does not"),
        ("id,email,rent\n1,a,it's secret\n", "column 'rent': '…' is not a whole number."),
        ('id,email,rent\n1,a,"1,234"\n', "'…' could be '…' (pass --decimal .) or '…' (pass --decimal ,)"),
        ("id,email,rent\n1,secret\n", "ends before column 'rent'. Split at ','"),
        ("id,email,rent\n1,secret,1\n2,secret,2\n", "unique"),
        ("secret,secret 2,secret 3\nb,c,d\n", "lacks these columns of 'units': 'id', 'email', 'rent'."),
    ],
    ids=["missing column", "bad cell", "ambiguous", "short row", "the source's rule", "no header"],
)
def test_status_gives_the_cause_of_a_refusal_and_no_cell(site, content, cause):
    site.source.execute("CREATE TABLE units (id int PRIMARY KEY, email text UNIQUE, rent int)")
    site.configure("[tables.units]")
    (site.folder / "units.csv").write_text(content)
    site.run("load", "units.csv", "units", code=3)

    [table] = json.loads(site.run("status", "--json", code=None).stdout)["tables"]

    assert cause.lower() in table["refusal"].lower() and "secret" not in table["refusal"]
