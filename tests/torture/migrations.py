"""What applications and their operators do to a schema, with no thought for Gapless."""

import re

from torture.history import PASSING_COLUMNS, TABLES
from torture.writes import MYSQL_ACTIONS

_NUMBERS = {"accounts": "balance", "entries": "amount", "splits": "share"}  # a published column of each table


def change_a_column(app):
    """Add it; the next time, rename it; the time after, drop it."""
    table, (first, second) = app.random.choice(TABLES), PASSING_COLUMNS
    columns = app.source.columns(table)
    if first in columns:
        app.commit(f"ALTER TABLE {table} RENAME COLUMN {first} TO {second}")
    elif second in columns:
        app.commit(f"ALTER TABLE {table} DROP COLUMN {second}")
    else:
        app.commit(f"ALTER TABLE {table} ADD COLUMN {first} text DEFAULT 'red'")


def rewrite_the_storage(app):
    """On PostgreSQL, rows change with no trigger firing, and the key changes its type."""
    if app.engine == "sqlite":
        app.execute("VACUUM")
    elif app.engine == "mysql":
        app.commit(f"ALTER TABLE entries MODIFY id {app.random.choice(('integer', 'bigint'))}, FORCE")
    else:
        width = app.random.choice(("integer", "bigint"))
        app.commit(f"ALTER TABLE entries ALTER id TYPE {width}, ALTER amount TYPE {width} USING amount + id % 2")


def empty_and_refill(app):
    table = app.random.choice(("entries", "splits"))
    app.migrate(
        f"CREATE TEMP TABLE kept AS SELECT * FROM {table} WHERE id % 7 <> {app.random.randrange(7)}",
        f"DELETE FROM {table}" if app.engine == "sqlite" else f"TRUNCATE {table}",
        f"INSERT INTO {table} SELECT * FROM kept",
        "DROP TABLE kept",
    )


def rebuild_a_table(app):
    """Copy, drop and rename, which loses the triggers."""
    if app.engine == "mysql":
        _swap_a_table(app)
        return
    if app.engine == "sqlite":
        table = app.random.choice(list(_NUMBERS))
        [(definition,)] = app.source.query(f"SELECT sql FROM sqlite_schema WHERE name = '{table}'")
        create = [re.sub(r"TABLE \S+", "TABLE fresh", definition, count=1)]
        app.execute("PRAGMA foreign_keys = OFF")
    else:
        table = app.random.choice(("entries", "splits"))
        create = [f"CREATE TABLE fresh (LIKE {table} INCLUDING ALL)"]
        if table == "entries":
            create.append("ALTER TABLE fresh ADD FOREIGN KEY (account_id) REFERENCES accounts ON DELETE CASCADE")
    app.commit(
        *create,
        f"INSERT INTO fresh SELECT * FROM {table}",
        f"UPDATE fresh SET {_NUMBERS[table]} = {_NUMBERS[table]} + 1 WHERE id % 3 = 0",
        f"DROP TABLE {table}",
        f"ALTER TABLE fresh RENAME TO {table}",
    )
    if app.engine == "sqlite":
        app.execute("PRAGMA foreign_keys = ON")


def _swap_a_table(app):
    """As MySQL's online schema tools do it. The triggers go along with the old table."""
    table = app.random.choice(("entries", "splits"))
    foreign_key = f"ALTER TABLE fresh ADD FOREIGN KEY (account_id) REFERENCES accounts (id) {MYSQL_ACTIONS}"
    app.migrate(
        f"CREATE TABLE fresh LIKE {table}",
        *[foreign_key] * (table == "entries"),
        f"INSERT INTO fresh SELECT * FROM {table}",
        f"UPDATE fresh SET {_NUMBERS[table]} = {_NUMBERS[table]} + 1 WHERE id % 3 = 0",
        f"RENAME TABLE {table} TO stale, fresh TO {table}",
        "DROP TABLE stale",
    )


def drop_triggers(app):
    if app.engine == "sqlite":
        found = app.source.query("SELECT name FROM sqlite_schema WHERE type = 'trigger' ORDER BY name")
    elif app.engine == "mysql":
        found = sorted((name,) for name, *_ in app.source.query("SHOW TRIGGERS"))
    else:
        found = app.source.query(
            "SELECT tgname || ' ON ' || tgrelid::regclass FROM pg_trigger WHERE NOT tgisinternal ORDER BY 1"
        )
    dropped = app.random.sample(found, 2) if found else ()
    app.migrate(*(f"DROP TRIGGER {name}" for (name,) in dropped), *unseen_writes(app))


def write_behind_the_triggers(app):
    """They are back as they were before anyone can look."""
    if app.engine == "sqlite":
        found = app.source.query("SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY name")
        off, on = [f"DROP TRIGGER {name}" for name, _ in found], [sql for _, sql in found]
    elif app.engine == "mysql":
        tables = (*TABLES, "splits", "shares")
        names = sorted(name for name, _, table, *_ in app.source.query("SHOW TRIGGERS") if table in tables)
        off = [f"LOCK TABLES {' WRITE, '.join(tables)} WRITE"]
        off += [f"DROP TRIGGER {name}" for name in names]
        on = [*(app.source.query(f"SHOW CREATE TRIGGER {name}")[0][2] for name in names), "UNLOCK TABLES"]
    else:
        off = [f"ALTER TABLE {table} DISABLE TRIGGER USER" for table in (*TABLES, "splits", "shares")]
        found = app.source.query("SELECT tgrelid::regclass::text, tgname FROM pg_trigger WHERE NOT tgisinternal")
        on = [f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name}" for table, name in sorted(found)]
    app.commit(*off, *unseen_writes(app), *on)


def unseen_writes(app):
    return (
        f"UPDATE accounts SET company_id = company_id % 3 + 1 WHERE id % 4 = {app.random.randrange(4)}",
        "UPDATE shares SET company_id = company_id % 3 + 1 WHERE id = 0",
        f"DELETE FROM entries WHERE id % 9 = {app.random.randrange(9)}",
        f"UPDATE splits SET entry_id = entry_id + 1 WHERE id % 5 = {app.random.randrange(5)}",
    )


# After these, Gapless must write to the source to repair its capture, which waits for open transactions.
DAMAGING = (rewrite_the_storage, rebuild_a_table, drop_triggers)
HARMLESS = (change_a_column, empty_and_refill, write_behind_the_triggers)
