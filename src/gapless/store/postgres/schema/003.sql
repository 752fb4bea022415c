-- For each table that rows are joined to, a digest of its rows with each joining value (see sequencer/linking.py).
CREATE TABLE gapless_store.links (
    number integer,  -- the served table's
    tap    integer,
    value  bytea,
    digest bigint NOT NULL,
    PRIMARY KEY (number, tap, value)
);
