"""What goes wrong. Each upset runs beside the others, and says in `troubles` what it may excuse."""

import shutil
from contextlib import ExitStack, closing, contextmanager

import apsw

from gapless import GaplessError, TryAgainError
from simulator.kernel import kernel
from simulator.rules import MEMBERSHIPS
from simulator.seams import seams
from simulator.troubles import Kind
from simulator.world import DAY, TEAMS


def _some_table(run, rng):
    """Half of a run's upsets hit the same one, since faults hide where two meet."""
    world = run.world
    return rng.choice([run.rng("unlucky"), rng]).choice([*world.sources, "tasks", world.plain[0], *world.links])


@contextmanager
def _at_each_step(hook):
    seams.hooks.append(hook)
    yield
    seams.hooks.remove(hook)


@contextmanager
def _slow(run, rng, tables, seconds):
    """Each pass over these tables waits so long: as it opens the table, or whenever it lets go of it."""
    method = rng.choice(["table", "close"])

    def hook(step):
        if step.method == method and step.side == "source" and run.world.source_name(step.table) in tables:
            kernel.pause(seconds)

    each_pass = seconds * (2 if method == "close" else 1)  # it closes its table after reading, and again at its end
    run.note(f"passes over {tables} take {each_pass} s")
    with run.troubles.during(Kind.SLOW, run.world.served_from(tables), each_pass), _at_each_step(hook):
        yield
    run.note(f"passes over {tables} are quick again")


def slow_passes(run, rng):
    tables = sorted({_some_table(run, rng) for _ in range(rng.randint(1, 3))})
    with _slow(run, rng, tables, rng.choice([0.15, 0.6, 1.2, 3])):
        kernel.pause(rng.uniform(2, rng.choice([10, 10, 10, 50])))


def overload(run, rng):
    """Writes come faster than passes end, for long enough to tell whether anything moves on."""
    everything = run.world.sources
    tables = rng.choice([everything, [*everything, *run.world.links], ["tasks"], rng.sample(everything, 2)])
    work = rng.choice([0.9, 1.3, 2.5])
    with _slow(run, rng, tables, round(work / len(tables), 2)):
        end = kernel.now + 3 * work + rng.uniform(8, 14)
        while kernel.now < end:
            run.application.touch(tables)
            kernel.pause(rng.uniform(0.1, 0.5))


def failing_steps(run, rng):
    """A table, the source or the store fails, always or now and then."""
    side = rng.choice(["source", "store"])
    table = rng.choice([None, _some_table(run, rng), _some_table(run, rng)])
    chance, error = rng.choice([0.02, 0.2, 1]), rng.choice([TryAgainError, GaplessError])

    def hook(step):
        is_hit = step.side == side and step.method != "close" and table in (None, run.world.source_name(step.table))
        if is_hit and kernel.task.process.name != "simulator" and rng.random() < chance:
            raise error(f"The simulator failed a step: {step.method}.")

    run.note(f"{chance:.0%} of the steps in the {side} fail, for {table or 'all tables'}")
    is_for_all = not table or (side, table) == ("store", MEMBERSHIPS)  # each pass looks up how far those are recorded
    with run.troubles.during(Kind.BROKEN, None if is_for_all else run.world.served_from([table])), _at_each_step(hook):
        kernel.pause(rng.uniform(0.1, 6))
    run.note(f"the {side} works again")


def crash(run, rng):
    """A worker is killed before some kind of step, or just after it. Rare kinds are as likely as common ones."""
    kind, turns, victims = rng.choice([*seams.kinds_seen]), rng.randint(1, 3), []

    def hook(step):
        nonlocal turns
        process = kernel.task.process
        turns -= step[:2] == kind and process in workers
        if turns <= 0 and not victims and process in workers and rng.random() < 0.6:
            victims.append(process)
            run.note(f"{process} is killed at {step}")
            run.troubles.note(Kind.BROKEN)
            kernel.kill(process)

    with run.deployment.operator:
        workers = [worker.process for worker in run.deployment.workers]
        with _at_each_step(hook):
            for _ in range(60):
                kernel.pause(0 if victims else 0.1)
        if victims:
            kernel.pause(rng.choice([0, 0.5, 3]))
            run.deployment.start()


def freeze(run, rng):
    """As SIGSTOP, with whatever locks the worker holds."""
    with run.deployment.operator, run.troubles.during(Kind.BROKEN):
        process, seconds = rng.choice(run.deployment.workers).process, rng.uniform(0.5, 7)
        run.application.committed.wait(2)
        kernel.pause(rng.uniform(0, 0.03))
        run.note(f"{process} is frozen for {seconds:.1f} s")
        process.frozen_until = kernel.now + seconds
        kernel.pause(seconds)


@contextmanager
def _stopped(run, rng):
    with run.troubles.during(Kind.BROKEN):
        run.deployment.stop(gently=rng.random() < 0.5)
        yield
        run.deployment.start()


def restart(run, rng):
    with run.deployment.operator, _stopped(run, rng):
        kernel.pause(rng.choice([0, 2, 20]))


def table_leaves_the_settings(run, rng):
    """If there is one, it is a table whose checkpoints outlast its absence."""
    [table] = rng.choices([*run.world.retention], run.world.retention.values())
    with run.deployment.operator, run.troubles.during(Kind.BROKEN, [table]), run.troubles.during(Kind.EXPIRY, [table]):
        for absent, seconds in (({table}, rng.choice([1, 5, 25, 25, 40])), (set(), 0)):
            with _stopped(run, rng):
                run.note(f"the settings lack {absent or 'nothing'}")
                run.world.absent = absent
                run.deployment.configure()
            kernel.pause(seconds)


def _migrate(run, tables, script):
    """`tables` are those that it may put out of reach for a moment."""
    with run.application.transaction(script):
        run.application.db.execute(script)
    run.troubles.note(Kind.SCHEMA)
    if tables:
        run.troubles.note(Kind.BROKEN, tables)


def unrelated_migration(run, rng):
    name = f"scratch{rng.getrandbits(32)}"
    for script in (f"CREATE TABLE {name} (id)", f"DROP TABLE IF EXISTS {name}"):  # a restore may take it
        _migrate(run, (), script)
        kernel.pause(rng.uniform(0, 2))


def column_goes_missing(run, rng, table=None):
    table = table or _some_table(run, rng)
    with run.migrating, run.troubles.during(Kind.BROKEN, run.world.made_from(table)):
        _migrate(run, (), f"ALTER TABLE {table} RENAME spare TO renamed")
        kernel.pause(rng.uniform(0.1, 8))
        _migrate(run, (), f"ALTER TABLE {table} RENAME renamed TO spare")


def lose_trigger(run, rng, table=None):
    table = table or _some_table(run, rng)
    with run.migrating:
        query = "SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ?"
        if names := sorted(name for (name,) in run.application.db.execute(query, (table,))):
            _migrate(run, run.world.made_from(table), f'DROP TRIGGER IF EXISTS "{rng.choice(names)}"')


def break_a_slow_table(run, rng):
    """It must heal though none of its passes is ever quick."""
    table = _some_table(run, rng)
    with _slow(run, rng, [table], 1.2):
        rng.choice([column_goes_missing, lose_trigger])(run, rng, table)
        for _ in range(11):
            run.application.touch([table])
            kernel.pause(2)


def rebuild_table(run, rng):
    """As migration tools do on SQLite. The triggers go with the old table."""
    table = rng.choice([*run.world.plain, *run.world.links, "labels"])
    with run.migrating:
        _migrate(
            run,
            run.world.made_from(table),
            f"CREATE TABLE rebuilt ({run.world.columns()[table]}); INSERT INTO rebuilt SELECT * FROM {table}"
            f" WHERE id <> {rng.randint(1, 6)}; DROP TABLE {table}; ALTER TABLE rebuilt RENAME TO {table}",
        )


def empty_and_refill(run, rng):
    table, db = rng.choice([*run.world.plain, *run.world.links, "labels"]), run.application.db
    with run.application.transaction(f"empties and refills {table}"):
        rows = db.execute(f"DELETE FROM {table} RETURNING *").fetchall()
        for row in rows:
            db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    if table == run.world.large:
        run.troubles.note(Kind.SLOW, [table])


def restore_source(run, rng):
    application = run.application
    with run.migrating, closing(apsw.Connection(":memory:")) as copy:
        with application.turn, copy.backup("main", application.db, "main") as backup:
            backup.step()
        kernel.pause(rng.uniform(0.5, 8))
        with application.turn, application.harmlessly():
            with application.db.backup("main", copy, "main") as backup:
                backup.step()
            application.record("the source is restored")
        run.troubles.note(Kind.SCHEMA)
        run.troubles.note(Kind.BROKEN)


def restore_store(run, rng):
    with run.deployment.operator, run.setting_clock:
        if run.clock_has_gone_back:  # a limit of G5
            return
        with _stopped(run, rng):
            shutil.copytree("store", "backup")
            kernel.pause(2)  # a bare watermark from the backup's own second would pass for the backup's
        kernel.pause(rng.uniform(1, 8))
        with run.troubles.during(Kind.EXPIRY), _stopped(run, rng):
            run.note("the store is restored")
            shutil.rmtree("store")
            shutil.move("backup", "store")
            run.judge.store_was_restored()
        kernel.pause(run.judge.recovery())  # the clock must stay right until the restore has been noticed


def set_clock(run, rng, seconds=None):
    with run.setting_clock:
        run.set_clock(seconds or rng.choice([2, 30, -2, -3600]))
    if run.world.poll:
        run.troubles.note(Kind.BROKEN)
    elif run.world.polls:
        run.troubles.note(Kind.BROKEN, run.world.polls)  # they are overdue at once


def _command(run, rng, *words):
    """It may be killed at any step."""
    chance = rng.choice([0, 0, 0, 0.02])

    def hook(step):
        if kernel.task.process.name.startswith("gapless") and rng.random() < chance:
            kernel.kill(kernel.task.process)

    with _at_each_step(hook):
        return run.deployment.command(*words)


def routine_rescan(run, rng):
    """The daily one, or one that is asked for. Neither excuses anything."""
    if rng.random() < 0.5:
        set_clock(run, rng, DAY + 60)
    else:
        with run.deployment.operator:
            _command(run, rng, "rescan", *rng.sample([*run.world.tables], rng.randint(0, 1)))


def expire(run, rng):
    table = rng.choice([*run.world.tables])
    with run.deployment.operator, run.troubles.during(Kind.EXPIRY, [table]):
        _command(run, rng, "expire", table)


def erase(run, rng):
    table, id_, team = rng.choice([*run.world.tables]), rng.randint(1, 4), rng.choice(TEAMS)
    words, is_in_scope = rng.choice(
        [
            ((), lambda shape, version: True),
            (("--key", str(id_)), lambda shape, version: version.id == id_),
            (
                ("--owner", f"team_id={team}"),
                lambda shape, version: shape == table and version.owner == f"team_id={team}",
            ),
        ]
    )
    shapes = run.world.served_from([run.world.tables[table].source])
    with run.deployment.operator, ExitStack() as stack:
        for kind in (Kind.ERASURE, Kind.BROKEN):  # it holds up the table's passes
            stack.enter_context(run.troubles.during(kind, shapes))
        began = run.history.latest
        if _command(run, rng, "erase", table, *words) == 0:
            run.judge.forgets(shapes, is_in_scope, began)


# With how often each is picked.
UPSETS = {
    slow_passes: 4,
    overload: 1.5,
    failing_steps: 3,
    crash: 4,
    freeze: 1,
    restart: 0.5,
    table_leaves_the_settings: 1,
    unrelated_migration: 1,
    column_goes_missing: 1.5,
    lose_trigger: 1.5,
    break_a_slow_table: 0.5,
    rebuild_table: 1,
    empty_and_refill: 0.5,
    restore_source: 1,
    restore_store: 0.7,
    set_clock: 1,
    routine_rescan: 1.5,
    expire: 0.7,
    erase: 1.5,
}
