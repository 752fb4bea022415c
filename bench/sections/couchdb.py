"""Flights in CouchDB: its feed beside ours, and our mirror of it beside dlt's."""

import os
from functools import partial

import duckdb

from bench import flights
from bench.lab import OURS
from bench.measuring import command, in_turns
from bench.peers import couchdb
from bench.sections.feed import feeds_of, time_feeds
from bench.sections.vendors import DLT
from support.real_vendors import CouchDB
from support.site import GAPLESS

_FLIGHTS = 30_000  # CouchDB takes minutes to take in all of them


def run(lab, report):
    lab = lab.first(_FLIGHTS)
    with couchdb.serving(lab, lab.rows, shards=os.cpu_count()) as theirs:
        with lab.sqlite() as source, lab.gapless(source) as ours:
            times = time_feeds(lab, {**feeds_of({OURS: ours}, 9), "CouchDB": (2, theirs.feed)})
        report.compare(f"Read a feed of {lab.rows:,} rows", "CouchDB", times[OURS], times["CouchDB"])

        programs = {OURS: (*GAPLESS, "mirror", CouchDB.description), "dlt": (*DLT, "couchdb")}
        times = in_turns(1, partial(_first_copy, lab, theirs), programs)
        report.compare(f"Mirror {lab.rows:,} rows of CouchDB into DuckDB", "dlt", times[OURS], times["dlt"])


def _first_copy(lab, server, program):
    with lab.folder() as folder:
        took = command(*program, folder / "copy.duckdb", env=server.env).seconds
        with duckdb.connect(folder / "copy.duckdb", read_only=True) as db:
            rows = db.execute(f"SELECT {', '.join(flights.COLUMNS)} FROM documents ORDER BY id").fetchall()
    flights.check(program, rows, lab.flights)
    return took
