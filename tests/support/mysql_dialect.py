"""Rewrites the SQL that SQLite and PostgreSQL share for MySQL, so that one test can run on all three."""

import re

_REFERENCE = re.compile(
    r'([(,]\s*)("[^"]+"|\w+)( [^,()]*?(?:\(\d+\)[^,()]*?)?)\s*'
    r"REFERENCES (\w+)(?: ?\((\w+)\))?((?: ON \w+ (?:CASCADE|SET NULL))*)"
)


def for_mysql(statement):
    statement = re.sub(r"(?<= )lines\b", '"lines"', statement)  # a reserved word
    if re.match(r"\s*CREATE TABLE", statement):
        return _create_table(statement)
    statement = re.sub(r"^\s*(WITH RECURSIVE .*\))\s*(INSERT INTO \w+(?: \([^)]*\))?)", r"\2 \1", statement, flags=re.S)
    statement = re.sub(r"ON CONFLICT \(\w+\) DO UPDATE SET", "ON DUPLICATE KEY UPDATE", statement)
    statement = re.sub(r"^INSERT(.*) ON CONFLICT DO NOTHING", r"INSERT IGNORE\1", statement)
    statement = re.sub(r"\bexcluded\.(\w+)", r"VALUES(\1)", statement)
    return statement.replace("CREATE TEMP ", "CREATE TEMPORARY ")


def _create_table(statement):
    """A key cannot be of unlimited text, and a foreign key must stand apart and name its target."""
    statement = re.sub(r" text(?=( NOT NULL)? (PRIMARY KEY|UNIQUE|REFERENCES))", " varchar(190)", statement)
    for key in re.findall(r"(?:PRIMARY KEY|UNIQUE) ?\((.*?)\)", statement, flags=re.S):
        for column in key.split(", "):
            statement = statement.replace(f"{column} text", f"{column} varchar(190)")

    def stand_apart(match):
        before, column, type_, parent, target, actions = match.groups()
        return f"{before}{column}{type_}, FOREIGN KEY ({column}) REFERENCES {parent} ({target or 'id'}){actions}"

    return _REFERENCE.sub(stand_apart, re.sub(r" text\b", " longtext", statement))
