PRAGMA journal_mode = wal;

-- Each table is built as a poller would wish: an indexed updated_at in microseconds, and soft deletes.

CREATE TABLE orders (
    id         INTEGER PRIMARY KEY,
    customer   TEXT NOT NULL,
    status     TEXT NOT NULL DEFAULT 'new',
    cents      INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    deleted_at INTEGER
);
CREATE INDEX orders_by_update ON orders (updated_at, id);

CREATE TABLE messages (
    id         INTEGER PRIMARY KEY,
    customer   TEXT NOT NULL,
    folder     TEXT NOT NULL DEFAULT 'inbox',
    subject    TEXT NOT NULL,
    updated_at INTEGER NOT NULL,
    deleted_at INTEGER
);
CREATE INDEX messages_by_update ON messages (updated_at, id);

CREATE TABLE products (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL,
    sold       INTEGER NOT NULL DEFAULT 0,
    updated_at INTEGER NOT NULL,
    deleted_at INTEGER
);
CREATE INDEX products_by_update ON products (updated_at, id);
