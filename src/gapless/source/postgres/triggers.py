"""The SQL of the triggers that watch a PostgreSQL table, and of their functions.

TRUNCATE needs no trigger: it gives the table new storage, which changes its fingerprint.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gapless.db import quote
from gapless.db.postgres import constant
from gapless.source.plan import Plan, Tap, capture_name
from gapless.source.postgres.catalog import NativeType, native

MOST_KEYS = 500_000  # in one entry. A statement that has more queues the whole table.

# Types that print the same in every session. Pinning the settings for the others costs each write a little time.
_PRINT_ALIKE = {"int2", "int4", "int8", "numeric", "bool", "text", "varchar", "bpchar", "uuid", "json", "jsonb"}
_OUTPUT_SETTINGS = " SET DateStyle = 'ISO, YMD' SET IntervalStyle = 'postgres' SET extra_float_digits = 1"


class Trigger(NamedTuple):
    name: str
    table: str  # quoted
    events: str
    each: str
    enabled: str  # as pg_trigger spells it: O for ordinary sessions, R for replication, A for both


class Function(NamedTuple):
    """What one tap needs."""

    name: str
    settings: str
    body: str
    triggers: list[Trigger]
    partitioned: str | None  # the table, if partitions that are added later get a copy of its trigger


class _Columns(NamedTuple):
    """What a tap's function reads of each row."""

    types: Mapping[str, NativeType]
    keys: list[str]  # to queue. With none, any write calls for a rescan.
    compared: list[str]  # an update that changes none of these is passed over. With none, every update counts.
    # A null is ordinary in a foreign key. In the table's own key, it leaves no way to look the row up.
    checks_nulls: bool

    @classmethod
    def of(cls, plan: Plan, n: int) -> "_Columns":
        tap = plan.taps[n]
        relation, keys = native(tap.relation), tap.columns if plan.layout.key else []
        is_never_null = set(keys) <= set(relation.primary_key) and not relation.children
        return cls(relation.native, keys, sorted(tap.used) if n else [], checks_nulls=not (n or is_never_null))

    def key(self, row: str, column: str) -> str:
        """A value, fit to go into an array. Printing the array keeps all that a cast to text may drop, like padding."""
        return f"{row}.{quote(column)}{'::text' if self.types[column].is_array else ''}"

    def content(self, row: str) -> str:
        """As text, since some types have no equality, and others have equal values that print differently."""
        values = ", ".join(f"{row}.{quote(column)}" for column in self.compared)
        return f'ROW({values})::text COLLATE "C"'

    def values(self, row: str) -> list[str]:
        """Those to collect from each row of a statement. Even with no key there is one, to count."""
        return [self.key(row, column) for column in self.keys] or ["true"]


def prefix(table: str) -> str:
    """How the names of a served table's functions and triggers begin."""
    return f"gapless_{capture_name(table)}_"


def functions(plan: Plan) -> list[Function]:
    return [_function(plan, n, tap) for n, tap in enumerate(plan.taps)]


def _function(plan: Plan, n: int, tap: Tap) -> Function:
    """PL/pgSQL prepares each expression anew in every transaction, so a one-row commit pays for each that it meets."""
    relation, name = native(tap.relation), f"{prefix(plan.spec.table)}{n}"
    columns = _Columns.of(plan, n)
    types = [relation.native[column] for column in (*columns.keys, *columns.compared)]
    # Sessions cache a row's types with the compiled function, so a change of type must change its text.
    types_digest = capture_name(" ".join(type_.name for type_ in types))[-8:]
    body = f"""
DECLARE  -- types {types_digest}
    written integer;
    queued text[];
BEGIN
    BEGIN
        IF TG_LEVEL = 'STATEMENT' AND TG_OP = 'UPDATE' THEN{_updated_rows(columns)}
        ELSIF TG_LEVEL = 'STATEMENT' THEN{_inserted_or_deleted_rows(columns)}
        ELSE{_one_row(columns)}
        END IF;
    EXCEPTION WHEN OTHERS THEN  -- a column was renamed or retyped: queue the whole table, and let the write succeed
        written := 1;
        queued := NULL;
    END;
    IF written > 0 THEN
        INSERT INTO gapless.queue_entries (name, tap, size, keys)
        VALUES ({constant(plan.spec.table)}, {n}, written, queued);
    END IF;
    RETURN NULL;
END"""
    settings = "" if all(type_.base in _PRINT_ALIKE for type_ in types) else _OUTPUT_SETTINGS
    return Function(name, settings, body, _triggers(tap, name), relation.sql if relation.is_partitioned else None)


def _triggers(tap: Tap, name: str) -> list[Trigger]:
    relation, any_write = native(tap.relation), "INSERT OR UPDATE OR DELETE"
    # A statement fires only the triggers of the table that it names, and not those of a partition, child or parent.
    if relation.has_relatives:
        tables = [relation.sql, *relation.children]
        return [Trigger(f"{name}_row", table, any_write, "FOR EACH ROW", "A") for table in tables]
    both, each = "OLD TABLE AS old_rows NEW TABLE AS new_rows", "FOR EACH STATEMENT"
    return [
        Trigger(f"{name}_insert", relation.sql, "INSERT", f"REFERENCING NEW TABLE AS touched_rows {each}", "O"),
        Trigger(f"{name}_update", relation.sql, "UPDATE", f"REFERENCING {both} {each}", "O"),
        Trigger(f"{name}_delete", relation.sql, "DELETE", f"REFERENCING OLD TABLE AS touched_rows {each}", "O"),
        # Logical replication applies rows with no statement.
        Trigger(f"{name}_row", relation.sql, any_write, "FOR EACH ROW", "R"),
    ]


def _one_row(columns: _Columns) -> str:
    """OLD is all null in an insert, and NEW in a delete. Readers skip nulls."""
    steps, keys = ["written := 1;"], columns.keys
    if columns.compared:
        unchanged = f"{columns.content('OLD')} = {columns.content('NEW')}"
        steps.append(f"IF TG_OP = 'UPDATE' AND {unchanged} THEN RETURN NULL; END IF;")
    if keys:
        arrays = ", ".join(f"ARRAY[{columns.key('OLD', key)}, {columns.key('NEW', key)}]::text" for key in keys)
        steps.append(f"queued := ARRAY[{arrays}];")
    if columns.checks_nulls and keys:
        values = ", ".join(f"{row}.{quote(key)}" for row in ("OLD", "NEW") for key in keys)
        expected = f"(CASE TG_OP WHEN 'UPDATE' THEN 0 ELSE {len(keys)} END)"
        steps.append(f"IF num_nulls({values}) > {expected} THEN queued := NULL; END IF;  -- a key is null")
    return "".join(f"\n            {step}" for step in steps)


def _inserted_or_deleted_rows(columns: _Columns) -> str:
    return _collecting(columns, [f"SELECT {value} FROM touched_rows AS r" for value in columns.values("r")])


def _updated_rows(columns: _Columns) -> str:
    """There is no join here: a session keeps the plan that it made for its first statement, however small that was."""
    queries = []
    for value in columns.values("r"):
        if columns.compared:
            old = f"SELECT {value}, {columns.content('r')}, -1 FROM old_rows AS r"
            new = f"SELECT {value}, {columns.content('r')}, 1 FROM new_rows AS r"
            sides = f"({old} UNION ALL {new}) AS sides (value, content, side)"
            order = " ORDER BY content" if len(columns.keys) > 1 else ""  # which holds all the joining values
            queries.append(f"SELECT value FROM {sides} GROUP BY content, value HAVING sum(side) <> 0{order}")
        else:
            queries.append(f"SELECT {value} FROM old_rows AS r UNION ALL SELECT {value} FROM new_rows AS r")
    return _collecting(columns, queries, count="(cardinality(k0) + 1) / 2")  # each row comes twice


def _collecting(columns: _Columns, queries: list[str], count: str = "cardinality(k0)") -> str:
    """Sets `written` and `queued` from a query for each key column. They all list the rows in the same order.

    ARRAY() takes far less time to set up than an aggregate. OFFSET 0 has each array made only once.
    """
    names = [f"k{place}" for place in range(len(queries))]
    arrays = ", ".join(f"ARRAY({query} LIMIT {MOST_KEYS + 1})" for query in queries)
    fits = [f"cardinality(k0) <= {MOST_KEYS}"]
    fits += [f"array_position({name}, NULL) IS NULL" for name in names if columns.checks_nulls]
    printed = ", ".join(f"{name}::text" for name in names)
    queued = f"CASE WHEN {' AND '.join(fits)} THEN ARRAY[{printed}] END" if columns.keys else "NULL"
    return (
        f"\n            SELECT {count}, {queued} INTO written, queued"
        f"\n            FROM (SELECT {arrays} OFFSET 0) AS arrays ({', '.join(names)});"
    )


def creating(function: Function) -> list[str]:
    """The statements that make a function and its triggers."""
    signature, delimiter = f"gapless.{function.name}()", dollar_quote(function.body)
    statements = [
        f"CREATE FUNCTION {signature} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER\n"
        # After a first statement that is large, a session would compile its plan anew for every small one.
        f"SET search_path = pg_catalog, pg_temp SET jit = off{function.settings}\n"
        f"AS {delimiter}{function.body}{delimiter}",
        f"REVOKE ALL ON FUNCTION {signature} FROM PUBLIC",
    ]
    if function.partitioned:  # its owner needs this to add a partition
        owner = f"SELECT relowner::regrole FROM pg_class WHERE oid = {constant(function.partitioned)}::regclass"
        statements.append(block(f"BEGIN EXECUTE 'GRANT EXECUTE ON FUNCTION {signature} TO ' || ({owner}); END"))
    for trigger in function.triggers:
        statements.append(
            f"CREATE TRIGGER {trigger.name} AFTER {trigger.events} ON {trigger.table}\n"
            f"    {trigger.each} EXECUTE FUNCTION {signature}"
        )
        if mode := {"A": "ALWAYS", "R": "REPLICA"}.get(trigger.enabled):
            statements.append(f"ALTER TABLE {trigger.table} ENABLE {mode} TRIGGER {trigger.name}")
    return statements


def dropping(pattern: str, *, but: Sequence[str] = ()) -> str:
    """A statement that removes what any version made under each matching `capture_name`, wherever its triggers are."""
    others = "".join(f" AND proname <> {constant(function)}" for function in but)
    return block(f"""
DECLARE
    ours oid;
BEGIN
    FOR ours IN SELECT oid FROM pg_proc
        WHERE pronamespace = 'gapless'::regnamespace AND proname ~ '^gapless_{pattern}_[0-9]+$'{others}
    LOOP
        EXECUTE 'DROP FUNCTION ' || ours::regprocedure || ' CASCADE';
    END LOOP;
    FOR ours IN SELECT oid FROM pg_class  -- format 1 had a queue for each table
        WHERE relnamespace = 'gapless'::regnamespace AND relname ~ '^queue_{pattern}$'
    LOOP
        EXECUTE 'DROP TABLE ' || ours::regclass;
    END LOOP;
END
""")


def block(code: str) -> str:
    return f"DO {dollar_quote(code)}{code}{dollar_quote(code)}"


def dollar_quote(text: str) -> str:
    """A delimiter that no name in the text can end early."""
    tag = ""
    while f"${tag}$" in text:
        tag += "_"
    return f"${tag}$"
