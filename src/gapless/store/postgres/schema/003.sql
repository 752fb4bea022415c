-- For each table that rows are joined to, digests of its rows: see sequencer/passes/linking.py.
CREATE TABLE gapless_store.links (
    number integer,  -- the served table's
    tap    integer,
    key    bytea,  -- a joining value, or a row's primary key
    digest bigint NOT NULL,
    joins  bytea,  -- that row's joining value
    PRIMARY KEY (number, tap, key)
);
