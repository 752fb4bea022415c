"""The SQL of the triggers that watch a PostgreSQL table, and of their functions.

TRUNCATE needs no trigger: it gives the table new storage, which changes its fingerprint.
"""

from typing import NamedTuple

from gapless.db import quote
from gapless.db.postgres import constant
from gapless.source.plan import Plan, Tap, capture_name
from gapless.source.postgres.catalog import native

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


def prefix(table: str) -> str:
    """How the names of a served table's functions and triggers begin."""
    return f"gapless_{capture_name(table)}_"


def functions(plan: Plan) -> list[Function]:
    return [_function(plan, n, tap) for n, tap in enumerate(plan.taps)]


def _function(plan: Plan, n: int, tap: Tap) -> Function:
    relation, name = native(tap.relation), f"{prefix(plan.spec.table)}{n}"
    keys = tap.columns if plan.layout.key else []  # with no key, any write calls for a rescan
    compared = sorted(tap.used) if n else []
    types = [relation.native[column] for column in (*keys, *compared)]
    # Sessions cache a row's types with the compiled function, so a change of type must change its text.
    types_digest = capture_name(" ".join(type_.name for type_ in types))[-8:]
    body = f"""
DECLARE  -- types {types_digest}
    written integer := 1;
    queued text[];
BEGIN
    BEGIN
        IF TG_LEVEL = 'ROW' THEN{_one_row(tap, n, keys, compared)}
        ELSIF TG_OP = 'INSERT' THEN{_many_rows(tap, n, keys, _rows(keys, "new_rows"))}
        ELSIF TG_OP = 'DELETE' THEN{_many_rows(tap, n, keys, _rows(keys, "old_rows"))}
        ELSE{_many_rows(tap, n, keys, _updated_rows(keys, compared))}
            written := (written + 1) / 2;  -- each row came twice
        END IF;
    EXCEPTION WHEN OTHERS THEN  -- a column was renamed or retyped: queue the whole table, and let the write succeed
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
    old, new, each = "OLD TABLE AS old_rows", "NEW TABLE AS new_rows", "FOR EACH STATEMENT"
    return [
        Trigger(f"{name}_insert", relation.sql, "INSERT", f"REFERENCING {new} {each}", "O"),
        Trigger(f"{name}_update", relation.sql, "UPDATE", f"REFERENCING {old} {new} {each}", "O"),
        Trigger(f"{name}_delete", relation.sql, "DELETE", f"REFERENCING {old} {each}", "O"),
        # Logical replication applies rows with no statement.
        Trigger(f"{name}_row", relation.sql, any_write, "FOR EACH ROW", "R"),
    ]


def _element(tap: Tap, column: str, row: str) -> str:
    """A value, fit to go into an array. Printing that array keeps all that a cast to text may drop, like padding."""
    value = f"{row}.{quote(column)}"
    return f"{value}::text" if native(tap.relation).native[column].is_array else value


def _content(columns: list[str], row: str) -> str:
    """As text, since some types have no equality, and others have equal values that print differently."""
    values = ", ".join(f"{row}.{quote(column)}" for column in columns)
    return f'ROW({values})::text COLLATE "C"'


def _one_row(tap: Tap, n: int, keys: list[str], compared: list[str]) -> str:
    """OLD is all null in an insert, and NEW in a delete. Readers skip nulls."""
    steps = []
    if compared:
        unchanged = f"{_content(compared, 'OLD')} = {_content(compared, 'NEW')}"
        steps.append(f"IF TG_OP = 'UPDATE' AND {unchanged} THEN RETURN NULL; END IF;")
    if keys:
        arrays = ", ".join(f"ARRAY[{_element(tap, key, 'OLD')}, {_element(tap, key, 'NEW')}]::text" for key in keys)
        steps.append(f"queued := ARRAY[{arrays}];")
    if keys and not n:
        values = ", ".join(f"{row}.{quote(key)}" for row in ("OLD", "NEW") for key in keys)
        expected = f"(CASE TG_OP WHEN 'UPDATE' THEN 0 ELSE {len(keys)} END)"
        steps.append(f"IF num_nulls({values}) > {expected} THEN queued := NULL; END IF;  -- a key is null")
    return "".join(f"\n            {step}" for step in steps or ["NULL;"])


def _rows(keys: list[str], transition_table: str, *more: str) -> str:
    numbered = [f"r.{quote(key)} AS k{place}" for place, key in enumerate(keys)]
    return f"SELECT {', '.join([*numbered, *more])} FROM {transition_table} AS r"


def _updated_rows(keys: list[str], compared: list[str]) -> str:
    """There is no join here: a session keeps the plan that it made for its first statement, however small that was."""
    if not compared:
        return f"{_rows(keys, 'old_rows')} UNION ALL {_rows(keys, 'new_rows')}"
    content = f"{_content(compared, 'r')} AS content"
    names = [f"k{n}" for n in range(len(keys))]
    return (
        f"SELECT {', '.join(names)} FROM ("
        f"\n                    {_rows(keys, 'old_rows', content, '-1 AS side')} UNION ALL"
        f"\n                    {_rows(keys, 'new_rows', content, '1 AS side')}"
        f"\n                ) AS sides GROUP BY {', '.join(['content', *names])} HAVING sum(side) <> 0"
    )


def _many_rows(tap: Tap, n: int, keys: list[str], rows: str) -> str:
    types = native(tap.relation).native
    arrays = ", ".join(
        f"array_agg(k{place}{'::text' if types[key].is_array else ''})::text" for place, key in enumerate(keys)
    )
    # A null is ordinary in a foreign key. In the table's own key, it leaves no way to look the row up.
    no_nulls = "" if n else "".join(f" AND count(k{place}) = count(*)" for place in range(len(keys)))
    queued = f"CASE WHEN count(*) <= {MOST_KEYS}{no_nulls} THEN ARRAY[{arrays}] END" if keys else "NULL"
    return (
        f"\n            SELECT count(*), {queued}"
        f"\n            INTO written, queued FROM ({rows} LIMIT {MOST_KEYS + 1}) AS touched;"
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


def dropping(pattern: str) -> str:
    """A statement that removes what any version made under each matching `capture_name`, wherever its triggers are."""
    return block(f"""
DECLARE
    ours oid;
BEGIN
    FOR ours IN SELECT oid FROM pg_proc
        WHERE pronamespace = 'gapless'::regnamespace AND proname ~ '^gapless_{pattern}_[0-9]+$'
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
