"""Objects made from several tables: whether the work follows the change, and what reading them in costs."""

import itertools
import time
from contextlib import ExitStack, closing, contextmanager

from bench import flights
from bench.client import Client, resumption
from bench.measuring import seconds, take_turns

_LINES = 5  # in each order
_REQUESTS = 51
_FLAT = "[tables.orders.watermark]\n[tables.lines.watermark]"
_OBJECTS = """
[tables.orders.watermark]
[tables.orders.fields]
customer = "customer_id.name"
lines = { children = "lines.order_id", columns = ["id", "item", "quantity", "cents"] }
"""
_CROWDED, _LONELY = 1, 2  # the customer who has all the orders but one, and the one who has that


def run(lab, report):
    orders = 100_000 if lab.rows > 100_000 else lab.rows // _LINES
    for engine in lab.engines:
        with report.unless_unavailable(engine), _databases(lab, engine) as new_database:
            _reading_in(lab, report, engine, new_database, orders)
            _changes(lab, report, engine, new_database, orders)


@contextmanager
def _databases(lab, engine):
    """Gives a function that makes a new source with so many orders."""
    if engine == "SQLite":
        with lab.folder() as folder:
            names = (folder / f"{n}.db" for n in itertools.count())
            yield lambda orders: _fill(next(names), orders)
    else:
        with lab.cluster() as cluster:
            yield lambda orders: _fill(cluster.create_database(), orders)


def _fill(source, orders):
    numbers = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {})".format
    statements = (
        "CREATE TABLE customers (id integer PRIMARY KEY, name text, logins integer)",
        "CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer REFERENCES customers, status text,"
        " note text)",
        "CREATE TABLE lines (id integer PRIMARY KEY, order_id integer REFERENCES orders, item text, quantity integer,"
        " cents integer)",
        f"INSERT INTO customers VALUES ({_CROWDED}, 'Crowded', 0), ({_LONELY}, 'Lonely', 0)",
        f"{numbers(orders + 1)} INSERT INTO orders"
        f" SELECT n, CASE n WHEN 1 THEN {_LONELY} ELSE {_CROWDED} END, 'open', 'Order ' || n FROM numbers",
        f"{numbers((orders + 1) * _LINES)} INSERT INTO lines"
        f" SELECT n, (n - 1) / {_LINES} + 1, 'Item ' || (n % 997), n % 7, n % 9973 FROM numbers",
        "CREATE INDEX orders_by_customer ON orders (customer_id)",
        "CREATE INDEX lines_by_order ON lines (order_id)",
        "ANALYZE",
    )
    with flights.connect(source) as db:
        for statement in statements:
            db.execute(statement)
    return source


def _reading_in(lab, report, engine, new_database, orders):
    def read_in(tables):
        with lab.site(new_database(orders), tables) as server:
            return seconds(server.start)

    times = take_turns({"objects": (3, lambda: read_in(_OBJECTS)), "flat": (3, lambda: read_in(_FLAT))})
    work = f"Reading in orders with {_LINES} lines each, from {engine}"
    report.compare(work, "the two flat tables", times["objects"], times["flat"], 0.5)


def _changes(lab, report, engine, new_database, orders):
    with ExitStack() as stack:
        small, large = (_Shop(lab, stack, new_database(size), size) for size in (orders // 10, orders))
        times = take_turns({"once": (_REQUESTS, small.change_a_line), "tenfold": (_REQUESTS, large.change_a_line)})
        report.grow(f"A change to one child, on {engine}", times["once"], times["tenfold"], 1.5)

        times = take_turns(
            {
                "crowded": (_REQUESTS, lambda: large.count_a_login(_CROWDED)),
                "lonely": (_REQUESTS, lambda: large.count_a_login(_LONELY)),
            }
        )
        work = f"A write to an unused column of a parent with {orders:,} children, on {engine}"
        report.compare(work, "a parent with one child", times["crowded"], times["lonely"], 0.5)


class _Shop:
    """A served source. Each write is timed from its start until a client has the answer that follows it."""

    def __init__(self, lab, stack, source, orders):
        server = stack.enter_context(lab.gapless(source, _OBJECTS))
        self._db = stack.enter_context(flights.connect(source))
        self._client = stack.enter_context(closing(Client(server.port, server.headers)))
        self._lines = itertools.count(1, orders * _LINES // _REQUESTS)

    def change_a_line(self):
        line = next(self._lines)
        took, sent = self._timed(f"UPDATE lines SET cents = -1 WHERE id = {line}")
        if [part["id"] for order in sent for part in order["lines"] if part["cents"] == -1] != [line]:
            raise flights.WrongRowsError(f"A change to line {line} sent {sent}.")
        return took

    def count_a_login(self, customer):
        took, sent = self._timed(f"UPDATE customers SET logins = logins + 1 WHERE id = {customer}")
        if sent:
            raise flights.WrongRowsError("A write to an unused column sent orders.")
        return took

    def _timed(self, statement):
        before = resumption(self._client.json("/orders", updated_after=0, limit=1))
        began = time.perf_counter()
        self._db.execute(statement)
        sent = self._client.json("/orders", **before)["data"]
        return time.perf_counter() - began, sent
