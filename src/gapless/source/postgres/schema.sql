-- What all watched tables share. Each adds a function and triggers of its own.
-- For a role named gapless this schema comes first in the search path, so no name here is one that an application uses.
DO $$
DECLARE
    ours regclass;
BEGIN
    IF to_regnamespace('gapless') IS NULL THEN  -- one that an administrator has made is theirs, and outlasts `uninstall`
        CREATE SCHEMA gapless;
        COMMENT ON SCHEMA gapless IS 'Made by Gapless. Remove it with `gapless uninstall`.';
    END IF;

    IF to_regclass('gapless.queue_reader') IS NULL THEN
        CREATE TABLE gapless.queue_reader (
            id     text PRIMARY KEY,  -- the one store that reads the queue; empty until one does
            format integer NOT NULL
        );
    END IF;

    IF to_regclass('gapless.queue_entries') IS NULL THEN
        -- It has no sequence, which would change the writer's lastval(), and collide on a logical replica.
        CREATE TABLE gapless.queue_entries (
            xid  xid8 NOT NULL DEFAULT pg_current_xact_id(),
            id   uuid NOT NULL DEFAULT gen_random_uuid(),
            size integer NOT NULL,           -- how many rows were written
            tap  smallint NOT NULL,          -- 0 for the served table itself, else a table that its rows draw on
            name text COLLATE "C" NOT NULL,  -- the served table
            keys text[],                     -- for each key column, an array of values; null for "the whole table"
            PRIMARY KEY (name, xid, id)
        ) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0);  -- truncating would block writers
        ALTER TABLE gapless.queue_entries ALTER keys SET STORAGE EXTERNAL;  -- compressing would slow the writer
        -- The condition is always true. It keeps the planner from choosing this index to read one table's entries.
        CREATE INDEX queue_entries_by_xid ON gapless.queue_entries (xid) WHERE size > 0;
    END IF;

    IF to_regclass('gapless.queue_receipts') IS NULL THEN
        -- The newest row of a name counts. Updating one row would get ever slower while any transaction stays open.
        CREATE TABLE gapless.queue_receipts (
            xid   xid8 NOT NULL DEFAULT pg_current_xact_id(),
            token bigint NOT NULL,  -- the store's horizon when it had taken entries from the queue
            name  text COLLATE "C" NOT NULL,
            PRIMARY KEY (name, token)
        ) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0);
        CREATE INDEX queue_receipts_by_xid ON gapless.queue_receipts (xid);
    END IF;

    -- A subscriber that lacks one published table stops altogether, and unlogged tables are not published.
    FOR ours IN
        SELECT oid FROM pg_class
        WHERE relnamespace = 'gapless'::regnamespace AND relpersistence = 'p'
          AND relname IN ('queue_reader', 'queue_entries', 'queue_receipts')
          AND EXISTS (SELECT FROM pg_publication WHERE puballtables)
    LOOP
        EXECUTE 'ALTER TABLE ' || ours || ' SET UNLOGGED';
    END LOOP;

    IF to_regclass('gapless.queue_tokens') IS NOT NULL THEN  -- format 1
        INSERT INTO gapless.queue_receipts (name, token) SELECT name, token FROM gapless.queue_tokens
        ON CONFLICT DO NOTHING;
        DROP TABLE gapless.queue_tokens;
    END IF;
    UPDATE gapless.queue_reader SET format = 2 WHERE format < 2;  -- a server that knows only format 1 stops at this
    INSERT INTO gapless.queue_reader SELECT '', 2 WHERE NOT EXISTS (SELECT FROM gapless.queue_reader);

    -- This policy is never enforced. A restore drops policies before triggers, and makes them after triggers,
    -- so its absence tells Gapless that a restore is under way, which it must not race.
    IF NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = 'gapless.queue_reader'::regclass) THEN
        CREATE POLICY fully_restored ON gapless.queue_reader USING (true);
    END IF;
END
$$;
