"""Objects made from several tables: whether the work follows the change."""

import itertools
import time
from contextlib import ExitStack, closing, contextmanager

from bench import flights
from bench.client import Client, resumption
from bench.lab import ENGINES
from bench.measuring import take_turns

_ORDERS = 100_000
_LINES = 5  # in each order
_REQUESTS = 51
_OBJECTS = """
[tables.orders.watermark]
[tables.orders.fields]
customer = "customer_id.name"
lines = { children = "lines.order_id", columns = ["id", "item", "quantity", "cents"] }
"""


def run(lab, report):
    orders = lab.scaled(_ORDERS)
    for engine in ENGINES:
        with report.unless_unavailable(engine), _databases(lab, engine) as new_database:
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
        "INSERT INTO customers VALUES (1, 'The only one', 0)",
        f"{numbers(orders)} INSERT INTO orders SELECT n, 1, 'open', 'Order ' || n FROM numbers",
        f"{numbers(orders * _LINES)} INSERT INTO lines"
        f" SELECT n, (n - 1) / {_LINES} + 1, 'Item ' || (n % 997), n % 7, n % 9973 FROM numbers",
        "CREATE INDEX orders_by_customer ON orders (customer_id)",
        "CREATE INDEX lines_by_order ON lines (order_id)",
        "ANALYZE",
    )
    with flights.connect(source) as db:
        for statement in statements:
            db.execute(statement)
    return source


def _changes(lab, report, engine, new_database, orders):
    with ExitStack() as stack:
        small, large = (_Shop(lab, stack, new_database(size), size) for size in (orders // 10, orders))
        writes = {
            f"A change to one line, among {orders // 10:,} orders": small.change_a_line,
            f"Among {orders:,} orders": large.change_a_line,
            "A write to an unused column of those orders' customer": large.count_a_login,
        }
        for work, times in take_turns({work: (_REQUESTS, write) for work, write in writes.items()}).items():
            report.figure(work, times, "s", engine)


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

    def count_a_login(self):
        took, sent = self._timed("UPDATE customers SET logins = logins + 1 WHERE id = 1")
        if sent:
            raise flights.WrongRowsError("A write to an unused column sent orders.")
        return took

    def _timed(self, statement):
        before = resumption(self._client.json("/orders", updated_after=0, limit=1))
        began = time.perf_counter()
        self._db.execute(statement)
        sent = self._client.json("/orders", **before)["data"]
        return time.perf_counter() - began, sent
