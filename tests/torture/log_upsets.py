"""What goes wrong with capture from the log, besides all that can with any capture."""

import re

from support.site import eventually
from torture import migrations
from torture.history import EVERYONE, TABLES
from torture.upsets import during_an_outage

_SLOTS = "FROM pg_replication_slots WHERE database = current_database()"


def lose_the_slot(run):
    """Amid open transactions, so that some commit while a new slot is being made. No answer may be stale for it."""
    for _ in range(3):
        run.judge.tally["slots lost"] += len(run.app.source.query(f"SELECT pg_terminate_backend(active_pid) {_SLOTS}"))
        run.play(0.4)
    run.app.end_all()
    eventually(lambda: _log_takes_over(run))


def _log_takes_over(run):
    run.app.touch()
    run.look("entries")
    metrics = run.servers.get(run, EVERYONE, "/_gapless/metrics").text
    assert set(re.findall(r'^gapless_table_capture\{by="(\w+)"', metrics, re.MULTILINE)) == {"log"}, metrics


def write_behind_the_publication(run):
    """It is as it was before anyone can look, or else Gapless must make it again."""
    app = run.app
    app.end_all()
    eventually(lambda: _log_takes_over(run))
    tables = ", ".join((*TABLES, "splits", "shares"))
    off, on = run.random.choice(
        [
            (f"ALTER PUBLICATION gapless DROP TABLE {tables}", f"ALTER PUBLICATION gapless ADD TABLE {tables}"),
            (
                "ALTER PUBLICATION gapless SET (publish = '')",
                "ALTER PUBLICATION gapless SET (publish = 'insert, update, delete, truncate')",
            ),
            ("DROP PUBLICATION gapless", "SELECT"),
        ]
    )
    app.commit(off, *migrations.unseen_writes(app), on)
    for table in TABLES:
        run.look(table)
    run.recover(run.judge.heals_itself)


def restart_the_source(run):
    """A crash may lose asynchronous commits that have been published."""
    app, cluster = run.app, run.servers.cluster
    if len(run.servers.sites) > 1:  # their store is in the same cluster
        return
    mode = run.random.choice(("fast", "immediate"))
    app.touch()
    during_an_outage(run, lambda: (cluster.stop(mode), cluster.start()))
    app.record()
    run.judge.tally["restarts of the source"] += 1
    run.recover(run.judge.heals_itself)


LOG_UPSETS = (lose_the_slot, write_behind_the_publication, restart_the_source)
