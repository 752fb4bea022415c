"""The triggers and the queue of a PostgreSQL table, all in the schema `gapless`.

TRUNCATE needs no trigger: it gives the table new storage, which changes its fingerprint.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files

import psycopg

from gapless.db import literal, quote
from gapless.db.postgres import Connection
from gapless.errors import ConfigError
from gapless.source.plan import Plan, capture_name
from gapless.source.postgres.catalog import native

FORMAT = 1
_SETUP_LOCK = 0x6761706C65737301
_OUR_SCHEMA = "Made by Gapless. Remove it with `gapless uninstall`."

_FAMILY = """
    WITH RECURSIVE family (oid, inherits_triggers) AS (
        SELECT $1::oid, false
        UNION
        SELECT inhrelid, relispartition FROM family JOIN pg_inherits ON inhparent = family.oid
        JOIN pg_class ON pg_class.oid = inhrelid
    )
"""


def queue_name(table: str) -> str:
    return f"gapless.queue_{capture_name(table)}"


def trigger_names(plan: Plan) -> list[str]:
    """One for each tap. Its function has the same name."""
    return [f"gapless_{capture_name(plan.spec.table)}_{n}" for n in range(len(plan.taps))]


def _function_body(plan: Plan, n: int) -> str:
    tap, insert = plan.taps[n], f"INSERT INTO {queue_name(plan.spec.table)} (tap, old_key, new_key)"
    if not plan.layout.key:
        return f"BEGIN {insert} VALUES ({n}, NULL, NULL); RETURN NULL; END"
    old, new = (", ".join(f"{row}.{quote(column)}::text" for column in tap.columns) for row in ("OLD", "NEW"))
    # Sessions cache the key's types with the compiled function, so a change of type must change its text.
    types = capture_name(" ".join(native(tap.relation).native[column].declared for column in tap.columns))
    return f"""
DECLARE  -- {types}
    was text[];
    becomes text[];
BEGIN
    BEGIN
        IF TG_OP <> 'INSERT' THEN was := ARRAY[{old}]; END IF;
        IF TG_OP <> 'DELETE' THEN becomes := ARRAY[{new}]; END IF;
    EXCEPTION WHEN OTHERS THEN  -- the key was renamed or retyped: queue the whole table, and let the write succeed
        was := NULL;
        becomes := NULL;
    END;
    {insert} VALUES ({n}, was, becomes);
    RETURN NULL;
END"""


def exists(db: Connection, relation: str) -> bool:
    [(found,)] = db.execute("SELECT to_regclass($1) IS NOT NULL", (relation,))
    return bool(found)


def is_sound(db: Connection, plan: Plan) -> bool:
    """Whether the table, each of its partitions and each parent has its trigger, enabled and up to date."""
    for n, (tap, name) in enumerate(zip(plan.taps, trigger_names(plan), strict=True)):
        [(watched,)] = db.execute(
            _FAMILY + "SELECT bool_and(EXISTS (SELECT FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid"
            " WHERE tgrelid = family.oid AND tgname = $2 AND tgenabled = 'A' AND prosrc = $3"
            " AND has_function_privilege((SELECT relowner FROM pg_class WHERE oid = $1), tgfoid, 'EXECUTE')"
            ")) FROM family",
            (native(tap.relation).oid, name, _function_body(plan, n)),
        )
        if not watched:
            return False
    return exists(db, queue_name(plan.spec.table)) and exists(db, "gapless.queue_tokens")


@contextmanager
def changing(db: Connection) -> Iterator[None]:
    """A transaction for our own DDL. It gives up rather than let the application queue behind a waiting lock."""
    with db.transaction():
        db.execute(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
            "SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL standard_conforming_strings = on;"
            f"SET LOCAL lock_timeout = '5s'; SELECT pg_advisory_xact_lock({_SETUP_LOCK});"
            "SET LOCAL lock_timeout = '100ms'"
        )
        yield


def another_store() -> ConfigError:
    return ConfigError(
        "Another Gapless store reads this source's queues, and two would take changes from each other.",
        hint="Point `store` at that one or, if it is gone for good, run `gapless serve --take-over`.",
    )


def _make_schema(db: Connection) -> None:
    """Unless an administrator has made it for us. Then it is theirs, and outlasts `uninstall`."""
    if db.execute("SELECT FROM pg_namespace WHERE nspname = 'gapless'").rowcount:
        return
    try:
        db.execute(f"CREATE SCHEMA gapless; COMMENT ON SCHEMA gapless IS {literal(_OUR_SCHEMA)}")
    except psycopg.errors.InsufficientPrivilege:
        raise ConfigError(
            "This user may not create the schema `gapless`, which holds the queues.",
            hint="Grant it CREATE on the database, or run CREATE SCHEMA gapless AUTHORIZATION for it.",
        ) from None


def claim(db: Connection, store_id: str, *, take_over: bool) -> None:
    if not exists(db, "gapless.queue_reader"):
        _make_schema(db)
        db.execute(files(__package__).joinpath("schema.sql").read_text("utf-8"))
        db.execute("INSERT INTO gapless.queue_reader VALUES ($1, $2)", (store_id, FORMAT))
    [(reader, format_)] = db.execute("SELECT id, format FROM gapless.queue_reader")
    if format_ > FORMAT:
        raise ConfigError(f"The source's queues have format {format_}, which is newer than ours.", "Upgrade Gapless.")
    if reader != store_id:
        if not take_over:
            raise another_store()
        db.execute("UPDATE gapless.queue_reader SET id = $1", (store_id,))
        db.execute("UPDATE gapless.queue_tokens SET token = 0")


def install(db: Connection, plan: Plan) -> None:
    queue = queue_name(plan.spec.table)
    _drop(db, plan.spec.table)
    db.execute("INSERT INTO gapless.queue_tokens (name) VALUES ($1) ON CONFLICT DO NOTHING", (plan.spec.table,))
    # Under a publication FOR ALL TABLES, a table with no primary key cannot be deleted from.
    # To shorten the file, vacuum would take a lock that blocks writers.
    db.execute(
        f"CREATE TABLE {queue} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, tap smallint NOT NULL,"
        " old_key text[], new_key text[]) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0)"
    )
    for n, (tap, name) in enumerate(zip(plan.taps, trigger_names(plan), strict=True)):
        # The table's owner needs EXECUTE to add a partition, which gets a copy of the trigger.
        [(owner,)] = db.execute(
            "SELECT relowner::regrole::text FROM pg_class WHERE oid = $1", (native(tap.relation).oid,)
        )
        db.execute(
            f"CREATE FUNCTION gapless.{name}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER"
            " SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, YMD' SET IntervalStyle = 'postgres'"
            f" SET extra_float_digits = 1 AS {literal(_function_body(plan, n))};"
            f"REVOKE ALL ON FUNCTION gapless.{name}() FROM PUBLIC;"
            f"GRANT EXECUTE ON FUNCTION gapless.{name}() TO {owner}"
        )
        family = db.execute(
            _FAMILY + "SELECT oid::regclass::text FROM family WHERE NOT inherits_triggers", (native(tap.relation).oid,)
        )
        for (relation,) in family.fetchall():
            db.execute(
                f"CREATE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON {relation}"
                f" FOR EACH ROW EXECUTE FUNCTION gapless.{name}();"
                f"ALTER TABLE {relation} ENABLE ALWAYS TRIGGER {name}"  # also for session_replication_role = replica
            )


def uninstall(db: Connection, keep: Collection[str]) -> int:
    if not exists(db, "gapless.queue_tokens"):
        return 0
    doomed = [name for (name,) in db.execute("SELECT name FROM gapless.queue_tokens") if name not in keep]
    for name in doomed:  # each in its own transaction, so that we never hold two tables' locks
        with changing(db):
            _drop(db, name)
            db.execute("DELETE FROM gapless.queue_tokens WHERE name = $1", (name,))
    if not keep:
        with changing(db):
            db.execute("DROP TABLE gapless.queue_tokens, gapless.queue_reader")
            [(comment,)] = db.execute("SELECT obj_description('gapless'::regnamespace, 'pg_namespace')")
            if comment == _OUR_SCHEMA:
                with suppress(psycopg.errors.DependentObjectsStillExist), db.transaction():
                    db.execute("DROP SCHEMA gapless")  # unless someone has put objects of their own in it
    return len(doomed)


def _drop(db: Connection, table: str) -> None:
    functions = db.execute(
        "SELECT proname FROM pg_proc WHERE pronamespace = 'gapless'::regnamespace AND starts_with(proname, $1)",
        (f"gapless_{capture_name(table)}_",),
    )
    for (name,) in functions.fetchall():
        db.execute(f"DROP FUNCTION gapless.{quote(name)}() CASCADE")  # with its triggers, wherever they have gone
    db.execute(f"DROP TABLE IF EXISTS {queue_name(table)}")
