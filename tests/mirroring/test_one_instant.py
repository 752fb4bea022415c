"""From a Gapless server, all the tables come in one request and go in with one commit."""

import json
import subprocess
import threading
from contextlib import closing

import pytest

import gapless
from gapless import ConfigError, GaplessError, TryAgainError
from gapless.mirroring import http, offers, transfer
from support.site import kill

pytestmark = pytest.mark.parametrize("source", ["sqlite"], indirect=True)

ORDERS = "WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < 20) SELECT i, 'open' FROM s"


@pytest.fixture
def key(api):
    """To a server of 20 orders, a line for each, and a keyless table."""
    api.source.execute(
        "CREATE TABLE orders (id integer PRIMARY KEY, status text)",
        "CREATE TABLE lines (id integer PRIMARY KEY, order_id integer)",
        "CREATE TABLE notes (body text)",
        f"INSERT INTO orders {ORDERS}",
        "INSERT INTO lines SELECT id, id FROM orders",
        "INSERT INTO notes VALUES ('same'), ('same')",
    )
    return api.serve("[tables.orders.watermark]\n[tables.lines.position]\n[tables.notes]").key(raw=True)


@pytest.fixture
def mirror(api, key, monkeypatch):
    monkeypatch.setattr(offers, "_PAGE_ROWS", 4)
    monkeypatch.setattr(transfer, "_WORK_PER_SAVE", 0)
    return lambda copy, **options: gapless.mirror(api.url, copy.url, api_key=key, **options)


@pytest.fixture
def before_sync_request(monkeypatch):
    """Holds functions to call before the mirror's next sync requests, and counts those in `sent`."""

    class Hooks(list):
        sent = 0

    hooks, send = Hooks(), http.Http.send

    def sending(self, request, **options):
        if request.method == "POST":
            hooks.sent += 1
            if hook := hooks and hooks.pop(0):
                hook()
        return send(self, request, **options)

    monkeypatch.setattr(http.Http, "send", sending)
    return hooks


def cut_off():
    raise TryAgainError("The line went dead.")


def contents(database, tables=("orders", "lines", "notes")):
    return [database.query(f"SELECT * FROM {table} ORDER BY 1") for table in tables]


def test_no_run_leaves_a_line_without_its_order(api, mirror, copy):
    done, newest = threading.Event(), set()

    def write():
        with closing(api.source.connect()) as db:
            number = 20
            while not done.wait(0.01):
                number += 1
                db.execute(f"""BEGIN IMMEDIATE; INSERT INTO orders VALUES ({number}, 'open');
                    INSERT INTO lines VALUES ({number}, {number}); DELETE FROM lines WHERE id = {number - 20};
                    DELETE FROM orders WHERE id = {number - 20}; COMMIT""")

    (writer := threading.Thread(target=write)).start()
    try:
        while len(newest) < 5:
            mirror(copy)
            orders = copy.query("SELECT id FROM orders ORDER BY 1")
            assert orders == copy.query("SELECT order_id FROM lines ORDER BY 1")
            newest.add(orders[-1])
    finally:
        done.set()
        writer.join()


def test_a_run_that_is_cut_off_changes_no_table(api, mirror, copy, before_sync_request):
    mirror(copy)
    before = contents(copy)
    api.source.execute("DELETE FROM orders WHERE id > 10", "DELETE FROM lines WHERE id > 10", "DELETE FROM notes")
    before_sync_request += [None] * 4 + [cut_off]

    with pytest.raises(TryAgainError):
        mirror(copy)

    assert contents(copy) == before
    assert mirror(copy).removed == 22


def test_a_first_copy_goes_on_and_catches_up_before_it_appears(api, mirror, copy, before_sync_request):
    before_sync_request += [None] * 8 + [cut_off]
    with pytest.raises(TryAgainError):
        mirror(copy)
    api.source.execute("DELETE FROM lines WHERE id = 1", "DELETE FROM orders WHERE id = 1")
    before_sync_request.sent = 0

    assert mirror(copy).added == 40

    assert before_sync_request.sent <= 4  # of 10 pages, and the catching up
    assert contents(copy) == contents(api.source)


def test_a_new_table_joins_the_others_at_their_instant(api, mirror, copy, before_sync_request):
    mirror(copy, tables="lines")
    api.source.execute("DELETE FROM lines WHERE id > 18", "DELETE FROM orders WHERE id > 18")
    before_sync_request += [None] * 3 + [cut_off]
    with pytest.raises(TryAgainError):
        mirror(copy, tables=["lines", "orders"])
    assert copy.query("SELECT count(*) FROM lines") == [(20,)]

    result = mirror(copy)

    assert {name: (t.status, t.added, t.removed) for name, t in result.tables.items()} == {
        "lines": ("current", 0, 2),
        "orders": ("created", 18, 0),
        "notes": ("created", 2, 0),
    }


def test_a_column_that_must_be_read_again_keeps_the_instant(api, mirror, make_database, before_sync_request):
    copy = make_database("duckdb")
    mirror(copy)
    api.source.execute("UPDATE lines SET order_id = 0.5 WHERE id = 1", "UPDATE lines SET order_id = 'x' WHERE id = 20")
    api.source.execute("UPDATE lines SET order_id = 2 * id WHERE id BETWEEN 3 AND 9")
    meanwhile = "DELETE FROM lines WHERE id = 2; DELETE FROM orders WHERE id = 2"
    before_sync_request += [None, lambda: api.source.execute(meanwhile)]

    result = mirror(copy)

    assert [result.tables[name].removed for name in ("orders", "lines")] == [1, 1]
    assert copy.query("SELECT order_id FROM lines WHERE id IN (1, 3, 20) ORDER BY id") == [("0.5",), ("6",), ('"x"',)]


def test_a_table_that_cannot_be_stored_stops_all_unless_they_may_go_on_alone(api, mirror, make_database):
    copy = make_database("postgres", "copy")
    mirror(copy)
    api.source.execute("UPDATE orders SET status = 'a' || char(0) WHERE id = 1", "DELETE FROM lines WHERE id = 2")

    for together, lines in ((None, 20), (False, 19)):
        with pytest.raises(GaplessError, match=r"'orders': .* U\+0000") as failure:
            mirror(copy, together=together)

        assert (failure.value.exit_code, copy.query("SELECT count(*) FROM lines")) == (3, [(lines,)])


def test_a_repair_keeps_the_instant(api, key, mirror, sqlite_copy, before_sync_request):
    mirror(sqlite_copy, tables=["orders", "lines"])
    sqlite_copy.execute("DELETE FROM lines WHERE id = 5")
    late = "INSERT INTO orders VALUES (99, 'open'); INSERT INTO lines VALUES (99, 99)"
    before_sync_request += [None, lambda: api.source.execute(late)]

    checked = gapless.verify(api.url, sqlite_copy.url, api_key=key, repair=True)

    assert {name: check.status for name, check in checked.tables.items()} == {"lines": "repaired", "orders": "exact"}
    assert contents(sqlite_copy, ["orders", "lines"]) == contents(api.source, ["orders", "lines"])


def test_together_is_refused_where_the_server_cannot_promise_it(api, mirror, sqlite_copy):
    with pytest.raises(ConfigError, match="cannot show several tables at one instant"):
        mirror(sqlite_copy, style="tables", together=True)


def test_many_tables_cost_two_requests_when_quiet_and_one_for_each_change_when_followed(api, sqlite_site, request):
    names = [f"t{number}" for number in range(60)]
    api.source.execute(*(f"CREATE TABLE {name} (id integer PRIMARY KEY)" for name in names))
    key = api.serve("".join(f"[tables.{name}]\n" for name in names)).key(raw=True, rate_limit=100_000)

    def remaining():
        return int(api.get("/v1/catalog", key).headers["X-RateLimit-Remaining"])  # which itself costs one

    gapless.mirror(api.url, sqlite_site.folder / "copy.db", api_key=key)
    at_first = remaining()
    gapless.mirror(api.url, sqlite_site.folder / "copy.db", api_key=key)
    assert at_first - (before_following := remaining()) - 1 == 2

    process = sqlite_site.spawn("mirror", api.url, "copy.db", "--follow", "--json", key=key, stdout=subprocess.PIPE)
    request.addfinalizer(lambda: kill(process))
    process.stdout.readline()
    for name in ("t7", "t59"):
        api.source.execute(f"INSERT INTO {name} VALUES (1)")
        assert [table["name"] for table in json.loads(process.stdout.readline())["tables"]] == [name]
    assert before_following - remaining() - 1 <= 2 + 3  # the start, the two changes, and the request that is held
