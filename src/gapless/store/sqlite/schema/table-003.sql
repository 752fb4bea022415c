-- For each table that the rows are joined to, digests of its rows: see sequencer/passes/linking.py.
CREATE TABLE links (
    tap    INTEGER,
    key    BLOB,  -- a joining value, or a row's primary key
    digest INTEGER NOT NULL,
    joins  BLOB,  -- that row's joining value
    PRIMARY KEY (tap, key)
) STRICT, WITHOUT ROWID;
