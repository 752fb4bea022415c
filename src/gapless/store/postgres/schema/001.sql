CREATE TABLE gapless_store.store (
    id     text NOT NULL,
    secret bytea NOT NULL,
    format integer NOT NULL,
    single boolean PRIMARY KEY DEFAULT true CHECK (single)
);

CREATE TABLE gapless_store.tables (
    name   text PRIMARY KEY,
    number integer NOT NULL GENERATED ALWAYS AS IDENTITY,
    facets integer NOT NULL DEFAULT 0,
    state  bytea NOT NULL DEFAULT '{}'  -- JSON
) WITH (fillfactor = 20);

-- Table number N has copies of the next two, versions_N and owners_N. Number 0 stays empty: it is what a reader
-- sees of a table that was never written.
--
-- No two indexes give the same order, so a query chooses its index with ORDER BY (see ranges.py).
CREATE TABLE gapless_store.versions_0 (
    stamp    bigint PRIMARY KEY,
    replaced bigint,
    outdated bigint,
    deleted  boolean NOT NULL,
    key      bytea NOT NULL,
    owner    bytea,
    unclosed bytea NOT NULL,  -- the body without its last brace, so that a page need not cut that off each row
    -- Each facet adds an index on (facets[N], stamp). A column for each would need ALTER TABLE, which locks out readers.
    facets   bytea[]
);
CREATE INDEX ON gapless_store.versions_0 (key) WHERE replaced IS NULL;
CREATE INDEX ON gapless_store.versions_0 (owner, stamp) WHERE owner IS NOT NULL;
CREATE INDEX ON gapless_store.versions_0 (owner, key) WHERE owner IS NOT NULL AND replaced IS NULL;
CREATE INDEX ON gapless_store.versions_0 (replaced) WHERE replaced IS NOT NULL;
CREATE INDEX ON gapless_store.versions_0 ((+stamp)) WHERE deleted;

CREATE TABLE gapless_store.owners_0 (
    owner   bytea PRIMARY KEY,
    rows    bigint NOT NULL,
    changed bigint NOT NULL
);
CREATE INDEX ON gapless_store.owners_0 (changed);

CREATE TABLE gapless_store.keys (
    name    text COLLATE "C" PRIMARY KEY,
    digest  bytea NOT NULL UNIQUE,
    subject bytea NOT NULL,  -- as in rates
    key     bytea NOT NULL   -- JSON
);

CREATE TABLE gapless_store.rates (
    subject      bytea PRIMARY KEY,  -- a hash, since a token's subject may be any text of any length
    used         bigint NOT NULL,
    resets       bigint NOT NULL,
    last_request bigint NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE gapless_store.last_sync (
    time   bigint NOT NULL,
    single boolean PRIMARY KEY DEFAULT true CHECK (single)
);
INSERT INTO gapless_store.last_sync VALUES (0);

CREATE TABLE gapless_store.syncs (
    table_name text,
    audience   bytea,
    time       bigint NOT NULL,
    PRIMARY KEY (table_name, audience)
);
CREATE INDEX ON gapless_store.syncs (time);

CREATE TABLE gapless_store.recorded (
    table_name text PRIMARY KEY,
    upto       bigint NOT NULL
);

CREATE TABLE gapless_store.notes (
    kind text,
    name text,
    note bytea NOT NULL,
    PRIMARY KEY (kind, name)
);

-- When the holder of each pass lock last showed that it is alive (see locks.py).
CREATE UNLOGGED TABLE gapless_store.heartbeats (
    lock bigint PRIMARY KEY,
    time timestamptz NOT NULL
);

-- Take a lock until the transaction ends, or return false after `wait` milliseconds.
-- A holder that has been silent for longer than `patience` is disconnected, which undoes all that it wrote.
CREATE FUNCTION gapless_store.take_lock(wanted bigint, wait integer, patience interval) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
    suspects integer[];
BEGIN
    IF pg_try_advisory_xact_lock(wanted) THEN
        RETURN true;
    END IF;

    suspects := ARRAY(
        SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND pg_has_role(usesysid, 'USAGE') AND xact_start < now() - patience
          AND NOT EXISTS (SELECT FROM gapless_store.heartbeats WHERE lock = wanted AND time >= now() - patience)
    );
    IF suspects <> '{}' THEN  -- reading pg_locks briefly stalls every lock request, so it comes last
        PERFORM pg_terminate_backend(pid) FROM pg_locks
        WHERE pid = ANY (suspects) AND locktype = 'advisory' AND granted
          AND objsubid = 1 AND (classid::bigint << 32) | objid::bigint = wanted;
    END IF;

    IF wait <= 0 THEN
        RETURN false;
    END IF;
    PERFORM set_config('lock_timeout', wait::text, true);
    PERFORM pg_advisory_xact_lock(wanted);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END
$$;
