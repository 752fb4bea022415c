-- Release 0.1 checks a file's format only when it opens it. With this column gone, a server of that release fails on
-- its next statement, opens the file again, and then stops with "Upgrade Gapless".
ALTER TABLE state RENAME COLUMN state TO json;

-- When each row came to an owner and went again. It is kept only for a table that has members.
CREATE TABLE stays (
    owner BLOB,
    key   BLOB,
    came  INTEGER,
    went  INTEGER,
    PRIMARY KEY (owner, key, came)
) STRICT, WITHOUT ROWID;
CREATE INDEX ended_stays ON stays (went) WHERE went IS NOT NULL;

-- Compressed bodies (see store/chunks.py). A version that has a place among them has an empty `body`.
CREATE TABLE chunks (
    number INTEGER PRIMARY KEY,
    data   BLOB NOT NULL
) STRICT;
ALTER TABLE versions ADD COLUMN place INTEGER;
ALTER TABLE versions ADD COLUMN size INTEGER;  -- of the body at that place
