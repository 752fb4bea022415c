"""The GRANT statements that let a role serve some tables, and read nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gapless.db import quote
from gapless.db.postgres import constant
from gapless.source.plan import Plan
from gapless.source.postgres.catalog import native
from gapless.source.postgres.triggers import block


def granting(role: str, plans: Sequence[Plan], writes: Mapping[str, Sequence[str]]) -> list[str]:
    """Nothing is revoked: the role may have been given more for some other purpose."""
    columns: defaultdict[str, set[str]] = defaultdict(set)
    schemas = set()
    for tap in (tap for plan in plans for tap in plan.taps):
        relation = native(tap.relation)
        columns[relation.sql].update(tap.used)
        schemas |= {relation.schema, *(schema for column in tap.used for schema in relation.native[column].schemas)}
    # A table that publishes every column must also be able to publish those that it gains later.
    whole = {plan.table.sql for plan in plans if plan.spec.columns is None and not plan.spec.hidden}

    grantee = quote(role)
    statements = [usage(schema, role) for schema in sorted(schemas)]
    for table, used in columns.items():
        statements.append(selecting(table, None if table in whole else used, role))
    tables = {plan.spec.table: plan.table.sql for plan in plans}
    statements += [
        f"GRANT UPDATE{_listed(writable)} ON {tables[name]} TO {grantee}" for name, writable in writes.items()
    ]
    return statements


def selecting(table: str, columns: Iterable[str] | None, role: str) -> str:
    return f"GRANT SELECT{'' if columns is None else _listed(columns)} ON {table} TO {quote(role)}"


def _listed(columns: Iterable[str]) -> str:
    return f" ({', '.join(map(quote, sorted(columns)))})"


def usage(schema: str, role: str) -> str:
    """Only if it is needed, since whoever owns the tables may not own their schema."""
    return block(
        f" BEGIN IF NOT has_schema_privilege({constant(role)}, {constant(schema)}, 'USAGE') THEN\n"
        f"    GRANT USAGE ON SCHEMA {quote(schema)} TO {quote(role)};\n"
        "END IF; END "
    )
