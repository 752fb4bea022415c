"""The triggers that one served table needs: on each table that it is read from, and on those that cascade to them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gapless.db import quote
from gapless.source.mysql import queue
from gapless.source.mysql.cascades import Ancestry, Chain
from gapless.source.mysql.catalog import OURS, FoundTrigger, MySqlRelation, native
from gapless.source.plan import Plan, Tap, capture_name

# After a migration a trigger may name what is gone. The application's write must not fail for that, so the trigger
# queues the whole table instead. The numbers are: an unknown column, table and index, types or collations that do
# not mix, a taken id, and a table or column that its definer may no longer read. Without its queue it can do nothing.
_BODY = """BEGIN
    DECLARE CONTINUE HANDLER FOR 1146 BEGIN END;
    BEGIN
        DECLARE EXIT HANDLER FOR 1054, 1146, 1176, 1210, 1267, 4078, 1062, 1142, 1143 {fallback};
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

    @property
    def statement(self) -> str:
        head = f"CREATE TRIGGER {quote(self.name)} {self.event} ON {quote(self.table)} FOR EACH ROW"
        return f"{head}\n{self.label}: {self.body}"

    def is_same(self, found: FoundTrigger) -> bool:
        return (found.name, found.table) == (self.name, self.table) and found.beginning.startswith(self.label)


class _Step(NamedTuple):
    table: str
    event: str
    statement: str


def triggers(plan: Plan, describe: Callable[[str], MySqlRelation | None], *, is_mariadb: bool) -> list[Trigger]:
    isolation = "@@tx_isolation" if is_mariadb else "@@transaction_isolation"
    steps = defaultdict[tuple[str, str], list[str]](list)
    for n, tap in enumerate(plan.taps):
        for table, event, statement in (
            *_direct(n, tap),
            *_cascading(n, tap, Ancestry(native(tap.relation), describe), isolation),
        ):
            steps[table, event].append(statement)

    # One label for all, so that any change replaces them all, and none is left behind on a table that needs none.
    label, made = f"gapless_{_digest(repr((_BODY, is_mariadb, sorted(steps.items()))))}", []
    for (table, event), statements in steps.items():
        stem = f"{OURS}{capture_name(plan.spec.table)}_{_digest(table)[:8]}"
        name = f"{stem}_{''.join(word[0] for word in event.lower().split())}"
        # LOCK TABLES also locks what a table's triggers write to, so tables that shared a queue would block each other.
        # In MariaDB not even two triggers can share one: under LOCK TABLES, their writes would fail with error 1442.
        into = name if is_mariadb else stem
        body = _BODY.format(fallback=_append(0, "NULL"), statements=";\n        ".join(statements))
        made.append(Trigger(name, table, event, into, label, body.replace(_QUEUE, quote(into))))
    return made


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


def _cascading(n: int, tap: Tap, ancestry: Ancestry, isolation: str) -> Iterator[_Step]:
    """After a cascade, rows no longer say whose they were. So their old values are read before it."""
    for name, ancestor in ancestry.ancestors.items():
        for chain in ancestry.chains(ancestor, deleting=True):
            yield _Step(name, "BEFORE DELETE", _before_cascade(n, tap, chain, isolation))
        for chain in ancestry.chains(ancestor, deleting=False):
            targets = [ancestor.column_named(target) for target in chain.links[0].constraint.targets]
            before, after = _before_cascade(n, tap, chain, isolation), _append_reached(n, tap, chain, "NEW", _SHARED)
            yield _Step(name, "BEFORE UPDATE", _if_changed(ancestor, targets, before))
            if not chain.is_cut_short and set(chain.links[-1].constraint.columns) & set(tap.columns):
                yield _Step(name, "AFTER UPDATE", _if_changed(ancestor, targets, after))


def _append_reached(n: int, tap: Tap, chain: Chain, written: str, lock: str) -> str:
    """Only a locking read sees the rows that the cascade will: also those committed since the writer's snapshot."""
    entry, limit = ("NULL", " LIMIT 1") if chain.is_cut_short else (queue.entry(tap, "t0"), "")
    return f"INSERT INTO {_QUEUE} SELECT UUID_SHORT(), {n}, {entry} FROM {chain.rows(written)}{limit} {lock}"


def _before_cascade(n: int, tap: Tap, chain: Chain, isolation: str) -> str:
    """A row that another session adds between the trigger and the cascade would be reached, and yet not be queued.

    An exclusive lock on each parent along the way keeps such rows out. So do the gap locks of REPEATABLE READ.
    With neither, the whole table is queued.
    """
    first = chain.links[0]
    shared = _append_reached(n, tap, chain, "OLD", _SHARED)
    if not first.is_by_primary_key:
        whole = _append(n, "NULL")
    elif len(chain.links) > 1:
        whole = _append_reached(n, tap, Chain((first,), is_cut_short=True), "OLD", _SHARED)
    else:
        return shared  # the write itself has locked the only parent
    cautious = f"{shared}; IF {isolation} LIKE 'READ%' THEN {whole}; END IF"
    if not all(link.is_by_primary_key for link in chain.links):
        return cautious
    # The lock is refused on a table that is locked for reading, that the definer may not write, or that the write uses.
    exclusive = _append_reached(n, tap, chain, "OLD", "FOR UPDATE")
    return f"BEGIN DECLARE EXIT HANDLER FOR 1099, 1142, 1442 BEGIN {cautious}; END; {exclusive}; END"


def _if_changed(table: MySqlRelation, columns: Iterable[str], statement: str) -> str:
    same = []
    for column in sorted(columns):
        type_ = table.native[column]
        # A collation may take 'a' and 'A' for equal, and the writer's time zone may give two instants one name.
        exact = "{}" if type_.is_number else "UNIX_TIMESTAMP({})" if type_.kind == "timestamp" else "CAST({} AS BINARY)"
        same.append(" <=> ".join(exact.format(f"{row}.{quote(column)}") for row in ("OLD", "NEW")))
    return f"IF NOT ({' AND '.join(same)}) THEN {statement}; END IF"
