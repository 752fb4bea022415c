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
