"""The sample application. Like most, it reads the clock for `updated_at` as it starts a write, and commits later."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import apsw

from gapless.clock import system_clock
from gapless.db.sqlite import connect, transaction

TABLES = ("orders", "lines", "messages", "products")
CUSTOMERS = ("acme", "globex", "initech", "umbrella")
SLOWEST = 4.0  # seconds from a slow job's reading of the clock to its commit, at most

_FIRST_ROWS = {"orders": 5000, "messages": 3000, "products": 1000}
_HOT_PRODUCT = 1
_INSERTS = {
    "orders": "INSERT INTO orders (customer, cents, updated_at) VALUES (:customer, :n, :now)",
    "messages": "INSERT INTO messages (customer, subject, updated_at) VALUES (:customer, 'Invoice ' || :n, :now)",
    "products": "INSERT INTO products (name, updated_at) VALUES ('Part ' || :n, :now)",
}
_ADD_LINE = "INSERT INTO lines (order_id, updated_at) VALUES (?, ?)"
_EDITS = {
    "orders": "status = iif(status = 'new', 'paid', 'shipped')",
    "lines": "quantity = quantity + 1",
    "messages": "folder = iif(folder = 'inbox', 'archive', 'inbox')",
    "products": "sold = sold + 1",
}


def create(path: Path) -> None:
    with closing(connect(path, create=True)) as db:
        db.execute(files(__package__).joinpath("shop.sql").read_text()).fetchall()
        with transaction(db, write=True):
            for table, rows in _FIRST_ROWS.items():
                db.executemany(_INSERTS[table], (_values() for _ in range(rows)))
            db.execute("INSERT INTO lines (order_id, updated_at) SELECT id, updated_at FROM orders")


def _values() -> dict[str, int | str]:
    return {"now": system_clock(), "customer": random.choice(CUSTOMERS), "n": random.randrange(100, 100_000)}


def _any_row(table: str) -> str:
    return f"id = (SELECT 2 + abs(random()) % max(id) FROM {table}) AND deleted_at IS NULL"


def _edit(table: str, where: str) -> str:
    return f"UPDATE {table} SET {_EDITS[table]}, updated_at = :now WHERE {where}"


class Writers:
    """Each writer is a function that makes one write, to be called again and again by a thread of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()

    def all(self) -> list[Callable[[], None]]:
        return [self._clerk] * 3 + [self._slow_job] * 3 + [self._best_seller]

    def counts(self) -> Counter[str]:
        """The commits that changed a row so far, by kind: ordinary, soft delete, hard delete, slow and hot."""
        with self._counting:
            return self._counts.copy()

    def _clerk(self) -> None:
        table = random.choice(TABLES)
        writes = [
            ("ordinary", _edit(table, _any_row(table))),
            ("ordinary", _INSERTS.get(table, _INSERTS["orders"])),  # a new line comes with a new order
            ("soft delete", f"UPDATE {table} SET deleted_at = :now, updated_at = :now WHERE {_any_row(table)}"),
            ("hard delete", f"DELETE FROM {table} WHERE {_any_row(table)}"),
        ]
        [(kind, sql)] = random.choices(writes, weights=(70, 22, 6, 2))
        self._commit(kind, sql, _values())
        time.sleep(random.uniform(0, 0.04))

    def _slow_job(self) -> None:
        """Waits between reading the clock and committing, as it would for a payment provider or a lock."""
        table, values = random.choice(TABLES), _values()
        time.sleep(random.uniform(0.5, SLOWEST))
        self._commit("slow", random.choice([_INSERTS["orders"], _edit(table, _any_row(table))]), values)

    def _best_seller(self) -> None:
        self._commit("hot", _edit("products", f"id = {_HOT_PRODUCT}"), _values())
        time.sleep(0.02)

    def _commit(self, kind: str, sql: str, values: dict[str, int | str]) -> None:
        with closing(self._connect()) as db, transaction(db, write=True):
            db.execute(sql, values)
            changed, new_id = db.changes(), db.last_insert_rowid()
            if sql == _INSERTS["orders"]:
                db.executemany(_ADD_LINE, [(new_id, system_clock())] * random.randint(1, 3))
        with self._counting:
            self._counts[kind] += changed

    def _connect(self) -> apsw.Connection:
        db = connect(self._path, wait=60)
        db.pragma("synchronous", "normal")
        db.pragma("foreign_keys", True)
        return db
