"""The triggers that one served table needs: on each table that it is read from, and on those that cascade to them.

Their SQL means the same in any mode, since tools such as pt-online-schema-change make them again in their own.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gapless.db.mysql import backticked
from gapless.source.mysql import cap, definer, queue
from gapless.source.mysql.cascades import Ancestry, Chain
from gapless.source.mysql.catalog import OURS, FoundTrigger, MySqlRelation, native
from gapless.source.mysql.dialect import Dialect
from gapless.source.plan import Plan, Tap, capture_name

# After a migration a trigger may name what is gone, and a session's limits may stop it. The application's write must
# not fail for that, so the trigger queues the whole table instead. Without its queue (error 1146) it can do nothing.
_BODY = """BEGIN
    DECLARE CONTINUE HANDLER FOR 1146 BEGIN END;
    queueing: BEGIN
        DECLARE EXIT HANDLER FOR SQLEXCEPTION {fallback};
        {cap};
        {statements};
    END;
END"""
_QUEUE = "\0"  # stands for a trigger's queue until that is known. No name can hold it.
_SHARED = "LOCK IN SHARE MODE"


class Trigger(NamedTuple):
    name: str
    table: str
    event: str  # such as AFTER INSERT
    queue: str
    label: str  # begins its body. It is a digest, since the server does not give a body back as it was written.
    body: str

    def statement(self, account: str = "CURRENT_USER") -> str:
        head = f"CREATE DEFINER = {account} TRIGGER {backticked(self.name)} {self.event} ON {backticked(self.table)}"
        return f"{head} FOR EACH ROW\n{self.label}: {self.body}"

    def is_same(self, found: FoundTrigger) -> bool:
        return (found.name, found.table) == (self.name, self.table) and found.beginning.startswith(self.label)


class _Step(NamedTuple):
    table: str
    event: str
    statement: str


def triggers(plan: Plan, describe: Callable[[str], MySqlRelation | None], dialect: Dialect) -> list[Trigger]:
    steps = defaultdict[tuple[str, str], list[str]](list)
    for n, tap in enumerate(plan.taps):
        for table, event, statement in _steps(n, tap, describe, dialect):
            steps[table, event].append(statement)

    made = []
    for (table, event), statements in steps.items():
        stem = f"{OURS}{capture_name(plan.spec.table)}_{_digest(table)[:8]}"
        name = f"{stem}_{''.join(word[0] for word in event.lower().split())}"
        # LOCK TABLES also locks what a table's triggers write to, so tables that shared a queue would block each other.
        # In MariaDB not even two triggers can share one: under LOCK TABLES, their writes would fail with error 1442.
        into = name if dialect.is_mariadb else stem
        body = _BODY.format(
            fallback=_append(0, "NULL"), statements=";\n        ".join(statements), cap=cap.guard(into, dialect)
        )
        made.append(Trigger(name, table, event, into, "", body.replace(_QUEUE, backticked(into))))
    # One label for all, so that any change replaces them all, and none is left behind on a table that needs none.
    label = _label(sorted(made))
    return [trigger._replace(label=label) for trigger in made]


def tables_for(n: int, tap: Tap, describe: Callable[[str], MySqlRelation | None], dialect: Dialect) -> set[str]:
    """Those whose triggers queue a tap's entries."""
    return {step.table for step in _steps(n, tap, describe, dialect)}


def _steps(n: int, tap: Tap, describe: Callable[[str], MySqlRelation | None], dialect: Dialect) -> list[_Step]:
    return [*_direct(n, tap), *_cascading(n, tap, Ancestry(native(tap.relation), describe), dialect)]


def probe_name(table: str) -> str:
    return f"{OURS}{capture_name(table)}_00000000"


def probe(table: str, others: list[Trigger]) -> Trigger:
    """The trigger that answers for the others' definer: see `definer`."""
    tables, queues = sorted({t.table for t in others}), sorted({t.queue for t in others})
    name, label = probe_name(table), _label((others[0].label, definer.probe_body("", tables, queues)))
    return Trigger(f"{name}_bi", name, "BEFORE INSERT", "", label, definer.probe_body(label, tables, queues))


def _label(described: object) -> str:
    return f"gapless_{_digest(repr(described))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _append(n: int, entry: str) -> str:
    # Not AUTO_INCREMENT, whose lock would make the application's bulk writes wait for each other.
    return f"INSERT INTO {_QUEUE} VALUES (UUID_SHORT(), {n}, {entry})"


def _direct(n: int, tap: Tap) -> Iterator[_Step]:
    table = native(tap.relation)
    old, new = _append(n, queue.entry(tap, "OLD")), _append(n, queue.entry(tap, "NEW"))
    update = f"{old}; {_if_changed(table, tap.columns, new)}" if queue.columns(tap) else old
    if n > 0 and not table.partitions:  # any update may move a row to another partition, whose witnesses must know
        update = _if_changed(table, tap.used, update)
    yield _Step(table.name, "AFTER INSERT", new)
    yield _Step(table.name, "AFTER UPDATE", update)
    yield _Step(table.name, "AFTER DELETE", old)


def _cascading(n: int, tap: Tap, ancestry: Ancestry, dialect: Dialect) -> Iterator[_Step]:
    """After a cascade, rows no longer say whose they were. So their old values are read before it."""
    for name, ancestor in ancestry.ancestors.items():
        for chain in ancestry.chains(ancestor, deleting=True):
            yield _Step(name, "BEFORE DELETE", _before_cascade(n, tap, chain, dialect))
        for chain in ancestry.chains(ancestor, deleting=False):
            targets = [ancestor.column_named(target) for target in chain.links[0].constraint.targets]
            before = _before_cascade(n, tap, chain, dialect)
            after = _append_reached(n, tap, chain, "NEW", _SHARED, dialect)
            yield _Step(name, "BEFORE UPDATE", _if_changed(ancestor, targets, before))
            if not chain.is_cut_short and set(chain.links[-1].constraint.columns) & set(tap.columns):
                yield _Step(name, "AFTER UPDATE", _if_changed(ancestor, targets, after))


def _append_reached(n: int, tap: Tap, chain: Chain, written: str, lock: str, dialect: Dialect) -> str:
    """Only a locking read sees the rows that the cascade will: also those committed since the writer's snapshot."""
    entry, limit = ("NULL", " LIMIT 1") if chain.is_cut_short else (queue.entry(tap, "t0"), "")
    rows = f"SELECT {dialect.hint}UUID_SHORT(), {n}, {entry} FROM {chain.rows(written)}{limit} {lock}"
    return f"{dialect.prefix}INSERT INTO {_QUEUE} {rows}"


def _before_cascade(n: int, tap: Tap, chain: Chain, dialect: Dialect) -> str:
    """A row that another session adds between the trigger and the cascade would be reached, and yet not be queued.

    An exclusive lock on each parent along the way keeps such rows out. So do the gap locks of REPEATABLE READ.
    With neither, the whole table is queued.
    """
    first = chain.links[0]
    shared = _append_reached(n, tap, chain, "OLD", _SHARED, dialect)
    if not first.is_by_primary_key:
        whole = _append(n, "NULL")
    elif len(chain.links) > 1:
        whole = _append_reached(n, tap, Chain((first,), is_cut_short=True), "OLD", _SHARED, dialect)
    else:
        return shared  # the write itself has locked the only parent
    cautious = f"{shared}; IF {dialect.isolation} LIKE 'READ%' THEN {whole}; END IF"
    if not all(link.is_by_primary_key for link in chain.links):
        return cautious
    # The lock is refused on a table that is locked for reading, that the definer may not write, or that the write uses.
    exclusive = _append_reached(n, tap, chain, "OLD", "FOR UPDATE", dialect)
    return f"BEGIN DECLARE EXIT HANDLER FOR 1099, 1142, 1442 BEGIN {cautious}; END; {exclusive}; END"


def _if_changed(table: MySqlRelation, columns: Iterable[str], statement: str) -> str:
    same = []
    for column in sorted(columns):
        type_ = table.native[column]
        # A collation may take 'a' and 'A' for equal, and the writer's time zone may give two instants one name.
        exact = "{}" if type_.is_number else "UNIX_TIMESTAMP({})" if type_.kind == "timestamp" else "CAST({} AS BINARY)"
        same.append(" <=> ".join(exact.format(f"{row}.{backticked(column)}") for row in ("OLD", "NEW")))
    return f"IF NOT ({' AND '.join(same)}) THEN {statement}; END IF"
