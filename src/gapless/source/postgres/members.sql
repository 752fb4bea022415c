-- For each table in {roots}, and each of its partitions and children: all that can change what its rows render to
-- without a trigger firing. Whatever this reads, catalog_version.sql must watch.
WITH RECURSIVE family (root, oid) AS (
    SELECT root, root FROM unnest({roots}) AS root
    UNION
    SELECT root, inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
)
SELECT root, c.oid, c.relispartition AND c.oid <> root,
    encode(sha256(convert_to(concat_ws('|', definition, ARRAY(
        SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('p', 'f') AND conparentid = 0 ORDER BY oid
    )), 'UTF8')), 'base64'),
    encode(sha256(convert_to(concat_ws('|', definition, ARRAY(
        SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'
    )), 'UTF8')), 'base64'),
    ARRAY(
        SELECT concat_ws(':', tgname, t.oid, t.xmin, (SELECT xmin FROM pg_proc WHERE oid = tgfoid))
        FROM pg_trigger AS t WHERE tgrelid = c.oid AND starts_with(tgname, 'gapless_') ORDER BY t.oid
    )
FROM family JOIN pg_class AS c USING (oid), LATERAL (
    SELECT concat_ws('|',
        c.relnamespace::regnamespace, c.relname, c.relfilenode, c.relowner, c.relrowsecurity, c.relforcerowsecurity,
        CASE c.relpersistence WHEN 'u' THEN {server} END,  -- a crash empties an unlogged table
        ARRAY(SELECT xmin FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),  -- detached, even halfway
        ARRAY(
            SELECT concat_ws(':', attnum, attname, atttypid, format_type(atttypid, atttypmod),
                -- A virtual column's expression changes with no rewrite.
                CASE WHEN attgenerated <> '' THEN (SELECT oid FROM pg_attrdef WHERE adrelid = c.oid AND adnum = attnum) END,
                -- A type of the application's own: the labels and attributes of every type that it is made from.
                CASE WHEN atttypid >= 16384 THEN ARRAY(
                    WITH RECURSIVE types (oid) AS (
                        SELECT own.atttypid
                        UNION
                        SELECT part FROM types JOIN pg_type AS t USING (oid), LATERAL (
                            SELECT refobjid FROM pg_depend
                            WHERE classid = t.tableoid AND objid = t.oid AND refclassid = t.tableoid
                            UNION ALL
                            SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
                        ) AS parts (part) WHERE part >= 16384
                    )
                    SELECT concat(
                        ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = types.oid ORDER BY oid),
                        ARRAY(
                            SELECT atttypid FROM pg_type JOIN pg_attribute ON attrelid = typrelid
                            WHERE pg_type.oid = types.oid ORDER BY attnum
                        )
                    ) FROM types ORDER BY oid
                ) END
            )
            FROM pg_attribute AS own WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
        )
    ) OFFSET 0
) AS described (definition) ORDER BY root, c.oid
