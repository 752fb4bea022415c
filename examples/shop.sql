-- A small database for trying Gapless: sqlite3 shop.db < examples/shop.sql
CREATE TABLE orders (
    id         INTEGER PRIMARY KEY,
    company_id INTEGER NOT NULL,
    placed_on  TEXT NOT NULL,
    status     TEXT NOT NULL,
    cents      INTEGER NOT NULL,
    margin     INTEGER
);
INSERT INTO orders VALUES
    (1, 7, '2026-03-01', 'shipped', 1900, 400),
    (2, 7, '2026-03-02', 'open',    4500, 900),
    (3, 8, '2026-03-02', 'open',    1200, 150);

CREATE TABLE messages (
    id       INTEGER PRIMARY KEY,
    order_id INTEGER NOT NULL REFERENCES orders,
    body     TEXT NOT NULL,
    is_read  BOOLEAN NOT NULL
);
CREATE INDEX messages_by_order ON messages (order_id);
INSERT INTO messages VALUES (1, 1, 'On its way', true), (2, 2, 'Received', false), (3, 3, 'Received', false);

CREATE TABLE products (
    sku  TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    kind TEXT NOT NULL
);
INSERT INTO products VALUES ('A1', 'Kettle', 'kitchen'), ('A2', 'Teapot', 'kitchen'), ('B1', 'Lamp', 'light');
