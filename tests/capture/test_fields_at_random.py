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

from support.objects import Oracle, World

SEEDS = range(int(os.environ.get("GAPLESS_TEST_SEEDS", "5")))


def by_id(objects):
    return {made["id"]: made for made in objects}


def attempt(db, statements):
    for statement in statements:
        with suppress(apsw.ConstraintError, psycopg.IntegrityError, pymysql.IntegrityError):
            db.execute(statement)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pass_sends_exactly_the_objects_that_changed_without_a_rescan(source, rig, seed):
    world = World(Random(seed), source.engine)
    source.execute(*world.schema())
    with closing(source.connect()) as db:
        if source.engine == "sqlite":
            db.pragma("foreign_keys", seed % 4 > 0)
        attempt(db, (world.write(["insert"]) for _ in range(150)))
        rig.start(world.settings).sync("t0")
        before = by_id(Oracle(world, db).objects())

        for _ in range(30):
            writes = [world.write() for _ in range(world.random.choice([1, 1, 2, 6]))]
            attempt(db, writes)
            changes, now = rig.sync("t0"), by_id(Oracle(world, db).objects())

            assert by_id(json.loads(b"[%s]" % rig.listing("t0"), parse_float=Decimal)) == now, writes
            assert by_id(changes.put) == {key: made for key, made in now.items() if made != before.get(key)}, writes
            assert by_id(changes.deleted) == {key: made for key, made in before.items() if key not in now}, writes
            assert not changes.rescanned, writes
            before = now
