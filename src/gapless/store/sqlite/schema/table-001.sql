CREATE TABLE state (
    state BLOB NOT NULL  -- JSON
) STRICT;
INSERT INTO state VALUES (CAST('{}' AS BLOB));

-- Rows lie in the order of their stamps, so a page of changes is one range of this table.
-- Each facet adds a column fN and an index by_fN.
CREATE TABLE versions (
    stamp    INTEGER PRIMARY KEY,
    key      BLOB NOT NULL,
    owner    BLOB,
    deleted  INTEGER NOT NULL,
    replaced INTEGER,
    outdated INTEGER,
    body     BLOB NOT NULL
) STRICT;
CREATE INDEX by_key ON versions (key) WHERE replaced IS NULL;
CREATE INDEX by_owner ON versions (owner) WHERE owner IS NOT NULL;
CREATE INDEX by_owner_key ON versions (owner, key) WHERE owner IS NOT NULL AND replaced IS NULL;
CREATE INDEX by_replaced ON versions (replaced) WHERE replaced IS NOT NULL;
CREATE INDEX tombstones ON versions (stamp) WHERE deleted;

CREATE TABLE owners (
    owner   BLOB PRIMARY KEY,
    rows    INTEGER NOT NULL,
    changed INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX owners_by_change ON owners (changed);
