"""Loading a CSV file, beside sqlite-utils."""

from functools import partial

from bench import flights
from bench.lab import OURS, PEERS
from bench.measuring import command, take_turns
from support.site import GAPLESS

_PEER = "sqlite-utils"


def _load(site, file):
    # As text, time_hour is stored as it is written, which is what sqlite-utils does.
    options = ("--pk", "id", "--type", "time_hour=text")
    return command(*site.command, "load", file, "flights", *options, cwd=site.folder)


def _sqlite_utils(site, file):
    """It is told the types, which takes it a third of the time. Gapless detects them."""
    options = ("--csv", "--pk", "id", "--empty-null", "--batch-size", 10_000, "--silent", "--no-detect-types")
    types = [word for name in flights.COLUMNS if name not in flights.TEXT for word in ("--type", name, "integer")]
    return command(PEERS / "sqlite-utils", "insert", site.source.url, "flights", file, *options, *types)


def run(lab, report):
    with lab.folder() as folder:
        flights.write_csv(file := folder / "flights.csv", flights.read(lab.flights))
        checked = set()

        def first_load(name, loader, program=GAPLESS):
            with lab.folder() as scratch, lab.site(database := scratch / "loaded.db", command=program) as site:
                database.touch()
                took = loader(site, file).seconds
                if name not in checked:
                    flights.check(name, flights.read(database), lab.flights)
                    checked.add(name)
                return took

        loaders = {name: (3, partial(first_load, name, _load, program)) for name, program in lab.versions.items()}
        times = take_turns({**loaders, _PEER: (1, partial(first_load, _PEER, _sqlite_utils))})
        report.compare("Load a CSV file", _PEER, times[OURS], times[_PEER])
        report.compare_versions("Load a CSV file", times)
