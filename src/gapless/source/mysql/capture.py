"""Installs, checks and removes what Gapless keeps in a MySQL source.

DDL commits at once, so each step is one that is safe to repeat, and capture counts only when all of it is there.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from gapless.config.spec import Spec
from gapless.db import literal, quote
from gapless.db.mysql import SQL_MODE, Connection
from gapless.source.mysql import catalog, definer
from gapless.source.mysql.catalog import OURS, FoundTrigger, MySqlRelation, native
from gapless.source.mysql.definer import LOCKED_ACCOUNT, DefinerError
from gapless.source.mysql.dialect import Dialect
from gapless.source.mysql.planning import MySqlCatalog
from gapless.source.mysql.progress import READER, RECEIPTS, SCHEMA
from gapless.source.mysql.triggers import Trigger, probe, probe_name, tables_for, triggers
from gapless.source.plan import Plan, Tap, capture_name
from gapless.source.planner import make_plan

_OUR_NAME = re.compile(f"{OURS}([a-z0-9_]*_[0-9a-f]{{8}})_[0-9a-f]{{8}}(_[ab][iud])?")
_TABLE = (
    "CREATE TABLE IF NOT EXISTS {} ({}) ENGINE = InnoDB COMMENT 'Made by Gapless. Remove it with `gapless uninstall`.'"
)
_QUEUE = "id bigint unsigned PRIMARY KEY, tap smallint unsigned NOT NULL, entry longblob"
_PROBE = "id tinyint PRIMARY KEY"
# This row is no entry. In MariaDB, a session that has turned off `unique_checks` and `foreign_key_checks` would lock an
# empty table whole, and hold up every other writer. Inserting it also shows that the triggers will have that right.
_ROW_0 = "INSERT IGNORE INTO {} VALUES (0, 0, NULL)"

_SCRIPT = """\
-- Written by `gapless install --sql`. It is safe to run twice. The triggers will run as {account}.
DELIMITER //
{statements}DELIMITER ;
"""
# A trigger keeps the mode in which it was made. The short wait is because the application queues behind it.
_SCRIPT_BEGINS = (
    "SET @gapless_mode = @@sql_mode, @gapless_wait = @@lock_wait_timeout, @gapless_text = @@character_set_client,"
    f" sql_mode = '{SQL_MODE}', character_set_client = utf8mb4, lock_wait_timeout = 1"
)
_SCRIPT_ENDS = "SET sql_mode = @gapless_mode, lock_wait_timeout = @gapless_wait, character_set_client = @gapless_text"
# Nobody can log in as it. `*` is the present database: a right on one table would not follow that when it is renamed.
_LOCKED_ACCOUNT = (
    f"CREATE USER IF NOT EXISTS {LOCKED_ACCOUNT} ACCOUNT LOCK",
    f"GRANT SELECT, TRIGGER, LOCK TABLES ON * TO {LOCKED_ACCOUNT}",
)


@dataclass(frozen=True)
class TableCapture:
    """What one served table needs, and the tables that it concerns as they were then."""

    plan: Plan
    triggers: list[Trigger]
    tables: dict[str, MySqlRelation]  # all that have any of those triggers
    feeding: list[set[str]]  # for each tap, those of them that queue its entries

    @classmethod
    def of(cls, db: Connection, spec: Spec) -> "TableCapture":
        source = MySqlCatalog(db, spec)
        plan = make_plan(spec, source)
        dialect = Dialect.of(db)
        wanted = triggers(plan, source.describe, dialect)
        tables = {trigger.table: table for trigger in wanted if (table := source.as_declared(trigger.table))}
        feeding = [tables_for(n, tap, source.describe, dialect) for n, tap in enumerate(plan.taps)]
        return cls(plan, wanted, tables, feeding)

    @cached_property
    def queues(self) -> list[str]:
        return sorted({trigger.queue for trigger in self.triggers})

    @cached_property
    def probe(self) -> Trigger:
        return probe(self.plan.spec.table, self.triggers)

    @property
    def found(self) -> list[FoundTrigger]:
        return [t for table in self.tables.values() for t in table.triggers if _belongs(t.name, self.plan.spec.table)]

    @cached_property
    def fingerprint(self) -> str:
        """Stays the same for as long as the queues tell every change, but for a TRUNCATE."""
        return _fingerprint(self.plan.taps, self.found)

    @cached_property
    def tap_fingerprints(self) -> list[str]:
        """The same for the entries of each tap."""
        return [
            _fingerprint([tap], [found for found in self.found if found.table in tables])
            for tap, tables in zip(self.plan.taps, self.feeding, strict=True)
        ]

    def is_sound(self, db: Connection) -> bool:
        """Raises DefinerError if its triggers make the application's writes fail."""
        found = self.found
        if len(found) != len(self.triggers) or not all(any(map(wanted.is_same, found)) for wanted in self.triggers):
            self._ask(db)  # we may have lost sight of them with our rights
            return False
        return catalog.all_names(db) >= {READER, RECEIPTS, self.probe.table, *self.queues} and self.is_vouched_for(db)

    def is_vouched_for(self, db: Connection) -> bool:
        """Whether the probe is there, and speaks for all of the triggers that were found. Raises DefinerError."""
        answer = self._ask(db)
        if answer is None:
            return True
        if answer.label != self.probe.label or not all(t.definer.startswith(answer.account) for t in self.found):
            return False
        if not answer.has_rights:
            lack = f"{answer.account} lacks TRIGGER on a table, or INSERT on one of our queues"
            raise DefinerError(self.plan.spec.table, lack)
        return True

    def _ask(self, db: Connection) -> definer.DefinerRights | None:
        is_ours = any(trigger.definer == db.account for trigger in self.found)
        return definer.ask(db, self.plan.spec.table, self.probe.table, is_ours=is_ours)

    def is_current(self, db: Connection) -> bool:
        """Whether its tables are still as they were."""
        return self.fits(catalog.describe_all(db, self.tables))

    def fits(self, described: Mapping[str, MySqlRelation]) -> bool:
        """The same, given their descriptions. The triggers of other served tables may have come and gone."""

        def own(table: MySqlRelation) -> MySqlRelation:
            return replace(table, triggers=[t for t in table.triggers if _belongs(t.name, self.plan.spec.table)])

        return all(name in described and own(described[name]) == own(table) for name, table in self.tables.items())


def _fingerprint(taps: Sequence[Tap], found: list[FoundTrigger]) -> str:
    read = [native(tap.relation) for tap in taps]
    definitions = [(table.name, table.created, table.native, table.partitions) for table in read]
    return hashlib.sha256(repr((definitions, sorted(found))).encode()).hexdigest()[:32]


@cache
def _capture_of(name: str) -> str | None:
    """The `capture_name` of the table that a trigger or queue of ours is for."""
    match = _OUR_NAME.fullmatch(name)
    return match[1] if match else None


def _belongs(name: str, table: str) -> bool:
    return _capture_of(name) == capture_name(table)


def queues_of(db: Connection, table: str) -> list[str]:
    return sorted(name for name in catalog.all_names(db) if _belongs(name, table) and name != probe_name(table))


def install(db: Connection, capture: TableCapture, run: Callable[[str], None], *, keeping: bool) -> None:
    """Does what is still needed, as the present user. Unless it is `keeping` them, it replaces even sound triggers.

    `run` carries out one statement of DDL.
    """
    table, tables = capture.plan.spec.table, catalog.all_names(db)
    # Without a queue, writes went unrecorded. New triggers change the fingerprint, which leads to a rescan.
    may_keep = keeping and tables.issuperset(capture.queues)
    missing = [capture.probe, *capture.triggers]
    for found in catalog.our_triggers(db):
        same = next((wanted for wanted in missing if wanted.is_same(found)), None)
        if same and may_keep and found.definer == db.account:
            missing.remove(same)
        elif _belongs(found.name, table):
            run(_dropping_trigger(found.name))
    for statement in (*([] if tables >= {READER, RECEIPTS} else SCHEMA), *_making_tables(capture, but=tables)):
        run(statement)
    if capture.probe in missing:
        missing.remove(capture.probe)
        run(capture.probe.statement())
    definer.ask(db, table, capture.probe.table, is_ours=True)  # our account may have gone since we logged in
    for trigger in missing:
        run(trigger.statement())
    for name in queues_of(db, table):
        if name not in capture.queues:
            run(_dropping_table(name))


def _making_tables(capture: TableCapture, but: Collection[str] = ()) -> Iterator[str]:
    wanted = {capture.probe.table: _PROBE} | dict.fromkeys(capture.queues, _QUEUE)
    yield from (_TABLE.format(quote(name), columns) for name, columns in wanted.items() if name not in but)
    yield from map(_ROW_0.format, map(quote, capture.queues))


def script(db: Connection, captures: Sequence[TableCapture], *, with_account: bool) -> str:
    """It captures these tables and no others. MySQL can drop only what is named, so it names what is here now too."""
    account = LOCKED_ACCOUNT if with_account else "CURRENT_USER"
    wanted = [trigger for capture in captures for trigger in (capture.probe, *capture.triggers)]
    queues = [name for capture in captures for name in capture.queues]
    spare_triggers = {found.name for found in catalog.our_triggers(db)} - {trigger.name for trigger in wanted}
    spare_tables = set(filter(_capture_of, catalog.all_names(db))) - {*queues, *(c.probe.table for c in captures)}
    grants = (f"GRANT INSERT, UPDATE ON {quote(name)} TO {account}" for name in queues)
    statements = [
        _SCRIPT_BEGINS,
        *(_LOCKED_ACCOUNT if with_account else ()),
        *SCHEMA,
        *map(_dropping_trigger, sorted(filter(_capture_of, spare_triggers))),
        *(statement for capture in captures for statement in _making_tables(capture)),
        *(grants if with_account else ()),
        *(sql for trigger in wanted for sql in (_dropping_trigger(trigger.name), trigger.statement(account))),
        *map(_dropping_table, sorted(spare_tables)),
        _SCRIPT_ENDS,
    ]
    return _SCRIPT.format(account=account, statements="".join(f"\n{statement} //\n" for statement in statements))


def uninstall(db: Connection, keep: Collection[str], run: Callable[[str], None]) -> int:
    """`run` carries out one statement of DDL."""
    kept, tables = {None, *map(capture_name, keep)}, catalog.all_names(db)
    doomed_triggers = [found.name for found in catalog.our_triggers(db) if _capture_of(found.name) not in kept]
    doomed_queues = sorted(name for name in tables if _capture_of(name) not in kept)
    doomed = {_capture_of(name) or "" for name in (*doomed_triggers, *doomed_queues)}
    for name in doomed_triggers:
        run(_dropping_trigger(name))
    if doomed and RECEIPTS in tables:
        db.execute(f"DELETE FROM {RECEIPTS} WHERE name IN ({', '.join(map(literal, doomed))})")
    for name in doomed_queues + ([] if keep else sorted(tables & {READER, RECEIPTS})):
        run(_dropping_table(name))
    return len(doomed)


def _dropping_trigger(trigger: str) -> str:
    return f"DROP TRIGGER IF EXISTS {quote(trigger)}"


def _dropping_table(table: str) -> str:
    return f"DROP TABLE IF EXISTS {quote(table)}"
