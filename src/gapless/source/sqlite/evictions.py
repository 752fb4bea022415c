"""When REPLACE may have removed a row with another key than the one written. No trigger fires for that row.

The pass then counts the table, and compares keys if it has fewer rows than the store.
"""

import apsw

from gapless.source.plan import Plan
from gapless.source.sqlite.catalog import SqliteRelation

_ROWID_GIVEN = -1  # in the place of an entry's tap. Such an entry has no key.


def triggers(plan: Plan, queue: str) -> dict[str, str]:
    """Triggers that note a write which chooses its own rowid, in a table whose key is something else.

    Such writes are rare, so this spares most tables with a text key from being counted in every pass.
    """
    assert isinstance(plan.table, SqliteRelation)
    if not (names := plan.table.rowid_names):
        return {}
    events = {
        "insert": f"INSERT ON {plan.table.sql} WHEN NEW.{names[0]} <> -1",  # it is -1 unless the statement gives one
        "update": f"UPDATE OF {', '.join(names)} ON {plan.table.sql}",
    }
    return {
        f"{queue}_rowid_{name}": f"CREATE TRIGGER {queue}_rowid_{name} BEFORE {event}"
        f" BEGIN INSERT INTO {queue} (tag, tap) VALUES (random(), {_ROWID_GIVEN}); END"
        for name, event in events.items()
    }


def are_possible(db: apsw.Connection, plan: Plan, queue: str, after: int) -> bool:
    """Whether the writes behind the queue's entries after `after` may have evicted a row."""
    if [column.name for column in plan.layout.key] != plan.table.primary_key:
        return True
    if any(column.type in ("any", "bytes") for column in plan.layout.key):  # there 1 and 1.0 are one key
        return True
    other_unique_index = db.execute(
        "SELECT 1 FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name)"
        " WHERE \"unique\" AND key AND (origin <> 'pk' OR upper(coll) <> 'BINARY') LIMIT 1",
        (plan.spec.relation,),
    ).get
    rowid_given = db.execute(f"SELECT 1 FROM {queue} WHERE seq > ? AND tap = {_ROWID_GIVEN} LIMIT 1", (after,)).get
    return bool(other_unique_index or rowid_given)
