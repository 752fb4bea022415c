-- Compressed bodies (see store/chunks.py), of all tables.
CREATE TABLE gapless_store.chunks (
    chunk  bigint,
    number integer,  -- the table's
    data   bytea NOT NULL,
    PRIMARY KEY (number, chunk)
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0.05);
ALTER TABLE gapless_store.chunks ALTER COLUMN data SET STORAGE EXTERNAL;  -- so that it is not compressed again

-- A version that has a place among them has an empty `unclosed`, and the size of its body. No row is rewritten here.
-- The template goes first, so that a table which an older server makes meanwhile is either listed or has the columns.
ALTER TABLE gapless_store.versions_0 ADD COLUMN place bigint, ADD COLUMN size integer;
DO $$
DECLARE
    n integer;
BEGIN
    FOR n IN SELECT number FROM gapless_store.tables ORDER BY number LOOP
        EXECUTE format('ALTER TABLE gapless_store.versions_%s ADD COLUMN place bigint, ADD COLUMN size integer', n);
    END LOOP;
END
$$;

-- The secrets that a key had before it was rotated. Each works until its grace period ends.
CREATE TABLE gapless_store.former_secrets (
    digest bytea PRIMARY KEY,
    name   text COLLATE "C" NOT NULL REFERENCES gapless_store.keys ON DELETE CASCADE,
    until  bigint NOT NULL
);
CREATE INDEX ON gapless_store.former_secrets (name);

ALTER TABLE gapless_store.keys ADD COLUMN has_webhook boolean NOT NULL DEFAULT false;
CREATE INDEX ON gapless_store.keys (name) WHERE has_webhook;

-- When each row came to an owner and went again. It is kept only for tables that have members.
CREATE TABLE gapless_store.stays (
    number integer,  -- the table's
    came   bigint,
    went   bigint,
    owner  bytea,
    key    bytea,
    PRIMARY KEY (number, owner, key, came)
);
CREATE INDEX ON gapless_store.stays (number, went) WHERE went IS NOT NULL;

-- Each round of passes records where every table stood at one instant of the source.
CREATE TABLE gapless_store.cuts (
    number bigint PRIMARY KEY,
    cut    bytea NOT NULL  -- JSON
);
