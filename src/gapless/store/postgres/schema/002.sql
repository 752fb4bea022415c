-- The secrets that a key had before it was rotated. Each works until its grace period ends.
CREATE TABLE gapless_store.former_secrets (
    digest bytea PRIMARY KEY,
    name   text COLLATE "C" NOT NULL REFERENCES gapless_store.keys ON DELETE CASCADE,
    until  bigint NOT NULL
);
CREATE INDEX ON gapless_store.former_secrets (name);

ALTER TABLE gapless_store.keys ADD COLUMN has_webhook boolean NOT NULL DEFAULT false;
CREATE INDEX ON gapless_store.keys (name) WHERE has_webhook;
