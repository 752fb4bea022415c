-- The secrets that a key had before it was rotated. Each works until its grace period ends.
CREATE TABLE former_secrets (
    digest BLOB PRIMARY KEY,
    name   TEXT NOT NULL,
    until  INTEGER NOT NULL
) STRICT;
CREATE INDEX former_secrets_by_name ON former_secrets (name);

ALTER TABLE keys ADD COLUMN has_webhook INTEGER NOT NULL DEFAULT 0;
CREATE INDEX keys_with_webhooks ON keys (name) WHERE has_webhook;
