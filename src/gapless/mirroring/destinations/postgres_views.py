"""PostgreSQL cannot change the type of a column that a view uses. So such views are dropped, and made again."""

from collections.abc import Sequence
from typing import NamedTuple

from gapless.db import postgres, quote

_USES = """
    pg_depend AS d JOIN pg_rewrite AS r ON r.oid = d.objid AND r.rulename = '_RETURN'
    AND d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass AND d.refobjid <> r.ev_class
"""
_GRANTEE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
_IN_THE_WAY = f"""
    WITH RECURSIVE dependent (oid, depth) AS (
        SELECT ev_class, 1 FROM {_USES} JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE refobjid = $1::regclass AND attname = ANY ($2::text[])
        UNION
        SELECT ev_class, depth + 1 FROM {_USES} JOIN dependent ON dependent.oid = refobjid WHERE depth < 1000
    )
    SELECT name, kind, relkind = 'm' AND relispopulated,
        concat('CREATE ', kind, ' ', name, ' WITH (' || array_to_string(reloptions, ', ') || ')',
            (SELECT ' TABLESPACE ' || quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace),
            ' AS ', rtrim(pg_get_viewdef(c.oid), ';'), CASE relkind WHEN 'm' THEN ' WITH NO DATA' END),
        relowner::regrole::text,
        array(
            SELECT concat('GRANT ', privilege_type, ' (' || quote_ident(attname) || ')', ' ON ', name, ' TO ',
                {_GRANTEE}, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
            FROM (SELECT NULL, relacl UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = c.oid)
                AS acls (attname, acl), aclexplode(acl)
            UNION ALL
            SELECT format('COMMENT ON %s IS %L',
                coalesce('COLUMN ' || name || '.' || quote_ident(attname), kind || ' ' || name), description)
            FROM pg_description LEFT JOIN pg_attribute ON attrelid = objoid AND attnum = objsubid
            WHERE objoid = c.oid AND classoid = 'pg_class'::regclass
            UNION ALL
            SELECT format('ALTER VIEW %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid))
            FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum WHERE adrelid = c.oid
            UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid
            UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = c.oid
            UNION ALL SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = c.oid AND rulename <> '_RETURN'
        )
    FROM (SELECT oid, max(depth) AS depth FROM dependent GROUP BY oid) AS found JOIN pg_class AS c USING (oid),
        LATERAL (VALUES (c.oid::regclass::text, CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END))
        AS named (name, kind)
    ORDER BY depth, name
"""
_GRANTEES = f"""
    SELECT DISTINCT {_GRANTEE} FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass AND grantee <> relowner
"""


class View(NamedTuple):
    name: str  # as SQL
    kind: str
    holds_rows: bool  # it is materialized, and must be refreshed once its tables have their new rows
    creation: str
    owner: str
    belongings: list[str]  # statements for its grants, comments, indexes and so on

    def drop(self, db: postgres.Connection) -> None:
        db.execute(f"DROP {self.kind} {self.name}")  # without CASCADE, so that what we cannot make again is an error

    def create(self, db: postgres.Connection) -> None:
        db.execute(self.creation)
        db.execute(f"ALTER {self.kind} {self.name} OWNER TO {self.owner}")
        for (grantee,) in db.execute(_GRANTEES, [self.name]).fetchall():  # default privileges would widen access
            db.execute(f"REVOKE ALL ON {self.name} FROM {grantee}")
        for statement in self.belongings:
            db.execute(statement)


def views_that_use(db: postgres.Connection, table: str, columns: Sequence[str]) -> list[View]:
    """Directly or through one another. Each comes after those that it uses."""
    return [View(*row) for row in db.execute(_IN_THE_WAY, [quote(table), list(columns)]).fetchall()]
