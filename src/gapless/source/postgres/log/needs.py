"""What a server and a role must have for their log to be read, each with the statement that provides it."""

import re
from collections.abc import Iterator

from gapless.db import quote
from gapless.db.postgres import Connection, constant
from gapless.errors import ConfigError
from gapless.source.postgres.triggers import block

APPLICATION = "gapless_log"  # the stream's application_name
SLOT_PREFIX = "gapless_"
OUR_SLOTS = f"pg_replication_slots WHERE temporary AND slot_name ^@ '{SLOT_PREFIX}' AND database = current_database()"

_ON_RDS = "to_regrole('rds_replication') IS NOT NULL"  # which grants this role in place of the attribute
_MAY_REPLICATE = (
    "(rolsuper OR rolreplication OR coalesce(pg_has_role(oid, to_regrole('rds_replication'), 'USAGE'), false))"
)
_FACTS = f"""
    SELECT pg_is_in_recovery(), current_setting('wal_level'), current_setting('synchronous_standby_names'),
        rolname, {_MAY_REPLICATE}, {_ON_RDS}
    FROM pg_roles WHERE rolname = session_user
"""
_ROOM = """
    SELECT name, current_setting(name)::int, used, what FROM (VALUES
        ('max_replication_slots', (SELECT count(*) FROM pg_replication_slots), 'replication slot'),
        ('max_wal_senders', (SELECT count(*) FROM pg_stat_replication), 'replication connection')
    ) AS limits (name, used, what) WHERE used >= current_setting(name)::int
"""


def lacking(db: Connection) -> Iterator[ConfigError]:
    """All that does not mend itself with time."""
    [(is_standby, level, standbys, role, may_replicate, is_rds)] = db.execute(_FACTS)
    if is_standby:
        yield ConfigError(
            "The log needs a primary, and the source is a standby.",
            hint='Point `source` at the primary, or replace `capture` with poll = "2s".',
        )
    if level != "logical":
        yield ConfigError(
            f"The log needs wal_level = logical, and the source has {level}.",
            hint="Set the parameter rds.logical_replication to 1, and restart the instance."
            if is_rds
            else "As a superuser, run `ALTER SYSTEM SET wal_level = logical`, and restart PostgreSQL.",
        )
    if not may_replicate:
        statement = f"GRANT rds_replication TO {quote(role)}" if is_rds else f"ALTER ROLE {quote(role)} REPLICATION"
        yield ConfigError(f"Role {role!r} may not read the log.", hint=f"As a superuser, run `{statement}`.")
    yield from _as_a_standby(standbys)


def _as_a_standby(names: str) -> Iterator[ConfigError]:
    if {"*", APPLICATION} & set(re.split(r'[\s,()"]+', names.lower())):
        yield ConfigError(
            f"With synchronous_standby_names = {constant(names)}, PostgreSQL would take Gapless for a standby, and "
            "confirm commits that no real one has.",
            hint="Name the real ones: `ALTER SYSTEM SET synchronous_standby_names = 'NAME'`, and then "
            "`SELECT pg_reload_conf()`.",
        )


def lacking_room(db: Connection) -> Iterator[ConfigError]:
    for setting, most, used, what in db.execute(_ROOM).fetchall():
        yield ConfigError(
            f"The log needs a free {what}, and the source has {used} of {most} in use.",
            hint=f"As a superuser, run `ALTER SYSTEM SET {setting} = {most + 4}`, and restart PostgreSQL.",
        )


def require(db: Connection) -> None:
    for error in (*lacking(db), *lacking_room(db)):
        raise error


def require_no_commit_waits_for_us(db: Connection) -> None:
    [(names,)] = db.execute("SHOW synchronous_standby_names")
    for error in _as_a_standby(names):
        raise error


def granting(role: str) -> str:
    """A statement that lets a role read the log. The tables' owner can seldom do that, and then it says who can."""
    warning = f"Role {role} may not read the log. As a superuser, run: ALTER ROLE {quote(role)} REPLICATION"
    return block(
        f" BEGIN IF NOT (SELECT {_MAY_REPLICATE} FROM pg_roles WHERE rolname = {constant(role)}) THEN\n"
        f"    IF {_ON_RDS} THEN GRANT rds_replication TO {quote(role)};\n"
        f"    ELSE ALTER ROLE {quote(role)} REPLICATION; END IF;\n"
        f"END IF; EXCEPTION WHEN insufficient_privilege THEN RAISE WARNING USING MESSAGE = {constant(warning)}; END "
    )
