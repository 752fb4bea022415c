CREATE TABLE store (
    id        TEXT NOT NULL,
    secret    BLOB NOT NULL,
    last_sync INTEGER NOT NULL
) STRICT;

CREATE TABLE keys (
    name   TEXT PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    key    BLOB NOT NULL  -- JSON
) STRICT;

CREATE TABLE syncs (
    table_name TEXT,
    audience   BLOB,
    time       INTEGER NOT NULL,
    PRIMARY KEY (table_name, audience)
) STRICT, WITHOUT ROWID;
CREATE INDEX syncs_by_time ON syncs (time);

CREATE TABLE recorded (
    table_name TEXT PRIMARY KEY,
    upto       INTEGER NOT NULL
) STRICT;
