-- Keeps the queue from growing for ever while Gapless is stopped. Now and then a write looks at its table's entries.
-- If there are too many, it replaces them with one that says "the whole table", in its own transaction.
DO $$
BEGIN
    IF to_regprocedure('gapless.cap_queue()') IS NULL THEN
        CREATE FUNCTION gapless.cap_queue() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET jit = off AS $cap$
        DECLARE
            -- Looking reads dead entries too. So it is done less often as the file grows past 2 MB.
            chance float8 := greatest(0.02, 2e6 * (1 + NEW.size / 100) / pg_relation_size(TG_RELID));
            cap bigint;
        BEGIN
            IF (uuid_hash(NEW.id) & 65535) >= 65536 * chance
                OR current_setting('transaction_isolation') = 'serializable'  -- to read would make writers conflict
                OR EXISTS (  -- a server that is only busy must not be given rescans on top
                    SELECT FROM pg_stat_activity
                    WHERE datname = current_database() AND application_name = 'gapless' AND pid <> pg_backend_pid()
                )
            THEN
                RETURN NULL;
            END IF;
            -- Where rescans take long, it is worth keeping more.
            SELECT least(greatest(max(reltuples) / 10, 10000), 100000) INTO cap
            FROM pg_class JOIN pg_trigger ON tgrelid = pg_class.oid WHERE starts_with(tgname, 'gapless_');
            IF cap <= (
                SELECT sum(CASE WHEN tap = 0 AND keys IS NULL THEN cap ELSE 1 + size / 100 END)
                FROM gapless.queue_entries WHERE name = NEW.name
            ) THEN
                WITH dropped AS (
                    DELETE FROM gapless.queue_entries WHERE ctid = ANY (ARRAY(
                        SELECT ctid FROM gapless.queue_entries WHERE name = NEW.name FOR UPDATE SKIP LOCKED
                    )) RETURNING size
                )
                INSERT INTO gapless.queue_entries (name, tap, size)
                SELECT NEW.name, 0, least(sum(size), 2e9) FROM dropped HAVING count(*) > 0;
            END IF;
            RETURN NULL;
        EXCEPTION WHEN OTHERS THEN  -- as when another writer has just done it. The application's write must succeed.
            RETURN NULL;
        END
        $cap$;
        REVOKE ALL ON FUNCTION gapless.cap_queue() FROM PUBLIC;
    END IF;

    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'gapless.queue_entries'::regclass AND tgname = 'cap') THEN
        -- Ids are random, so this is one entry in 1,024, and each large one.
        CREATE TRIGGER cap AFTER INSERT ON gapless.queue_entries FOR EACH ROW
        WHEN (NEW.id < '00400000-0000-0000-0000-000000000000' OR (NEW.size > 5000 AND NEW.keys IS NOT NULL))
        EXECUTE FUNCTION gapless.cap_queue();
        ALTER TABLE gapless.queue_entries ENABLE ALWAYS TRIGGER cap;
    END IF;
END
$$;
