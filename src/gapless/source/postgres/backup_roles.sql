-- pg_dump fails unless its role can read every table, ours too. The queue holds keys, so it is opened only to the
-- roles that can read all of every watched table anyway, and closed again to those that no longer can.
DO $$
DECLARE
    ours CONSTANT text := 'gapless.queue_reader, gapless.queue_entries, gapless.queue_receipts';
    role record;
BEGIN
    FOR role IN
        WITH watched AS (
            SELECT oid, relnamespace, relrowsecurity FROM pg_class WHERE oid IN (
                SELECT tgrelid FROM pg_trigger JOIN pg_proc AS p ON p.oid = tgfoid
                WHERE pronamespace = 'gapless'::regnamespace AND starts_with(proname, 'gapless_')
            )
        ), roles (oid, name, sql, bypasses, logs_in) AS (
            SELECT 0::oid, 'public'::name, 'PUBLIC', false, false
            UNION ALL SELECT oid, rolname, quote_ident(rolname), rolbypassrls, rolcanlogin FROM pg_roles
            WHERE NOT rolsuper AND NOT starts_with(rolname, 'pg_')
        )
        SELECT name, sql, reads_all, is_marked FROM roles, LATERAL (
            SELECT EXISTS (SELECT FROM watched) AND NOT EXISTS (
                SELECT FROM watched WHERE (relrowsecurity AND NOT bypasses)
                    OR NOT has_schema_privilege(name, relnamespace, 'USAGE')
                    OR NOT has_table_privilege(name, oid, 'SELECT')
            ), roles.oid IN (  -- a grant on this column tells our grants from an administrator's, which we leave alone
                SELECT grantee FROM pg_attribute, aclexplode(attacl)
                WHERE attrelid = 'gapless.queue_reader'::regclass AND attname = 'format'
            )
        ) AS found (reads_all, is_marked)
        WHERE reads_all <> is_marked
        ORDER BY is_marked DESC, logs_in, oid  -- groups before their members, who then need nothing
    LOOP
        IF role.reads_all AND NOT has_table_privilege(role.name, 'gapless.queue_entries', 'SELECT') THEN
            EXECUTE 'GRANT USAGE ON SCHEMA gapless TO ' || role.sql;
            EXECUTE 'GRANT SELECT ON ' || ours || ' TO ' || role.sql;
            EXECUTE 'GRANT SELECT (format) ON gapless.queue_reader TO ' || role.sql;
        ELSIF role.is_marked AND NOT has_table_privilege(role.name, 'gapless.queue_entries', 'DELETE') THEN
            -- One that may delete has been made a server's role since.
            EXECUTE 'REVOKE SELECT ON ' || ours || ' FROM ' || role.sql;
            EXECUTE 'REVOKE USAGE ON SCHEMA gapless FROM ' || role.sql;
        END IF;
    END LOOP;
END
$$;
