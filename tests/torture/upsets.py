"""What goes wrong. Each upset takes the run, and leaves it fit for the next."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import wraps

from torture import migrations
from torture.backups import MySqlBackup, PostgresBackup, SqliteBackup
from torture.clients import PutOffError
from torture.clock import DAY
from torture.history import EVERYONE, MEMBER, TABLES
from torture.sync_clients import Sync


def _migrating(migration):
    @wraps(migration)
    def upset(run):
        run.app.end_all()
        migration(run.app)
        if migration in migrations.DAMAGING:
            run.judge.out_of_reach.update(TABLES)
            for _ in range(run.random.randrange(4)):
                run.app.commit()
            if run.random.random() < 0.3:  # open transactions now hold up the repair
                run.play(0.1)
        else:
            for table in TABLES:
                run.look(table)
        run.recover(run.judge.heals_itself)

    return upset


def flood(run):
    """Real changes, then enough writes that change nothing to push those out of a SQLite table's ring."""
    app = run.app
    app.end_all()
    app.execute("BEGIN IMMEDIATE" if app.engine == "sqlite" else "BEGIN")
    app.execute("UPDATE accounts SET balance = balance + 1", "UPDATE entries SET amount = amount + 1")
    for _ in range(100):  # `tampering` has made the ring small
        app.db.execute("UPDATE accounts SET note = note WHERE id < 8")
    app.execute("COMMIT")
    app.record()


def race_the_passes(run):
    """Commits land at every point of a pass: before its snapshot, after it, and as it lets the queue go."""
    done = threading.Event()

    def ask_for_passes(table):
        while not done.is_set():
            run.servers.get(table, EVERYONE, f"/{table}", limit=1)

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask_for_passes, table) for table in TABLES]
        try:
            for _ in range(6):
                for _ in range(40):
                    run.app.step()
                for table in TABLES:
                    run.look(table)
        finally:
            done.set()
    for asker in askers:
        asker.result()


def race_the_cuts(run):
    """Commits that change every table land in the middle of rounds, while a sync client asks for one after another."""
    _race_a_sync_client(run, EVERYONE)


def race_the_memberships(run):
    """The same for a member, whom many of those commits move to another company."""
    _race_a_sync_client(run, MEMBER)


def _race_a_sync_client(run, reader):
    client, done = Sync(run.servers, run.judge, reader), threading.Event()
    held = []  # to be judged once the history is complete

    def sync_again_and_again():
        while not done.is_set():
            committed = run.judge.due(time.monotonic())
            if first_page := client.run_unjudged():
                held.append((client.tables, 0 if first_page["stale"] else committed))

    run.app.end_all()
    with ThreadPoolExecutor() as threads:
        syncing = threads.submit(sync_again_and_again)
        try:
            for _ in range(60):
                move = f"UPDATE shares SET company_id = {run.random.randint(1, 3)}, login = '{MEMBER}', revoked = NULL"
                run.app.touch(*[move] * (run.random.random() < 0.3))
                time.sleep(run.random.uniform(0, 0.01))
        finally:
            done.set()
    syncing.result()
    for tables, earliest in held:
        run.judge.same_instant(client, tables, earliest)


def take_a_table_away(run):
    """It keeps its last state, and the other table stays fresh."""
    app = run.app
    app.end_all()
    run.judge.out_of_reach.add("entries")
    app.tables = ("accounts",)
    if app.engine == "postgres" and run.random.random() < 0.5:
        with closing(app.source.connect()) as holder, holder.transaction():
            holder.execute("LOCK TABLE entries")
            run.play(0.2)
            app.end_all()
        app.tables = TABLES
        app.record()
    else:
        app.commit("ALTER TABLE entries RENAME TO away")
        run.play(0.4)
        app.end_all()
        app.tables = TABLES
        app.commit("ALTER TABLE away RENAME TO entries")
    run.recover(run.judge.heals_itself)


def take_the_memberships_away(run):
    """The member is shown nothing later, whatever happens meanwhile."""
    app = run.app
    run.judge.out_of_reach.add("shares")
    app.commit("ALTER TABLE shares RENAME COLUMN revoked TO ended")
    app.commit(f"UPDATE shares SET company_id = {run.random.randint(1, 3)}")
    for client in run.clients:
        if client.reader == MEMBER:
            app.touch()
            with suppress(PutOffError):
                client.turn(limit=100)
    app.commit("ALTER TABLE shares RENAME COLUMN ended TO revoked")
    run.recover(run.judge.heals_itself)


def restore_the_source(run):
    app = run.app
    app.end_all()
    if app.engine == "sqlite":
        backup = SqliteBackup(app.db)
    else:
        kind = MySqlBackup if app.engine == "mysql" else PostgresBackup
        backup = during_an_outage(run, lambda: kind(run.servers.cluster, app.source.url))
        run.recover(run.judge.heals_itself)
    run.play(0.5)
    if run.random.random() < 0.3:
        app.end_all()
        migrations.change_a_column(app)
    app.end_all()
    if app.engine == "sqlite":
        backup.restore()
    else:
        during_an_outage(run, backup.restore)
    app.record()
    for _ in range(run.random.randrange(8)):  # new entries in the queue take the places of lost ones
        app.commit()
    run.recover(run.judge.heals_itself)


def during_an_outage(run, work):
    run.judge.out_of_reach.update(TABLES)
    run.app.close()
    result = work()
    run.app.connect()
    return result


def set_the_clock_ahead(run):
    clock = run.servers.clock
    clock.set(clock.highest + run.random.choice((2, 6, 3600, 400 * DAY)))


def set_the_clock_back(run):
    """Until it is next set."""
    clock = run.servers.clock
    clock.set(clock.offset - run.random.choice((1, 5, 3600, 400 * DAY)))


def _kill_in_a_pass(run, sites):
    run.app.touch()
    time.sleep(run.random.uniform(0, 0.03))
    for site in sites:
        site.kill()
    run.judge.tally["servers killed"] += len(sites)


def kill_a_server(run):
    """Where there is another, clients go on with that."""
    _kill_in_a_pass(run, [run.random.choice(run.servers.sites)])
    run.play(0.5)
    if run.random.random() < 0.5:
        run.app.end_all()
        run.judge.out_of_reach.update(TABLES)
        run.random.choice(migrations.DAMAGING + migrations.HARMLESS)(run.app)
        run.app.commit()
    run.servers.start()
    run.recover(run.judge.crash_safe)


def kill_the_mirror(run):
    """It stays dead for the rest of the round, so that passes also meet many commits at once."""
    run.app.touch()
    time.sleep(run.random.uniform(0, 0.05))
    run.servers.kill_mirror()
    run.look_at_the_mirror()
    run.play(0.3)
    run.app.end_all()
    copy = {}

    def read(table):
        if table not in copy:
            run.servers.run_mirror()
            copy.update(run.servers.mirrored() or {table: {}})
        columns = next(iter(run.judge.history.view(table, EVERYONE).values()), ())
        # A column that has gone away stays in a mirror, as nulls.
        return {
            id_: {name: value for name, value in row.items() if name in columns or value is not None}
            for id_, row in copy.pop(table).items()
        }

    run.judge.crash_safe(read)


def restore_the_store(run):
    """With the servers stopped and the clock right. `gapless expire` then makes every client start again."""
    servers = run.servers
    _kill_in_a_pass(run, servers.sites)
    backup = servers.back_up_store()
    servers.start()
    run.recover(run.judge.crash_safe)
    run.play(0.5)
    _kill_in_a_pass(run, servers.sites)
    backup.restore()
    servers.clock.set(servers.clock.highest)
    run.judge.expiries += 1
    servers.sites[0].run("expire")
    servers.start()
    run.recover(run.judge.heals_itself)


UPSETS = (
    *map(_migrating, migrations.DAMAGING + migrations.HARMLESS),
    flood,
    race_the_passes,
    race_the_cuts,
    race_the_memberships,
    take_a_table_away,
    take_the_memberships_away,
    restore_the_source,
    set_the_clock_ahead,
    set_the_clock_back,
    kill_a_server,
    kill_the_mirror,
    restore_the_store,
)
