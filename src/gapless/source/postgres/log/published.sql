-- For each table in {roots}: what the publication has of it, and what speaks against publishing it.
-- PostgreSQL fails UPDATE and DELETE on a published table unless it can send the row's key.
WITH RECURSIVE family (root, oid) AS (
    SELECT root, root FROM unnest({roots}) AS root
    UNION
    SELECT root, inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
), families AS (
    SELECT root, array_agg(c.oid) FILTER (WHERE relkind = 'r') AS leaves, min(CASE
        WHEN c.oid <> root AND NOT relispartition THEN 'has tables that inherit from it'
        WHEN relkind NOT IN ('r', 'p') THEN 'is not a plain table'
        WHEN relpersistence <> 'p' THEN 'is unlogged, or has a partition that is'
        WHEN indisvalid IS NOT TRUE THEN 'has no primary key'
        WHEN NOT indimmediate THEN 'has a deferrable primary key'
        WHEN relreplident NOT IN ('d', 'f') AND NOT indisreplident THEN 'has a replica identity other than its primary key'
        WHEN EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped
            AND (attnum = ANY (indkey) OR relreplident = 'f')
        ) THEN 'has a generated column in its replica identity'
    END) AS obstacle
    FROM family JOIN pg_class AS c USING (oid) LEFT JOIN pg_index ON indrelid = c.oid AND indisprimary GROUP BY root
)
SELECT root, nspname, relname, coalesce(leaves, '{}'), obstacle, r.oid IS NOT NULL,
    -- Only PostgreSQL 15 and later have row filters and column lists.
    CASE WHEN obstacle IS NULL AND {is_sound} AND r.oid IS NOT NULL
        AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL
    THEN concat_ws(' ', p.oid, p.xmin, r.oid) ELSE '' END
FROM families JOIN pg_class AS c ON c.oid = root JOIN pg_namespace AS n ON n.oid = relnamespace
LEFT JOIN pg_publication AS p ON pubname = '{name}' LEFT JOIN pg_publication_rel AS r ON prpubid = p.oid AND prrelid = root
