"""Whatever the schema, the fields and the writes, each object is what plain SELECTs say that it is."""

import json
import os
from contextlib import closing, suppress
from decimal import Decimal
from random import Random

import apsw
import psycopg
import pymysql
import pytest

from gapless.sequencer.passes import linking
from support.objects import Oracle, World

SEEDS = range(int(os.environ.get("GAPLESS_TEST_SEEDS", "5")))
CAPTURES = [("sqlite", ""), ("postgres", ""), ("mariadb", ""), ("postgres", 'poll = "1s"')]


def by_id(objects):
    return {made["id"]: made for made in objects}


def attempt(db, statements):
    for statement in statements:
        with suppress(apsw.ConstraintError, psycopg.IntegrityError, pymysql.IntegrityError):
            db.execute(statement)


def drop_triggers(source, table):
    if source.engine == "postgres":
        source.execute(f"ALTER TABLE {table} DISABLE TRIGGER USER")
        return
    listing = {
        "sqlite": "SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name",
        "mysql": "SELECT trigger_name FROM information_schema.triggers"
        " WHERE trigger_schema = DATABASE() AND event_object_table",
    }
    for (name,) in source.query(f"{listing[source.engine]} = '{table}'"):
        source.execute(f"DROP TRIGGER {name}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("source", "capture"), CAPTURES, indirect=["source"])
def test_a_pass_sends_exactly_the_objects_that_changed_without_a_rescan(source, capture, rig, seed, monkeypatch):
    if has_links := seed % 2 == 0:
        monkeypatch.setattr(linking, "LEAST_ROWS", 0)
        monkeypatch.setattr(linking, "LARGEST_SHARE", 1000)
    world = World(Random(seed), source.engine)
    source.execute(*world.schema())
    with closing(source.connect()) as db:
        if source.engine == "sqlite":
            db.pragma("foreign_keys", seed % 4 > 0)
        attempt(db, (world.write(["insert"]) for _ in range(150)))
        rig.start(f"{capture}\n{world.settings}").sync("t0")
        before = by_id(Oracle(world, db).objects())

        # A scan cannot tell which row of a table with no key has changed, and only links can make up for that.
        may_rescan = capture and not (has_links or all(table.key for table in world.tables.values()))
        for turn in range(30):
            if is_unwatched := has_links and turn == 20 and not capture:
                drop_triggers(source, world.random.choice(["t1", "t2"]))
            writes = [world.write() for _ in range(20 if is_unwatched else world.random.choice([1, 1, 2, 6]))]
            attempt(db, writes)
            changes, now = rig.sync("t0"), by_id(Oracle(world, db).objects())

            assert by_id(json.loads(b"[%s]" % rig.listing("t0"), parse_float=Decimal)) == now, writes
            assert by_id(changes.put) == {key: made for key, made in now.items() if made != before.get(key)}, writes
            assert by_id(changes.deleted) == {key: made for key, made in before.items() if key not in now}, writes
            # Its triggers may have told of cascades to t0.
            assert is_unwatched or may_rescan or not changes.rescanned, writes
            before = now
