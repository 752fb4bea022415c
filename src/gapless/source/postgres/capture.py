"""Installs, checks and removes what Gapless keeps in a PostgreSQL source: all in the schema `gapless`, but triggers."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import NamedTuple

import psycopg

from gapless.db.postgres import IF_FROZEN, Connection, constant, unhurried
from gapless.errors import GaplessError, TryAgainError
from gapless.source.plan import Plan, capture_name
from gapless.source.postgres import queue, triggers
from gapless.source.postgres.catalog import native
from gapless.source.receipts import another_store, newer_format

FORMAT = 2
SCHEMA, _CAP, _BACKUP_ROLES = (
    files(__package__).joinpath(f"{name}.sql").read_text("utf-8").rstrip(";\n")
    for name in ("schema", "cap", "backup_roles")
)
TABLES = ("queue_reader", "queue_entries", "queue_receipts")
_SETUP_LOCK = 0x6761706C65737301
_OUR_SCHEMA = "Made by Gapless. Remove it with `gapless uninstall`."
_ANY_CAPTURE_NAME = "[a-z0-9_]*_[0-9a-f]{8}"
_OUR_FUNCTION = re.compile(f"gapless_({_ANY_CAPTURE_NAME})_[0-9]+")
_FORMAT_1_QUEUE = re.compile(f"queue_({_ANY_CAPTURE_NAME})")

# Whether a table, and each of its partitions, has a trigger that calls this very function.
_HAS_TRIGGER = """
    SELECT bool_and(EXISTS (
        SELECT FROM pg_trigger JOIN pg_proc AS p ON p.oid = tgfoid
        WHERE tgrelid = member AND tgname = name AND tgenabled::text = enabled AND prosrc = $4 AND prosecdef
          AND (relkind <> 'p' OR has_function_privilege(relowner, tgfoid, 'EXECUTE'))
    ))
    FROM unnest($1::text[], $2::text[], $3::text[]) AS wanted (on_table, name, enabled)
    JOIN pg_class AS c ON c.oid = to_regclass(on_table),
    LATERAL (
        WITH RECURSIVE family (member) AS (
            SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member
        ) SELECT member FROM family
    ) AS members
"""

# The functions whose triggers are on a table that has a foreign table among its partitions or children.
_ABOVE_FOREIGN_TABLES = """
    WITH RECURSIVE above (oid) AS (
        SELECT inhparent FROM pg_inherits JOIN pg_foreign_table ON ftrelid = inhrelid
        UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = above.oid
    )
    SELECT proname FROM above JOIN pg_trigger ON tgrelid = above.oid JOIN pg_proc AS p ON p.oid = tgfoid
    WHERE pronamespace = to_regnamespace('gapless') AND pg_has_role(proowner, 'USAGE')
"""


class PublishedQueueError(GaplessError):
    def __init__(self) -> None:
        super().__init__(
            "A publication FOR ALL TABLES takes in Gapless's queue, and a subscriber that lacks the queue would fail.",
            hint="Run `gapless install` as the tables' owner, which takes the queue out of it.",
        )


class MayNotInstallError(GaplessError):
    def __init__(self, table: str, reason: str) -> None:
        super().__init__(
            f"The triggers on table {table!r} are missing or out of date, and this role may not make them: {reason}.",
            hint="Run `gapless install --role ROLE` as the tables' owner, with CREATE on the database or a schema "
            '`gapless` of its own. Or do without triggers, with poll = "5m".',
        )


class Found(NamedTuple):
    """What the schema `gapless` holds, by the catalog, which any role may read."""

    tables: set[str]
    usable: bool  # whether this role may read and acknowledge the queue
    marked: bool  # whether it has the policy that a restore makes last

    @classmethod
    def read(cls, db: Connection) -> "Found":
        rows = db.execute(
            """
            SELECT relname, has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')
                AND has_table_privilege(oid, 'DELETE'), EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid)
            FROM pg_class AS c WHERE relnamespace = to_regnamespace('gapless') AND relname = ANY ($1::name[])
            """,
            ([*TABLES, "queue_tokens"],),
        ).fetchall()
        return cls({row[0] for row in rows}, all(row[1] for row in rows), any(row[2] for row in rows))

    @property
    def complete(self) -> bool:
        return self.tables == set(TABLES) and self.usable


def is_sound(db: Connection, plan: Plan) -> bool:
    """Whether the queue is there, and each tapped table has its triggers, enabled and up to date."""
    return all(_is_in_place(db, function) for function in triggers.functions(plan)) and Found.read(db).complete


def _is_in_place(db: Connection, function: triggers.Function) -> bool:
    wanted = function.triggers
    [(watched,)] = db.execute(
        _HAS_TRIGGER, ([t.table for t in wanted], [t.name for t in wanted], [t.enabled for t in wanted], function.body)
    )
    return bool(watched)


@contextmanager
def changing(db: Connection) -> Iterator[None]:
    """A transaction for our own DDL. It gives up rather than let the application queue behind a waiting lock."""
    with db.transaction():
        db.execute(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            + unhurried(**IF_FROZEN, jit="off", lock_timeout="5s")
            + f"SELECT pg_advisory_xact_lock({_SETUP_LOCK}); SET LOCAL lock_timeout = '100ms'"
        )
        yield


def refuse_during_restore(db: Connection) -> None:
    """A restore drops our objects and makes them again, and fails if we have made any in between."""
    found = Found.read(db)
    half_made = not found.marked and "queue_tokens" not in found.tables and bool(found.tables or _installed(db))
    restorer = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_restore'"
    if half_made or db.execute(restorer).rowcount:
        raise TryAgainError(
            "The source seems to be in the middle of a restore, so Gapless leaves it alone.",
            hint="If none is running, run `gapless install`.",
        )


def readers(db: Connection) -> set[str]:
    """The stores that have claimed the queue. A copy that was filled from another database can name two."""
    found = Found.read(db)
    if "queue_reader" not in found.tables or not found.usable:
        return set()
    rows = db.execute("SELECT id, format FROM gapless.queue_reader").fetchall()
    require_known_format(max((format_ for _, format_ in rows), default=FORMAT))
    return {reader for reader, _ in rows if reader}


def require_known_format(format_: int) -> None:
    if format_ > FORMAT:
        raise newer_format(format_)


def claim(db: Connection, store_id: str, *, take_over: bool) -> None:
    """Runs no DDL. If there is no queue yet, installing it will claim it."""
    claimed = readers(db)
    if claimed - {store_id} and not take_over:
        raise another_store()
    found = Found.read(db)
    if claimed == {store_id} or "queue_reader" not in found.tables or not found.usable:
        return
    refuse_during_restore(db)
    # The new row changes every table's fingerprint. The receipts were another store's.
    db.execute("DELETE FROM gapless.queue_reader")
    db.execute("INSERT INTO gapless.queue_reader VALUES ($1, $2)", (store_id, FORMAT if found.complete else 1))
    for receipts in found.tables & {"queue_receipts", "queue_tokens"}:
        db.execute(f"DELETE FROM gapless.{receipts}")


def install(db: Connection, plan: Plan) -> None:
    """Call it while `changing`."""
    table = plan.spec.table
    if not all(native(tap.relation).owned for tap in plan.taps):
        raise MayNotInstallError(table, "it does not own every table that needs them")
    # What is sound stays, so that a parent's rebuild neither locks the served table nor costs it a rescan.
    functions = triggers.functions(plan)
    kept = [function.name for function in functions if _is_in_place(db, function)] if Found.read(db).complete else []
    creating = [line for function in functions if function.name not in kept for line in triggers.creating(function)]
    try:
        db.execute(";".join([SCHEMA, triggers.dropping(capture_name(table), but=kept), *creating]))
    except psycopg.errors.InsufficientPrivilege as error:
        raise MayNotInstallError(table, str(error.diag.message_primary)) from None


def is_published(db: Connection) -> bool:
    return bool(db.execute(f"SELECT WHERE {queue.IS_PUBLISHED}").rowcount)


def mend_queue(db: Connection) -> None:
    try:
        with db.transaction():
            db.execute(SCHEMA)
    except psycopg.errors.InsufficientPrivilege:
        if is_published(db):
            raise PublishedQueueError from None
        raise


def protect_application(db: Connection) -> None:
    """Cap the queue, and let backups read it. Capture is sound without either, so only their owner looks after them."""
    owned = "SELECT FROM pg_class WHERE oid = 'gapless.queue_entries'::regclass AND pg_has_role(relowner, 'USAGE')"
    if db.execute(owned).rowcount:
        db.execute(f"{_BACKUP_ROLES}; {_CAP}")


def fails_writes(db: Connection, table: str) -> bool:
    """Whether a table has triggers that we may drop, and must: PostgreSQL cannot give them a foreign child's rows."""
    return any(name.startswith(triggers.prefix(table)) for (name,) in db.execute(_ABOVE_FOREIGN_TABLES))


def script(plans: Sequence[Plan]) -> list[str]:
    """Statements that capture these tables and no others, whatever was installed before."""
    return [
        SCHEMA,
        triggers.dropping(_ANY_CAPTURE_NAME),
        *_forgetting_all_but([plan.spec.table for plan in plans]),
        *(statement for plan in plans for statement in _creating(plan)),
        _CAP,
        _BACKUP_ROLES,
    ]


def _creating(plan: Plan) -> list[str]:
    return [statement for function in triggers.functions(plan) for statement in triggers.creating(function)]


def _forgetting_all_but(tables: Collection[str]) -> list[str]:
    kept = ", ".join(map(constant, tables))
    return [f"DELETE FROM gapless.{ours} WHERE name NOT IN ({kept})" for ours in ("queue_entries", "queue_receipts")]


def remove(db: Connection, table: str) -> None:
    db.execute(triggers.dropping(capture_name(table)))


def uninstall(db: Connection, keep: Collection[str]) -> int:
    doomed = _installed(db) - set(map(capture_name, keep))
    for name in sorted(doomed):  # each in its own transaction, so that we never hold two tables' locks
        with changing(db):
            db.execute(triggers.dropping(name))
    found = Found.read(db)
    if keep and doomed and found.complete:
        with changing(db):
            db.execute(";".join(_forgetting_all_but(keep)))
    if not keep:
        with changing(db):
            for table in sorted(found.tables):
                db.execute(f"DROP TABLE gapless.{table}")
            db.execute("DROP FUNCTION IF EXISTS gapless.cap_queue()")
            [(comment,)] = db.execute("SELECT obj_description(to_regnamespace('gapless'), 'pg_namespace')")
            if comment == _OUR_SCHEMA:
                with suppress(psycopg.errors.DependentObjectsStillExist), db.transaction():
                    db.execute("DROP SCHEMA gapless")  # unless someone has put objects of their own in it
    return len(doomed)


def _installed(db: Connection) -> set[str]:
    """The `capture_name` of each table that has anything of ours. A schema-only copy has no rows to say so."""
    functions = db.execute("SELECT proname FROM pg_proc WHERE pronamespace = to_regnamespace('gapless')").fetchall()
    tables = db.execute("SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('gapless')").fetchall()
    matches = [_OUR_FUNCTION.fullmatch(name) for (name,) in functions]
    matches += [_FORMAT_1_QUEUE.fullmatch(name) for (name,) in tables]
    return {match[1] for match in matches if match}
