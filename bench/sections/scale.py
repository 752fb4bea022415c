"""How time and memory grow with ten times the rows, on a table that has an owner column and a filter."""

import itertools
import time
from contextlib import ExitStack, closing
from functools import partial

from bench import flights
from bench.client import PAGE, Client, last_field, present
from bench.lab import FEED
from bench.measuring import peak_memory, take_turns
from bench.sections.mirror import copy

_TABLE = f'[tables.flights]\nowner_column = "carrier"\nfilters = ["dest"]\n{FEED}'
_ORDERED = '[tables.{0}]\nowner_column = "carrier"\nfilters = ["dest"]\nposition = {{ list_order = "-distance" }}\n'
_ROWS = 50_000
_CHANGES = 100
_LAST_PAGE = 1000
_REQUESTS = 51


def run(lab, report):
    """`owners` has the growth of the server's work on a whole table."""
    lab = lab.first(lab.scaled(_ROWS, least=2 * _LAST_PAGE))
    with ExitStack() as stack:
        small, large = {}, {}
        servers = _whole_table(lab, stack, 1, small), _whole_table(lab, stack, 10, large)
        for (work, unit), value in small.items():
            report.grow(work, [value], [large[work, unit]], 12 if unit == "s" else 1.5, unit)
        once, tenfold = (_requests(server, stack) for server in servers)
        for work in once:
            times = take_turns({"once": (_REQUESTS, once[work]), "tenfold": (_REQUESTS, tenfold[work])})
            report.grow(work, times["once"], times["tenfold"], 1.5)
    _ordered_list(lab, report)


def _ordered_list(lab, report):
    """On tables of its own, since the indexes of `list_order` would change the other figures."""
    with lab.sqlite(10) as source:
        with flights.connect(source) as db:
            db.execute("CREATE TABLE tenth (id INTEGER PRIMARY KEY, carrier TEXT, dest TEXT, distance INTEGER)")
            db.execute("CREATE TABLE whole (id INTEGER PRIMARY KEY, carrier TEXT, dest TEXT, distance INTEGER)")
            db.execute("INSERT INTO whole SELECT id, substr(carrier, 1, 2), substr(dest, 1, 3), distance FROM flights")
            db.execute("INSERT INTO tenth SELECT * FROM whole WHERE id % 10 = 0")
        with lab.gapless(source, _ORDERED.format("tenth") + _ORDERED.format("whole")) as server:
            key = server.key("--scope", "*:read", "--owner", "carrier=DL")
            with closing(Client(server.port, {"X-API-Key": key})) as client:

                def page(table):
                    began = time.perf_counter()
                    body = client.get(f"/v1/me/{table}/items", dest="ATL", limit=10)
                    took = time.perf_counter() - began
                    if body.count(b'"dest":"ATL"') != 10:
                        raise flights.WrongRowsError(f"The list of {table} did not give 10 flights to ATL.")
                    return took

                times = take_turns({table: (_REQUESTS, partial(page, table)) for table in ("tenth", "whole")})
    report.grow("An owner's filtered page in `list_order`", times["tenth"], times["whole"], 1.5)


def _whole_table(lab, stack, times, figures):
    """Mirror it, and put the figures by their work and unit. Returns the server, still running."""
    source = stack.enter_context(lab.sqlite(times))
    server = stack.enter_context(lab.gapless(source, _TABLE))
    for engine, name in {"SQLite": "copy.db", "DuckDB": "copy.duckdb"}.items():
        with lab.folder() as folder:
            finished = copy(server, folder / name, watch_memory=True)
            flights.check("The mirror", flights.read(folder / name), source)
        figures[f"A first mirror into {engine}", "s"] = finished.seconds
        figures[f"Memory of a mirror into {engine}", "MB"] = finished.memory
    figures["Memory of the server", "MB"] = peak_memory(server.server.pid)
    return server


def _requests(server, stack):
    """The work that must not depend on the table's size, each as a function that times it once."""
    db = stack.enter_context(flights.connect(server.source.url))
    rarest = "SELECT {0}, count(*) FROM flights GROUP BY 1 HAVING count(*) > 5 ORDER BY 2, length({0}), 1 LIMIT 1"
    (carrier, owned), (dest, matching) = (db.execute(rarest.format(name)).get for name in ("carrier", "dest"))
    owner_key = server.key("--scope", "flights:read", "--owner", f"carrier={carrier}")
    everyone = stack.enter_context(closing(Client(server.port, server.headers)))
    owner = stack.enter_context(closing(Client(server.port, {"X-API-Key": owner_key})))
    rows, rounds = db.execute("SELECT max(id) FROM flights").get, itertools.count(1)

    def timed(client, path, expected, **params):
        began = time.perf_counter()
        body = client.get(path, **params)
        took = time.perf_counter() - began
        if (found := body.count(b'{"id":')) != expected:
            raise flights.WrongRowsError(f"{path} with {params} gave {found} rows and not {expected}.")
        return took

    def changes():
        """The request's time includes the pass that it waits for."""
        before, first = present(everyone), next(rounds)
        spread = ", ".join(str(first + n * (rows // _CHANGES)) for n in range(_CHANGES))
        db.execute(f"UPDATE flights SET minute = minute + 1 WHERE id IN ({spread})")
        return timed(everyone, "/flights", _CHANGES, **before)

    return {
        "A small owner's first page": partial(timed, owner, "/flights", min(owned, 100), updated_after=0),
        "A filtered page": partial(timed, everyone, "/flights", min(matching, 100), updated_after=0, dest=dest),
        "A run's last page": partial(timed, everyone, "/flights", _LAST_PAGE, **_last_page(everyone, rows)),
        f"A run of {_CHANGES} changes": changes,
    }


def _last_page(client, rows):
    """Walk a run until one page is left, and return that page's parameters."""
    cursor, left = None, rows - _LAST_PAGE
    while left:
        body = client.get("/flights", updated_after=0, limit=min(left, PAGE), starting_after=cursor)
        cursor, left = last_field(body, "next_cursor"), max(left - PAGE, 0)
    return {"updated_after": 0, "limit": _LAST_PAGE, "starting_after": cursor}
