"""Notices the changes that fire no trigger: DDL, TRUNCATE, disabled triggers, restores and crashes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from gapless.db.postgres import constant
from gapless.source.postgres.triggers import prefix

CATALOG_VERSION = files(__package__).joinpath("catalog_version.sql").read_text("utf-8")
_MEMBERS = files(__package__).joinpath("members.sql").read_text("utf-8")

# Names one database in one unbroken run of its server. There no commit is lost, and no transaction id is used twice.
# Recovering from a backend's crash leaves the start time alone, but resets the statistics. A copy of the database that
# has taken its name has its files in another folder.
SERVER = (
    "concat(extract(epoch FROM pg_postmaster_start_time()), ' ',"
    " extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()), ' ', pg_relation_filepath('pg_catalog.pg_class'))"
)


class Member(NamedTuple):
    """A table, or one of its partitions or children."""

    oid: int
    is_partition: bool
    digest: str
    own_digest: str  # without its foreign keys, which are made again whenever a parent is rebuilt
    triggers: list[str]  # ours, for whichever served table


Families = Mapping[int, Sequence[Member]]  # by the oid of the table at the top


def families_query(roots: Iterable[int]) -> str:
    return _MEMBERS.replace("{server}", SERVER).replace("{roots}", oid_array(roots))


def families(rows: Iterable[tuple[Any, ...]]) -> dict[int, list[Member]]:
    found: dict[int, list[Member]] = {}
    for root, *member in rows:
        found.setdefault(root, []).append(Member(*member))
    return found


def fingerprint(table: str, members: Iterable[Member], queue: str) -> str:
    """Stays the same for as long as the table's entries in the queue tell every change. `queue` is its identity."""
    ours = prefix(table)
    parts = [(m.oid, m.digest, [trigger for trigger in m.triggers if trigger.startswith(ours)]) for m in members]
    return hashlib.sha256(repr((parts, queue)).encode()).hexdigest()[:32]


def tap_fingerprint(table: str, n: int, members: Iterable[Member], queue: str) -> str:
    """The same for the entries of one tap."""
    ours = f"{prefix(table)}{n}_"
    parts = [(m.oid, m.own_digest, [trigger for trigger in m.triggers if trigger.startswith(ours)]) for m in members]
    return hashlib.sha256(repr((parts, queue)).encode()).hexdigest()[:16]


def members_of(roots: Iterable[int], found: Families) -> list[Member]:
    return [member for root in roots for member in found.get(root, ())]


def oid_array(oids: Iterable[int]) -> str:
    return f"'{{{','.join(map(str, oids))}}}'::oid[]"


def changed_since_snapshot(relations: Mapping[int, str], *, views: bool) -> str:
    """A query that has a row if these relations, by oid and name, are no longer as the snapshot shows them.

    To a snapshot that is older than its lock, a table that was truncated and refilled looks empty. The catalog's
    tables are read as of the snapshot, while its functions, like any query's own names, see the present.
    """
    roots = oid_array(relations)
    behind_views = (
        " UNION ALL SELECT refobjid FROM pg_rewrite AS r JOIN pg_depend ON classid = r.tableoid AND objid = r.oid"
        " WHERE ev_class = family.oid AND refclassid = 'pg_class'::regclass"
    )
    same_names = " AND ".join(f"to_regclass({constant(name)}) = {oid}::oid" for oid, name in relations.items())
    return f"""
        WITH RECURSIVE family (oid) AS (
            SELECT unnest({roots}) UNION SELECT member FROM family, LATERAL (
                SELECT inhrelid FROM pg_inherits WHERE inhparent = family.oid {behind_views if views else ""}
            ) AS members (member)
        )
        SELECT FROM pg_class WHERE oid = ANY (ARRAY(SELECT oid FROM family))
            AND relfilenode <> 0 AND relfilenode IS DISTINCT FROM pg_relation_filenode(oid)
        UNION ALL SELECT FROM pg_attribute WHERE attrelid = ANY ({roots}) AND attnum > 0 AND NOT attisdropped
            AND attname IS DISTINCT FROM
                (pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3]
        UNION ALL SELECT WHERE ({same_names}) IS NOT TRUE
    """
