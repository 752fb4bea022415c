-- For each table that the rows are joined to, a digest of its rows with each joining value (see sequencer/linking.py).
CREATE TABLE links (
    tap    INTEGER,
    value  BLOB,
    digest INTEGER NOT NULL,
    PRIMARY KEY (tap, value)
) STRICT, WITHOUT ROWID;
