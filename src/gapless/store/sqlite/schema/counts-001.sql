CREATE TABLE rates (
    subject      TEXT PRIMARY KEY,
    used         INTEGER NOT NULL,
    resets       INTEGER NOT NULL,
    last_request INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE notes (
    kind TEXT,
    name TEXT,
    note BLOB NOT NULL,
    PRIMARY KEY (kind, name)
) STRICT;
