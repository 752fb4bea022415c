-- All that can change what a table's rows render to without a trigger firing: its storage, its partitions, its
-- columns, and the triggers themselves. $1: the quoted names of its relations and queue. $2: its triggers' names.
WITH RECURSIVE family (oid) AS (
    SELECT to_regclass(name)::oid FROM unnest($1::text[]) AS name
    UNION
    SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
)
SELECT coalesce(encode(sha256(convert_to(string_agg(concat_ws('|',
    c.oid, c.relfilenode, c.relowner, c.relrowsecurity, c.relforcerowsecurity,
    CASE c.relpersistence WHEN 'u' THEN pg_postmaster_start_time() END,  -- a crash empties an unlogged table
    ARRAY(
        SELECT concat_ws(':', attnum, attname, atttypid, format_type(atttypid, atttypmod), CASE WHEN atttypid >= 16384 THEN ARRAY(
            -- A type of the application's own: the labels of an enum, be it the type, its element or its base.
            SELECT enumlabel FROM pg_type AS t JOIN pg_enum AS e ON enumtypid IN (t.oid, typelem, typbasetype)
            WHERE t.oid = atttypid ORDER BY e.oid
        ) END)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
    ),
    ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('p', 'f') ORDER BY oid),
    ARRAY(
        SELECT concat_ws(':', t.oid, t.xmin, (SELECT xmin FROM pg_proc WHERE oid = tgfoid))
        FROM pg_trigger AS t WHERE tgrelid = c.oid AND tgname = ANY ($2::name[]) ORDER BY t.oid
    )
), ' ' ORDER BY c.oid), 'UTF8')), 'hex'), '')
FROM pg_class AS c WHERE c.oid = ANY (ARRAY(SELECT oid FROM family))
