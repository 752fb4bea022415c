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

CREATE TABLE lines (
    id         INTEGER PRIMARY KEY,
    order_id   INTEGER NOT NULL REFERENCES orders ON DELETE CASCADE,
    quantity   INTEGER NOT NULL DEFAULT 1,
    updated_at INTEGER NOT NULL,
    deleted_at INTEGER
);
CREATE INDEX lines_by_update ON lines (updated_at, id);
CREATE INDEX lines_by_order ON lines (order_id);

-- An order's lines go in the same commit as the order, so the shop never has a line with no order.
CREATE TRIGGER cancel_lines AFTER UPDATE OF deleted_at ON orders BEGIN
    UPDATE lines SET deleted_at = new.deleted_at, updated_at = new.updated_at WHERE order_id = new.id;
END;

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
