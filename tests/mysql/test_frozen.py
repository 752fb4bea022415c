"""G6: a Gapless process that freezes holds up the application only briefly, and one that is merely slow goes on."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import islice

from gapless.config.spec import Spec
from gapless.db.mysql import LONGEST_SILENCE
from gapless.source import open_source

# Far more than the sockets' buffers hold, so that the server is left waiting to send it.
WIDE = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 400) INSERT INTO {} SELECT i FROM n"
FREEZING = """
import os, signal, sys
from gapless.config.spec import Spec
from gapless.db.mysql import Connection
from gapless.source import open_source

url, table = sys.argv[1:]
if table == "writing":
    db = Connection(url)
    with db.transaction():
        db.execute("SELECT 1 FROM writing FOR UPDATE")
        os.kill(os.getpid(), signal.SIGSTOP)
snapshot = open_source(url).snapshot("store")
opened = snapshot.table(Spec(table=table, polled=True), "")
if table == "reading":
    next(rows := opened.all_rows())
os.kill(os.getpid(), signal.SIGSTOP)
"""


def create(source, *tables):
    for table in tables:
        source.execute(
            f"CREATE TABLE {table} (id integer PRIMARY KEY, song text AS (REPEAT('la', 50000)))",
            WIDE.format(f"{table} (id)"),
        )


def test_the_server_ends_the_session_of_a_frozen_process_wherever_it_froze(source):
    tables = ("pausing", "reading", "writing")
    create(source, *tables)
    with ExitStack() as stack:
        frozen = [subprocess.Popen([sys.executable, "-c", FREEZING, source.url, table]) for table in tables]
        for process in frozen:
            stack.enter_context(process)
            stack.callback(process.kill)
        for process in frozen:
            assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGSTOP

        source.execute("SET lock_wait_timeout = 8", f"DROP TABLE {', '.join(tables)}")
    assert not source.query("SHOW TABLES")


def test_a_slow_pass_keeps_its_snapshot_before_during_and_after_a_read(source):
    create(source, "birds")
    with closing(open_source(source.url)) as gapless, ExitStack() as stack:
        reads = []
        for batches_taken in (0, 1, 18, 99):
            snapshot = stack.enter_context(closing(gapless.snapshot("store")))
            table = stack.enter_context(closing(snapshot.table(Spec(table="birds", polled=True), "")))
            rest = table.all_rows()
            reads.append((table, list(islice(rest, batches_taken)), rest))
        source.execute("DELETE FROM birds")
        time.sleep(LONGEST_SILENCE + 1.5)

        for table, taken, rest in reads:
            assert [json.loads(body)["id"] for batch in (*taken, *rest) for body in batch.bodies] == [*range(1, 401)]
            assert len(next(table.all_rows(skip=399)).bodies) == 1
