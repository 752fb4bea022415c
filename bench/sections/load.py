"""Loading a CSV file, and what clients then receive of a reload that changes little."""

from contextlib import closing
from functools import partial

from bench import flights
from bench.client import PAGE, Client, Feed, last_field, present, target
from bench.lab import FEED, PEERS
from bench.measuring import command, take_turns

_CHANGED_EVERY = 1000


def load_file(site, file):
    # As text, time_hour is stored as it is written, which is what sqlite-utils does.
    options = ("--pk", "id", "--type", "time_hour=text")
    return command(*site.command, "load", file, "flights", *options, cwd=site.folder)


def _sqlite_utils(site, file, *flags):
    options = ("--csv", "--pk", "id", "--empty-null", "--batch-size", 10_000, "--silent", *flags)
    return command(PEERS / "sqlite-utils", "insert", site.source.url, "flights", file, *options)


def _sqlite_utils_told(site, file):
    types = [word for name in flights.COLUMNS if name not in flights.TEXT for word in ("--type", name, "integer")]
    return _sqlite_utils(site, file, "--no-detect-types", *types)


def run(lab, report):
    with lab.folder() as folder:
        flights.write_csv(file := folder / "flights.csv", flights.read(lab.flights))

        def first_load(loader):
            with lab.folder() as scratch, lab.site(database := scratch / "loaded.db") as site:
                database.touch()
                took = loader(site, file).seconds
                flights.check(loader.__name__, flights.read(database), lab.flights)
                return took

        loaders = {load_file: 3, _sqlite_utils: 1, _sqlite_utils_told: 2}
        times = take_turns({loader: (repeats, partial(first_load, loader)) for loader, repeats in loaders.items()})
        for loader, how in {_sqlite_utils: "detecting types too", _sqlite_utils_told: "told the types"}.items():
            report.compare("Load a CSV file", f"`sqlite-utils insert`, {how}", times[load_file], times[loader], 4)
        _reload(lab, report, file)


def _reload(lab, report, file):
    flights.write_csv(
        file, (row if row[0] % _CHANGED_EVERY else (*row[:-1], "late") for row in flights.read(lab.flights))
    )
    with lab.sqlite() as source, lab.gapless(source, FEED) as server:
        with closing(Client(server.port, server.headers)) as client:
            before = present(client)
        load_file(server, file)

        def feed(path, cursor_name, **params):
            return Feed(
                server.port,
                page=lambda cursor: target(path, limit=PAGE, **params, **{cursor_name: cursor}),
                cursor=lambda body: last_field(body, "next_cursor"),
                rows=None,
                headers=server.headers,
            )

        styles = {
            "a row feed": (feed("/flights", "starting_after", **before), lab.rows // _CHANGED_EVERY),
            "the tables style": (feed("/v1/raw/flights", "cursor"), lab.rows),
        }
        for style, (pages, expected) in styles.items():
            plain, packed, rows = _received(pages)
            if rows != expected:
                raise flights.WrongRowsError(f"After the reload, {style} gave {rows} rows and not {expected}.")
            what = f"Received after a reload with 0.1% changed, by {style}"
            report.figure(what, [plain / 1000], "kB")
            report.figure(f"{what}, with zstd", [packed / 1000], "kB")


def _received(feed):
    """The bytes of all bodies, plain and compressed, and how many rows they hold."""
    plain, packed, rows, cursor = 0, 0, 0, None
    with closing(Client(feed.port, {**feed.headers, "Accept-Encoding": "zstd"})) as compressing:
        for body in feed.pages():
            plain, rows = plain + len(body), rows + body.count(b'{"id":')
            packed += len(compressing.get(feed.page(cursor)))
            cursor = feed.cursor(body)
    return plain, packed, rows
