"""The triggers that one served table needs: on each table that it is read from, and on those that cascade to them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gapless.db import quote
from gapless.source.mysql import queue
from gapless.source.mysql.cascades import Ancestry
from gapless.source.mysql.catalog import OURS, FoundTrigger, MySqlRelation, native
from gapless.source.plan import Plan, Tap, capture_name

# After a migration a trigger may name what is gone. The application's write must not fail for that, so the trigger
# queues the whole table instead. The numbers are: an unknown column, table and index, collations that do not mix,
# a taken id, and a table or column that its definer may no longer read. Without its queue it can do nothing.
_BODY = """BEGIN
    DECLARE CONTINUE HANDLER FOR 1146 BEGIN END;
    BEGIN
        DECLARE EXIT HANDLER FOR 1054, 1146, 1176, 1267, 1062, 1142, 1143 {fallback};
        {statements};
    END;
END"""


class Trigger(NamedTuple):
    name: str
    table: str
    event: str  # such as AFTER INSERT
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


def prefix(table: str) -> str:
    """Of the names of a served table's triggers and queues."""
    return f"{OURS}{capture_name(table)}_"


def triggers(plan: Plan, describe: Callable[[str], MySqlRelation | None]) -> list[Trigger]:
    statements, fallbacks = defaultdict[tuple[str, str], list[str]](list), {}
    for n, tap in enumerate(plan.taps):
        into = quote(f"{prefix(plan.spec.table)}{n}")
        ancestry = Ancestry(native(tap.relation), describe)
        for table, event, statement in (*_direct(tap, into, is_root=n == 0), *_cascading(tap, into, ancestry)):
            statements[table, event].append(statement)
            fallbacks[table, event] = _append(into, "NULL")

    # One label for all, so that any change replaces them all, and none is left behind on a table that needs none.
    label = f"gapless_{_digest(repr((_BODY, sorted(statements.items()))))}"
    return [
        Trigger(
            f"{prefix(plan.spec.table)}{_digest(table)[:8]}_{''.join(word[0] for word in event.lower().split())}",
            table,
            event,
            label,
            _BODY.format(fallback=fallbacks[table, event], statements=";\n        ".join(steps)),
        )
        for (table, event), steps in statements.items()
    ]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _append(into: str, entry: str) -> str:
    # Not AUTO_INCREMENT, whose lock would make the application's bulk writes wait for each other.
    return f"INSERT INTO {into} VALUES (UUID_SHORT(), {entry})"


def _direct(tap: Tap, into: str, *, is_root: bool) -> Iterator[_Step]:
    table = native(tap.relation)
    old, new = _append(into, queue.entry(tap, "OLD")), _append(into, queue.entry(tap, "NEW"))
    update = f"{old}; {_if_changed(table, tap.columns, new)}" if queue.columns(tap) else old
    yield _Step(table.name, "AFTER INSERT", new)
    yield _Step(table.name, "AFTER UPDATE", update if is_root else _if_changed(table, tap.used, update))
    yield _Step(table.name, "AFTER DELETE", old)


def _cascading(tap: Tap, into: str, ancestry: Ancestry) -> Iterator[_Step]:
    """After a cascade, rows no longer say whose they were. So their old values are read before it."""

    def appending(rows: str, *, whole: bool) -> str:
        selected = f"NULL FROM {rows} LIMIT 1" if whole else f"{queue.entry(tap, 't0')} FROM {rows}"
        # Only a locking read sees the rows that the cascade will: also those committed since the writer's snapshot.
        return f"INSERT INTO {into} SELECT UUID_SHORT(), {selected} LOCK IN SHARE MODE"

    for name, ancestor in ancestry.ancestors.items():
        for chain in ancestry.chains(ancestor, deleting=True):
            yield _Step(name, "BEFORE DELETE", appending(chain.rows("OLD"), whole=chain.is_cut_short))
        for chain in ancestry.chains(ancestor, deleting=False):
            targets = [ancestor.column_named(target) for target in chain.links[0].constraint.targets]
            before = appending(chain.rows("OLD"), whole=chain.is_cut_short)
            yield _Step(name, "BEFORE UPDATE", _if_changed(ancestor, targets, before))
            if not chain.is_cut_short and set(chain.links[-1].constraint.columns) & set(tap.columns):
                after = appending(chain.rows("NEW"), whole=False)
                yield _Step(name, "AFTER UPDATE", _if_changed(ancestor, targets, after))


def _if_changed(table: MySqlRelation, columns: Iterable[str], statement: str) -> str:
    same = []
    for column in sorted(columns):
        type_ = table.native[column]
        # A collation may take 'a' and 'A' for equal, and the writer's time zone may give two instants one name.
        exact = "{}" if type_.is_number else "UNIX_TIMESTAMP({})" if type_.kind == "timestamp" else "CAST({} AS BINARY)"
        same.append(" <=> ".join(exact.format(f"{row}.{quote(column)}") for row in ("OLD", "NEW")))
    return f"IF NOT ({' AND '.join(same)}) THEN {statement}; END IF"
